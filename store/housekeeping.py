"""What the launcher needs of a store and its users do not."""

from __future__ import annotations

from dlaunch.store import _open
from dlaunch.store.store import Store, unwrap


def connect_with_reserve(url: str, *, token: str, timeout: float = 60.0) -> Store:
    """As `connect`, for traffic that must get through when the store's users have filled it."""
    return _open(url, token, timeout, reserve=True)


def purge(store: Store) -> None:
    """Delete every key and box under the store's prefix."""
    while purge_batch(store):
        pass


def purge_batch(store: Store) -> bool:
    """A step of `purge` that takes milliseconds. Returns whether more is left."""
    backend, prefix = unwrap(store)
    return backend.purge(prefix)


def failover_seconds(store: Store) -> float:
    backend, _ = unwrap(store)
    return backend.failover_seconds()


def addresses(store: Store) -> tuple[str, str]:
    """The IP addresses of our end of the connection, by which the store's host reaches us, and of its."""
    backend, _ = unwrap(store)
    return backend.addresses()
