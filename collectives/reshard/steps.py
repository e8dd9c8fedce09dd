"""What a plan is made of, and how it prints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from dlaunch.collectives.reshard.boxes import Box, volume
from dlaunch.collectives.reshard.layout import Layout, Ranks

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
