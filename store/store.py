"""`Store`: the operations that every backend offers, with their checks and their error texts."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from dlaunch.store import formatting, limits
from dlaunch.store.backend import Backend, Missing
from dlaunch.store.errors import StoreError, StoreTimeout

DEFAULT_WAIT = 300.0
_NAMED_IN_ERRORS = 16


class Store:
    """A key-value store with `str` keys and `bytes` values, safe across threads and forks."""

    def __init__(self, backend: Backend, prefix: bytes = b"") -> None:
        self._backend = backend
        self._prefix = prefix

    def set(self, key: str, value: bytes) -> None:
        self._backend.set(full_key(self._prefix, key), checked_value(value))
        self._keep(key)

    def get(self, key: str, timeout: float = DEFAULT_WAIT) -> bytes:
        """The key's value, once it exists. A `timeout` of 0 does not wait."""
        try:
            return self._backend.get((full_key(self._prefix, key),), checked_timeout(timeout))[0]
        except Missing as missing:
            raise keys_timeout([key], missing, timeout) from None

    def multi_get(self, keys: Iterable[str], timeout: float = DEFAULT_WAIT) -> list[bytes]:
        """The keys' values in their order, once all of them exist."""
        keys = _checked_keys(keys)
        try:
            return self._backend.get([full_key(self._prefix, key) for key in keys], checked_timeout(timeout))
        except Missing as missing:
            raise keys_timeout(keys, missing, timeout) from None

    def wait(self, keys: Iterable[str], timeout: float = DEFAULT_WAIT) -> None:
        """Return once all of the keys exist."""
        keys = _checked_keys(keys)
        try:
            self._backend.wait([full_key(self._prefix, key) for key in keys], checked_timeout(timeout))
        except Missing as missing:
            raise keys_timeout(keys, missing, timeout) from None

    def add(self, key: str, amount: int = 1) -> int:
        """Add to a counter, which starts at 0 and is stored as decimal text. Returns the sum."""
        amount = _checked_integer(amount, "the amount")
        if amount not in limits.COUNTER_RANGE:
            raise StoreError(f"the amount to add to {key!r} does not fit in 64 bits")
        total = self._backend.add(full_key(self._prefix, key), amount)
        self._keep(key)
        return total

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        """Set the key if it holds `expected`, and return what it holds now. None stands for absent."""
        if expected is not None:
            expected = checked_value(expected)
        present = self._backend.compare_set(full_key(self._prefix, key), expected, checked_value(value))
        self._keep(key)
        return present

    def delete(self, key: str) -> bool:
        """Remove the key, and return whether it existed."""
        return self._backend.delete(full_key(self._prefix, key))

    def barrier(self, name: str, rank: int, size: int, timeout: float = DEFAULT_WAIT) -> None:
        """Return once ranks 0 to `size` - 1 are all waiting here. The name can be used again at once."""
        if type(rank) is not int or type(size) is not int:
            rank, size = _checked_integer(rank, "the rank"), _checked_integer(size, "the size")
        if not 1 <= size <= limits.BARRIER_RANKS:
            raise StoreError(
                f"barrier {name!r}: the size must be from 1 to {limits.BARRIER_RANKS}, not {size}"
            )
        if not 0 <= rank < size:
            raise StoreError(f"barrier {name!r}: the rank must be from 0 to {size - 1}, not {rank}")
        try:
            self._backend.barrier(full_key(self._prefix, name), rank, size, checked_timeout(timeout))
        except Missing as missing:
            ranks = missing.numbers
            raise StoreTimeout(
                f"barrier {name!r} timed out after {float(timeout):g}s, "
                f"waiting for {_listed('rank', ranks)} of {size}",
                ranks,
            ) from None

    def prefixed(self, prefix: str) -> Store:
        """A view of the keys under `prefix/`. The connections are shared: closing either closes both."""
        full = full_key(self._prefix, prefix) + b"/"
        if len(full) > limits.PREFIX_BYTES:
            raise StoreError(f"the prefixes come to {len(full)} bytes; the limit is {limits.PREFIX_BYTES}")
        if not self._prefix:
            self._backend.keep(full, is_prefix=True)
        return Store(self._backend, full)

    def close(self) -> None:
        """Disconnect. Threads that are waiting get `StoreUnavailable`."""
        self._backend.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self._backend}/{self._prefix.decode(errors='replace')}>"

    def _keep(self, key: str) -> None:
        if not self._prefix:  # a view's keys are kept as a whole
            self._backend.keep(encode_key(key), is_prefix=False)


def unwrap(store: Store) -> tuple[Backend, bytes]:
    """Its backend and prefix: the way in for operations that the launcher has, and a store's users do not."""
    return store._backend, store._prefix


def among(store: Store, members: Sequence[int]) -> Store:
    """A view for the barriers of these ranks of the world, so that each node knows whom to wait for."""
    return Store(store._backend.among(members), store._prefix)


def full_key(prefix: bytes, key: str) -> bytes:
    if not isinstance(key, str):
        raise StoreError(f"a key must be a str, not {type(key).__name__}")
    encoded = key.encode() if key.isascii() else encode_key(key)
    if len(encoded) > limits.KEY_BYTES:
        raise StoreError(f"the key {key[:32]!r}... is {len(encoded)} bytes long; the limit is 1 KiB")
    return prefix + encoded


def encode_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")  # file names and arguments can hold lone surrogates


def checked_value(value: object) -> bytes:
    if not isinstance(value, bytes):
        if not isinstance(value, bytearray | memoryview):
            hint = "; call .encode() on it" if isinstance(value, str) else ""
            raise StoreError(f"a value must be bytes, not {type(value).__name__}{hint}")
        value = bytes(value)
    if len(value) > limits.VALUE_BYTES:
        raise StoreError(
            f"the value is {len(value):,} bytes long; the limit is {formatting.size(limits.VALUE_BYTES)}. "
            "Send large data through a communicator"
        )
    return value


def checked_timeout(timeout: float) -> float:
    try:
        if timeout >= 0:
            return float(timeout) if timeout < limits.WAIT_SECONDS else limits.WAIT_SECONDS
    except TypeError:
        pass
    raise StoreError(f"a timeout must be a number of seconds, 0 or more, not {timeout!r}")


def _checked_integer(number: SupportsIndex, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise StoreError(f"{what} must be an int, not {type(number).__name__}") from None


def _checked_keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise StoreError(f"expected a list of keys, not one {type(keys).__name__}; write [key]")
    return list(keys)


def keys_timeout(keys: Sequence[str], missing: Missing, timeout: float) -> StoreTimeout:
    absent = list(dict.fromkeys(keys[position] for position in missing.numbers))
    what = f"timed out after {float(timeout):g}s waiting for" if timeout else "the store does not have"
    return StoreTimeout(f"{what} {_listed('key', absent)}", absent)


def _listed(noun: str, items: Sequence[object]) -> str:
    named = formatting.some([repr(item) for item in items[:_NAMED_IN_ERRORS]], len(items), _NAMED_IN_ERRORS)
    return f"{noun}{'s' if len(items) != 1 else ''} {named}"
