"""From two layouts to the steps between them. Pure: it knows no communicator, dtype or rank of its own.

A plan first reduces what is partial, which only shrinks the pieces. Then one move takes every element
straight to the ranks that lack it. So no rank ever holds a piece larger than its first or its last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from dlaunch.collectives.reshard.boxes import Box, contains, overlap, shape_of, volume
from dlaunch.collectives.reshard.layout import Cut, Layout, Ranks, Shard, coordinates_of, lines

Boxes = Mapping[int, Box]


_MOST_GROUPS_SHOWN = 4


class Transfer(NamedTuple):
    sender: int
    receiver: int  # the sender itself for what a rank keeps
    box: Box


@dataclass(frozen=True, eq=False, repr=False)
class Reduce:
    """Within each group, every rank gets its box of `after`, reduced over the group's pieces."""

    kind: Literal["all_reduce", "reduce_scatter"]
    groups: tuple[Ranks, ...]
    before: Mapping[int, Box]
    after: Mapping[int, Box]
    op: str

    def __repr__(self) -> str:
        return f"{self.kind}({self.op}) {_among(self.groups)}"


@dataclass(frozen=True, eq=False, repr=False)
class Move:
    """Every rank assembles its box of `after` from transfers. Any rest is the identity of its `fills`."""

    kind: Literal["local", "all_gather", "broadcast", "all_to_all"]
    groups: tuple[Ranks, ...]
    before: Mapping[int, Box]
    after: Mapping[int, Box]
    transfers: tuple[Transfer, ...]
    fills: Mapping[int, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        sent = sum(volume(box) for sender, receiver, box in self.transfers if sender != receiver)
        text = f"{self.kind} {_among(self.groups)}: {sent:,} elements" if sent else "local: nothing is sent"
        if self.fills:
            text += f"; the rest is the identity of {' or '.join(sorted(set(self.fills.values())))}"
        return text


@dataclass(frozen=True, eq=False, repr=False)
class ReshardPlan:
    source: Layout
    target: Layout
    steps: tuple[Reduce | Move, ...]

    @cached_property
    def ranks(self) -> Ranks:
        return ranks_of(self.source.mesh.ranks, self.target.mesh.ranks)

    @cached_property
    def title(self) -> str:
        return f"{self.source.shape} from {self.source} to {self.target}"

    def __repr__(self) -> str:
        return "\n".join([self.title, *(f"  {number}. {step}" for number, step in enumerate(self.steps, 1))])


def ranks_of(one: Ranks, other: Ranks) -> Ranks:
    """Groups are sorted, so that meshes which differ only in order share their communicators."""
    return tuple(sorted({*one, *other}))


def _among(groups: tuple[Ranks, ...]) -> str:
    more = len(groups) - _MOST_GROUPS_SHOWN
    shown = ", ".join(str(list(group)) for group in groups[:_MOST_GROUPS_SHOWN])
    return f"among {shown}" + f" and {more} more groups" * (more > 0)


@functools.lru_cache(maxsize=1024)
def plan(source: Layout, target: Layout) -> ReshardPlan:
    kept = _staying_partial(source, target)
    fresh = {along: op for along, op in target.partials.items() if along not in kept}
    wanted, cuts = target.boxes(), source.cuts
    # The last mesh axis is reduced first. Adjacent axes with one op share a collective.
    pending = [along for along in reversed(source.partials) if along not in kept and 0 not in source.shape]
    steps: list[Reduce | Move] = []
    for op, run in itertools.groupby(pending, source.partials.__getitem__):
        axes = sorted(run)
        groups = tuple(tuple(sorted(group)) for group in lines(source.mesh, axes))
        before = source.boxes(cuts)
        is_last = pending[-1] in axes and set(fresh.values()) <= {"avg"}
        if is_last and (kind := _direct_reduction(groups, before, wanted)):
            return ReshardPlan(source, target, (*steps, Reduce(kind, groups, before, wanted, op)))
        for along in axes if source.shape else ():
            cuts.append((along, _axis_to_scatter(source, target, cuts, along)))
        kind = "reduce_scatter" if source.shape else "all_reduce"
        steps.append(Reduce(kind, groups, before, source.boxes(cuts), op))
    return ReshardPlan(source, target, (*steps, _move(source, cuts, target, fresh)))


def _staying_partial(source: Layout, target: Layout) -> set[int]:
    """The mesh axes that need no reduction. Different ops do not commute, so a mix is reduced in full."""
    before, after = source.partials, target.partials
    if source.mesh != target.mesh or (before != after and len({*before.values(), *after.values()}) > 1):
        return set()
    return before.keys() & after.keys()


def _direct_reduction(
    groups: Sequence[Ranks], held: Boxes, wanted: Boxes
) -> Literal["all_reduce", "reduce_scatter"] | None:
    """The one collective that leaves every rank with its final piece, if there is one."""
    needs = {rank: box for rank, box in wanted.items() if volume(box)}
    if not all(rank in held and contains(held[rank], box) for rank, box in needs.items()):
        return None
    if all(len({needs.get(rank) for rank in group}) == 1 for group in groups):
        return "all_reduce"
    shares = [[needs[rank] for rank in group if rank in needs] for group in groups]
    # Two boxes of one layout are the same or disjoint.
    return "reduce_scatter" if all(len(set(boxes)) == len(boxes) for boxes in shares) else None


def _axis_to_scatter(source: Layout, target: Layout, cuts: Sequence[Cut], along: int) -> int:
    """The target's own if it is long enough to share out, since less has to move then; else the longest."""
    lengths = shape_of(source.boxes(cuts)[source.mesh.ranks[0]])
    goal = target.placements[along] if source.mesh == target.mesh else None
    if isinstance(goal, Shard) and lengths[goal.axis] >= source.mesh.shape[along]:
        return goal.axis
    return lengths.index(max(lengths))


def _move(source: Layout, cuts: Sequence[Cut], target: Layout, fresh: Mapping[int, str]) -> Move:
    held, wanted = source.boxes(cuts), target.boxes()
    # Each copy is a set of ranks that together hold the array, or one term of it if it stays partial.
    copies = lines(source.mesh, [along for along, _ in cuts])
    holders = [{held[rank]: rank for rank in copy} for copy in copies]
    own_copy = {rank: number for number, copy in enumerate(copies) for rank in copy}
    spans = [sorted({box[axis] for box in holders[0]}) for axis in range(len(source.shape))]

    # One rank of each line gets an element, and the others the identity. An average has none: all get it.
    padded = {along: op for along, op in fresh.items() if op != "avg"}
    target_lines = lines(target.mesh, padded)
    # A rank that has the element already is best, but replicas must choose alike. Mixed ops take the first.
    positions: dict[tuple[Box, Box], int] = {}
    if len(set(fresh.values())) == 1:
        for line in target_lines:
            for position, rank in enumerate(line):
                if rank in held:
                    positions.setdefault((wanted[rank], held[rank]), position)
    transfers = []
    fills = {}
    for turn, line in enumerate(target_lines):
        box, received = wanted[line[0]], dict.fromkeys(line, 0)
        for cell in _cells(spans, box):
            receiver, part = line[positions.get((box, cell), 0)], overlap(cell, box)
            transfers.append(
                Transfer(holders[own_copy.get(receiver, turn % len(copies))][cell], receiver, part)
            )
            received[receiver] += volume(part)
        for rank in line:
            if received[rank] < volume(box):
                # Among different ops, the first reduction that would otherwise count this rank decides.
                coordinates = coordinates_of(target.mesh, rank)
                fills[rank] = padded[
                    max((along for along in padded if coordinates[along]), default=min(padded))
                ]
    groups = _connected(transfers)
    kind = _kind(groups, transfers, held, wanted)
    if kind == "all_gather" and fills:  # it would also give a rank its own box, where the identity belongs
        kind = "all_to_all"
    return Move(kind, groups, held, wanted, tuple(transfers), fills)


def _cells(spans: Sequence[Sequence[tuple[int, int]]], box: Box) -> Iterator[Box]:
    """The source's boxes that overlap `box`."""
    return itertools.product(
        *(
            [span for span in choices if max(span[0], start) < min(span[1], stop)]
            for choices, (start, stop) in zip(spans, box, strict=True)
        )
    )


def _connected(transfers: Sequence[Transfer]) -> tuple[Ranks, ...]:
    group_of: dict[int, set[int]] = {}
    for sender, receiver, _ in transfers:
        one, other = group_of.setdefault(sender, {sender}), group_of.setdefault(receiver, {receiver})
        if one is not other:
            one |= other
            group_of.update(dict.fromkeys(other, one))
    groups = {id(group): group for group in group_of.values() if len(group) > 1}
    return tuple(sorted(tuple(sorted(group)) for group in groups.values()))


def _kind(
    groups: Sequence[Ranks], transfers: Sequence[Transfer], held: Boxes, wanted: Boxes
) -> Literal["local", "all_gather", "broadcast", "all_to_all"]:
    if not groups:
        return "local"
    size = {rank: len(group) for group in groups for rank in group}
    sent: dict[int, list[Box]] = {}
    for sender, receiver, box in transfers:
        if sender != receiver:
            sent.setdefault(sender, []).append(box)
    if any(boxes != boxes[:1] * (size[sender] - 1) for sender, boxes in sent.items()):
        return "all_to_all"
    # Every sender sends one box to all the others of its group.
    if len(sent) == len(groups):
        return "broadcast"
    for group in groups:
        goal = wanted.get(group[0])
        if any(wanted.get(rank) != goal or (rank in sent and sent[rank][0] != held[rank]) for rank in group):
            return "all_to_all"
        if sum(volume(held[rank]) for rank in group if rank in sent) != volume(goal):
            return "all_to_all"
    return "all_gather"
