"""One rank's share of a step, worked out once so that a repeated reshard only allocates, copies and sends."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dlaunch.collectives.reshard.boxes import Box, index_in, lie_in_order, offset_in, shape_of, volume
from dlaunch.collectives.reshard.layout import Ranks
from dlaunch.collectives.reshard.planner import Move, Reduce


class Region(NamedTuple):
    """A box as it lies in a rank's piece."""

    slices: tuple[slice, ...] | None  # None for the whole piece
    shape: tuple[int, ...]
    size: int
    offset: int | None  # in the packed piece, if it is one run there


class LocalReduce(NamedTuple):
    group: Ranks
    regions: list[Region]  # to contribute, one after another
    counts: list[int]  # that each of the group gets
    in_order: bool  # the regions are the packed piece as it stands


class LocalMove(NamedTuple):
    group: Ranks
    sends: list[tuple[Region, list[int]]]  # with the ranks that get it
    receives: dict[int, Region]
    keeps: tuple[Region, Region] | None  # in the old piece and in the new
    gathered: list[int] | None  # each rank's count, if an all-gather's output is the new piece as it stands


@functools.lru_cache(maxsize=1024)
def local_reduce(step: Reduce, rank: int) -> LocalReduce:
    group = _group_of(step, rank)
    shares = [step.after.get(peer) for peer in group]
    boxes = shares[:1] if step.kind == "all_reduce" else shares
    regions = [_region(step.before[rank], box) for box in boxes if box is not None and volume(box)]
    in_order = bool(regions) and lie_in_order(step.before[rank], boxes)
    return LocalReduce(group, regions, [volume(box) for box in shares], in_order)


@functools.lru_cache(maxsize=1024)
def local_move(step: Move, rank: int) -> LocalMove:
    sends: dict[Box, list[int]] = {}
    receives, keeps = {}, None
    for sender, receiver, box in step.transfers:
        if sender == receiver == rank:
            keeps = _region(step.before[rank], box), _region(step.after[rank], box)
        elif sender == rank:
            sends.setdefault(box, []).append(receiver)
        elif receiver == rank:
            receives[sender] = _region(step.after[rank], box)
    group, gathered = _group_of(step, rank), None
    if step.kind == "all_gather":
        senders = {sender for sender, _, _ in step.transfers}
        boxes = [step.before[peer] if peer in senders else None for peer in group]
        if group and lie_in_order(step.after[rank], boxes):
            gathered = [volume(box) for box in boxes]
    regions = [(_region(step.before[rank], box), peers) for box, peers in sends.items()]
    return LocalMove(group, regions, receives, keeps, gathered)


def _group_of(step: Reduce | Move, rank: int) -> Ranks:
    return next((group for group in step.groups if rank in group), ())


def _region(piece: Box, box: Box) -> Region:
    return Region(
        None if box == piece else index_in(piece, box), shape_of(box), volume(box), offset_in(piece, box)
    )
