"""What the launcher needs of a store and its users do not: `purge` and `local_address`."""

from __future__ import annotations

from dlaunch.store.contract import Store


def purge(store: Store) -> None:
    """Delete every key and box under the store's prefix."""
    store._backend.purge(store._prefix)


def local_address(store: Store) -> str:
    """The IP address of our end of the connection, by which the store's host reaches us."""
    return store._backend.local_address()
