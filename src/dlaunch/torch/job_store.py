"""The job's store as a `torch.distributed.Store`."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from dlaunch.collectives.context import DEFAULT_TIMEOUT, RankContext
from dlaunch.collectives.environment import TORCH_KEYS
from dlaunch.store import Store, StoreError
from dlaunch.store.torch_keys import TorchKeys

_lock = threading.Lock()
# torch keeps only the C++ half of a store. Were the Python half collected, its methods would be gone.
_alive: list[TorchStore] = []


class TorchStoreError(dist.DistStoreError, StoreError):  # type: ignore[misc]
    """What torch's own stores raise, and one of dlaunch's errors too."""


def store() -> dist.Store:
    """The job's store, for `init_process_group(store=...)`: the same object each time.

    Its keys are apart from those of `comm.store`, and are empty at the start of each attempt.
    """
    with _lock:
        if not _alive:
            context = RankContext()
            context.join(DEFAULT_TIMEOUT)
            TorchStore(context.open_store(TORCH_KEYS), context)
        return _alive[0]


class TorchStore(dist.Store):  # type: ignore[misc]
    def __init__(self, keys: Store, context: RankContext) -> None:
        super().__init__()
        self._keys, self._context = TorchKeys(keys), context
        _alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        with _as_torch():
            self._keys.set(_bytes(key), _bytes(value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def add(self, key: str, amount: int) -> int:
        with _as_torch():
            return self._keys.add(_bytes(key), amount)

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        with _as_torch():
            return self._keys.compare_set(_bytes(key), _bytes(expected_value), _bytes(desired_value))

    def append(self, key: str, value: str | bytes) -> None:
        with _as_torch():
            self._keys.append(_bytes(key), _bytes(value))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with _as_torch():
            self._keys.await_values(
                [*map(_bytes, keys)], _seconds(self.timeout if timeout is None else timeout)
            )

    def check(self, keys: Sequence[str]) -> bool:
        with _as_torch():
            return not self._keys.awaited([*map(_bytes, keys)])

    def delete_key(self, key: str) -> bool:
        with _as_torch():
            return self._keys.delete(_bytes(key))

    def list_keys(self) -> list[str]:
        with _as_torch():
            return [key.decode(errors="replace") for key in self._keys.list_keys()]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def queue_push(self, key: str, value: str | bytes) -> None:
        with _as_torch():
            self._keys.queue_push(_bytes(key), _bytes(value))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        with _as_torch():
            if block:
                return self._keys.await_item(_bytes(key), _seconds(self.timeout))
            if (value := self._keys.queue_pop(_bytes(key))) is None:
                raise getattr(dist, "QueueEmptyError", TorchStoreError)("queue is empty")
            return value

    def queue_len(self, key: str) -> int:
        with _as_torch():
            return self._keys.queue_len(_bytes(key))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with _as_torch():
            return self._keys.await_values([*map(_bytes, keys)], _seconds(self.timeout))

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        if len(keys) != len(values):
            raise TorchStoreError(f"multi_set was given {len(keys)} keys and {len(values)} values")
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> TorchStore:
        """The same keys, with a timeout of its own. Threads never wait for one another's connection."""
        clone = TorchStore(self._keys.store, self._context)
        clone.set_timeout(self.timeout)
        return clone

    # The names under which torch's C++ looks for these.
    deleteKey = delete_key
    getNumKeys = num_keys


@contextlib.contextmanager
def _as_torch() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise TorchStoreError(str(error)) from None


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def _seconds(timeout: timedelta) -> float:
    return timeout.total_seconds() or math.inf  # to torch, zero is no limit
