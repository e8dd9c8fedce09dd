"""Named queues of messages, by which agents talk to each other. For the launcher only."""

from __future__ import annotations

from collections.abc import Sequence

from dlaunch.store.store import DEFAULT_WAIT, Store, checked_timeout, checked_value, full_key, unwrap


class Mailboxes:
    """The boxes under a store's prefix. Each has any number of writers and one reader.

    A box keeps its newest 100,000 messages, and may be dropped when nobody has read it for an hour.
    """

    def __init__(self, store: Store) -> None:
        self._backend, self._prefix = unwrap(store)

    def post(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Append each message to its box, all or none, in one round trip."""
        if messages:
            self._backend.post([(full_key(self._prefix, box), checked_value(body)) for box, body in messages])

    def receive(self, box: str, cursor: str = "", timeout: float = DEFAULT_WAIT) -> tuple[str, list[bytes]]:
        """Wait for messages after `cursor`; return a new cursor and them, or `(cursor, [])` on timeout.

        Only messages up to `cursor` are discarded, so a reply that is lost on the way loses nothing.
        """
        return self._backend.receive(full_key(self._prefix, box), cursor, checked_timeout(timeout))
