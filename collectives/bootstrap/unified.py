"""The unified bootstrap: ids go through the job's store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlaunch.collectives.errors import BootstrapTimeout
from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.store import Store, StoreTimeout, formatting
from dlaunch.store.store import among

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
    _meet(store, spec, spec.ranks.index(rank))
    return store.get(spec.name) if group_id is None else group_id


def share_several(
    store: Store, rank: int, spec: GroupSpec, make_id: Callable[[], bytes], count: int, *, is_able: bool
) -> bytes:
    """All get `count` ids, one after the other; or only the first, if any member cannot use more."""
    store, place = store.prefixed(ID_KEYS), spec.ranks.index(rank)
    makers, veto = id_makers(len(spec.ranks), count), f"{spec.name}/only-one"
    keys = [f"{spec.name}/{index}" for index in range(count)]
    if place == 0 or (is_able and place in makers):
        store.set(keys[makers.index(place)], make_id())
    if not is_able:
        store.set(veto, b"")
    _meet(store, spec, place)
    if place:
        return store.get(spec.name, timeout=spec.timeout)
    store.set(spec.name, ids := b"".join(store.multi_get(keys[:1] if store.delete(veto) else keys)))
    return ids


def id_makers(size: int, count: int) -> list[int]:
    """The first rank of each block, as NCCL divides a group among its ids: the larger blocks come first."""
    least, extra = divmod(size, count)
    return [index * least + min(index, extra) for index in range(count)]


def _meet(store: Store, spec: GroupSpec, place: int) -> None:
    """Wait here, where a wait has a deadline and knows who is missing. The library's has neither."""
    try:
        among(store, spec.ranks).barrier(f"{spec.name}/met", place, len(spec.ranks), timeout=spec.timeout)
    except StoreTimeout as timeout:
        raise spec.timed_out([spec.ranks[absent] for absent in timeout.missing]) from None


def abridged(items: Sequence[object]) -> str:
    return formatting.some([str(item) for item in items], limit=16)
