"""The unified bootstrap: ids go through the job's store."""

from __future__ import annotations

from dlaunch.collectives.bootstrap.interface import Meeting
from dlaunch.store import Store
from dlaunch.store.errors import StoreTimeout

ID_KEYS = "group-ids"


class UnifiedBootstrap:
    def __init__(self, store: Store, rank: int) -> None:
        self._store = store.prefixed(ID_KEYS)
        self._rank = rank

    def share(self, meeting: Meeting, group_id: bytes | None) -> bytes:
        if group_id is not None:
            self._store.set(meeting.name, group_id)
        try:
            # Meet here, where a wait has a deadline and knows who is missing. The library's has neither.
            position = meeting.ranks.index(self._rank)
            self._store.barrier(f"{meeting.name}/met", position, len(meeting.ranks), timeout=meeting.timeout)
        except StoreTimeout as timeout:
            raise meeting.timed_out([meeting.ranks[absent] for absent in timeout.missing]) from None
        return self._store.get(meeting.name) if group_id is None else group_id
