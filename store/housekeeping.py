"""What the launcher needs of a store and its users do not: `purge` and `addresses`."""

from __future__ import annotations

from dlaunch.store.store import Store, unwrap


def purge(store: Store) -> None:
    """Delete every key and box under the store's prefix."""
    backend, prefix = unwrap(store)
    backend.purge(prefix)


def addresses(store: Store) -> tuple[str, str]:
    """The IP addresses of our end of the connection, by which the store's host reaches us, and of its."""
    backend, _ = unwrap(store)
    return backend.addresses()
