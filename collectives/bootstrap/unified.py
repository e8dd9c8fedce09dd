"""The unified bootstrap: ids go through the job's store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dlaunch.collectives.errors import BootstrapTimeout
from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.store import Store, StoreTimeout, formatting

ID_KEYS = "group-ids"


class GroupSpec(NamedTuple):
    """A group that needs an id. `name` is the same on all members, and gets one id in an attempt."""

    name: str
    ranks: tuple[int, ...]  # in the world; the first makes the id
    timeout: float

    def timed_out(self, missing: Sequence[int]) -> BootstrapTimeout:
        return BootstrapTimeout(
            f"the group of ranks {abridged(self.ranks)} did not form in {self.timeout:g} s: "
            f"still waiting for rank{'s' * (len(missing) > 1)} {abridged(missing)}. Every member must make "
            f"the same init, group and split calls in the same order, with the same {UNIFIED_COMM}",
            missing,
        )


def share_through_store(store: Store, rank: int, spec: GroupSpec, group_id: bytes | None) -> bytes:
    """The first rank passes the id, the others None. All get it back."""
    store = store.prefixed(ID_KEYS)
    if group_id is not None:
        store.set(spec.name, group_id)
    try:
        # Wait here, where a wait has a deadline and knows who is missing. The library's has neither.
        store.barrier(f"{spec.name}/met", spec.ranks.index(rank), len(spec.ranks), timeout=spec.timeout)
    except StoreTimeout as timeout:
        raise spec.timed_out([spec.ranks[absent] for absent in timeout.missing]) from None
    return store.get(spec.name) if group_id is None else group_id


def abridged(items: Sequence[object]) -> str:
    return formatting.some([str(item) for item in items], limit=16)
