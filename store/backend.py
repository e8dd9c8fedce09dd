"""What a kind of store must provide. `Store` does the rest: checks, prefixes and error texts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence


class Missing(Exception):
    """A wait reached its deadline without these: positions in its list of keys, or a barrier's ranks."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers


class Backend(ABC):
    """Keys arrive whole, encoded and checked. Values, barriers and boxes have separate name spaces.

    A backend is safe across threads and forks, applies each change once however often the connection
    drops, and is woken from a wait rather than polling. A `timeout` of 0 does not wait.
    A full store refuses only writes, and not those of a backend that was opened with `reserve`.
    """

    @abstractmethod
    def set(self, key: bytes, value: bytes) -> None: ...

    @abstractmethod
    def get(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        """The values, at a moment when all of the keys exist. Raises `Missing`."""

    @abstractmethod
    def wait(self, keys: Sequence[bytes], timeout: float) -> None:
        """As `get`, without carrying the values."""

    @abstractmethod
    def add(self, key: bytes, amount: int) -> int: ...

    @abstractmethod
    def compare_set(self, key: bytes, expected: bytes | None, value: bytes) -> bytes | None: ...

    @abstractmethod
    def append(self, key: bytes, value: bytes) -> None:
        """An absent key counts as empty."""

    @abstractmethod
    def keys(self, prefix: bytes) -> list[bytes]:
        """Those of the values under the prefix, without it, in no order."""

    @abstractmethod
    def delete(self, key: bytes) -> bool: ...

    @abstractmethod
    def barrier(self, name: bytes, rank: int, size: int, timeout: float) -> None:
        """Raises `Missing`."""

    def among(self, members: Sequence[int]) -> Backend:
        """The same, for the barriers of just these ranks of the world. A relay can use that knowledge."""
        return self

    @abstractmethod
    def post(self, messages: Sequence[tuple[bytes, bytes]]) -> None: ...

    @abstractmethod
    def receive(self, box: bytes, cursor: str, timeout: float) -> tuple[str, list[bytes]]: ...

    @abstractmethod
    def purge(self, prefix: bytes) -> bool:
        """Delete a batch of what is under the prefix, and return whether more is left.

        From the first call on, a write that finds the store full deletes the rest to make room.
        """

    @abstractmethod
    def keep(self, name: bytes, *, is_prefix: bool) -> None:
        """While we are open, let neither this key nor, for a prefix, any key under it expire."""

    @abstractmethod
    def addresses(self) -> tuple[str, str]: ...

    def failover_seconds(self) -> float:
        """How long the store may be out of reach while another server takes over; 0 if none would."""
        return 0

    @abstractmethod
    def close(self) -> None:
        """Wake every blocked thread with `StoreUnavailable`."""
