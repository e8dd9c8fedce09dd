"""The store for logic that is written once, and runs both on an event loop and in a rank's own threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from dlaunch.store.store import Store, checked_value, full_key, unwrap


class AsyncStore(Protocol):
    """As `Store`."""

    async def set(self, key: str, value: bytes) -> None: ...

    async def append(self, key: str, value: bytes) -> None: ...

    async def multi_get(self, keys: Sequence[str], timeout: float) -> list[bytes]: ...

    async def wait(self, keys: Sequence[str], timeout: float) -> None: ...

    async def add(self, key: str, amount: int = 1) -> int: ...

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None: ...

    async def delete(self, key: str) -> bool: ...

    async def keys(self, prefix: str) -> list[bytes]: ...


class BlockingStore:
    """An `AsyncStore` that needs no loop: each call blocks its thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._backend, self._prefix = unwrap(store)

    async def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    async def append(self, key: str, value: bytes) -> None:
        self._backend.append(full_key(self._prefix, key), checked_value(value))

    async def multi_get(self, keys: Sequence[str], timeout: float) -> list[bytes]:
        return self._store.multi_get(keys, timeout)

    async def wait(self, keys: Sequence[str], timeout: float) -> None:
        self._store.wait(keys, timeout)

    async def add(self, key: str, amount: int = 1) -> int:
        return self._store.add(key, amount)

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        return self._store.compare_set(key, expected, value)

    async def delete(self, key: str) -> bool:
        return self._store.delete(key)

    async def keys(self, prefix: str) -> list[bytes]:
        return self._backend.keys(full_key(self._prefix, prefix))
