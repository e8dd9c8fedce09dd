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
from dlaunch.store import Store, StoreError, StoreTimeout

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
        self._keys, self._context = keys, context
        self._values = keys.prefixed("values")
        self._counted = keys.prefixed("counted")  # the store cannot count keys, so each leaves a mark
        _alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        with _as_torch():
            self._values.set(key, _bytes(value))
            self._count(key)

    def get(self, key: str) -> bytes:
        with _as_torch():
            return self._values.get(key, _seconds(self.timeout))

    def add(self, key: str, amount: int) -> int:
        with _as_torch():
            total = self._values.add(key, amount)
            self._count(key)
            return total

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        """As in torch, an empty `expected_value` also matches an absent key, and any other is handed back."""
        expected, desired = _bytes(expected_value), _bytes(desired_value)
        with _as_torch():
            present = self._values.compare_set(key, expected, desired)
            if present is None and not expected:
                present = self._values.compare_set(key, None, desired)
                self._count(key)
            return expected if present is None else present

    def append(self, key: str, value: str | bytes) -> None:
        """Atomic. Since a swap's result cannot tell whose it was, appenders take turns."""
        with _as_torch():
            turn = self._keys.add(f"appends/{key}")
            if turn > 1:
                self._keys.wait([f"appended/{turn - 1}/{key}"], _seconds(self.timeout))
            try:
                present = self._peek(key)
                while True:
                    wanted = (present or b"") + _bytes(value)
                    if (present := self._values.compare_set(key, present, wanted)) == wanted:
                        break
                self._count(key)
            finally:
                self._keys.set(f"appended/{turn}/{key}", b"")
                self._keys.delete(f"appended/{turn - 1}/{key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with _as_torch():
            self._values.wait(keys, _seconds(self.timeout if timeout is None else timeout))

    def check(self, keys: Sequence[str]) -> bool:
        with _as_torch():
            try:
                self._values.wait(keys, 0)
            except StoreTimeout:
                return False
            return True

    def delete_key(self, key: str) -> bool:
        with _as_torch():
            if self._counted.delete(key):
                self._keys.add("count", -1)
            return self._values.delete(key)

    def num_keys(self) -> int:
        with _as_torch():
            return self._keys.add("count", 0)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with _as_torch():
            return self._values.multi_get(keys, _seconds(self.timeout))

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        if len(keys) != len(values):
            raise TorchStoreError(f"multi_set was given {len(keys)} keys and {len(values)} values")
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> TorchStore:
        """The same keys, with a timeout of its own. Threads never wait for one another's connection."""
        clone = TorchStore(self._keys, self._context)
        clone.set_timeout(self.timeout)
        return clone

    # The names under which torch's C++ looks for these.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _peek(self, key: str) -> bytes | None:
        try:
            return self._values.get(key, 0)
        except StoreTimeout:
            return None

    def _count(self, key: str) -> None:
        if self._counted.add(key) == 1:
            self._keys.add("count")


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
