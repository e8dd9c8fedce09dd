"""Meshes and placements: which rank holds which part of an array."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.engines.engine import OPS
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.reshard.boxes import Box, part_of, whole

Ranks = tuple[int, ...]
Cut = tuple[int, int]  # a mesh axis, and the array axis that it divides


class Mesh:
    """Some of the job's ranks in a grid, as nested lists or an integer array. Making one sends nothing."""

    def __init__(self, ranks: Any) -> None:
        try:
            grid = np.array(ranks)
        except (TypeError, ValueError):
            grid = np.array(None)
        if not grid.ndim or not grid.size or grid.dtype.kind not in "iu" or grid.min() < 0:
            raise UsageError(
                f"a mesh takes a list of ranks, or equally long lists like [[0, 1], [2, 3]], not {ranks!r}"
            )
        self._shape: tuple[int, ...] = grid.shape
        self._ranks: Ranks = tuple(grid.ravel().tolist())
        self._coordinates = dict(zip(self._ranks, itertools.product(*map(range, grid.shape)), strict=True))
        self._hash = hash((self._shape, self._ranks))
        if len(self._coordinates) != len(self._ranks):
            raise UsageError(f"a mesh's ranks must not repeat: {grid.tolist()}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ranks(self) -> Ranks:
        """In row-major order."""
        return self._ranks

    def __contains__(self, rank: object) -> bool:
        return rank in self._coordinates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self._shape, self._ranks) == (other._shape, other._ranks)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Mesh({np.reshape(self._ranks, self._shape).tolist()})"


@dataclass(frozen=True, repr=False)
class Shard:
    """The ranks along a mesh axis divide the array's `axis` as numpy.array_split does."""

    axis: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", integer(self.axis, "a Shard's axis"))

    def __repr__(self) -> str:
        return f"Shard({self.axis})"


@dataclass(frozen=True)
class Replicate:
    """The ranks along a mesh axis hold the same values."""


@dataclass(frozen=True, repr=False)
class Partial:
    """The array is the reduction by `op` of what the ranks along a mesh axis hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if not isinstance(self.op, str) or self.op not in OPS:
            raise UsageError(f"a Partial's op must be one of {', '.join(OPS)}, not {self.op!r}")

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


Placement = Shard | Replicate | Partial


class Layout(NamedTuple):
    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]

    @property
    def cuts(self) -> list[Cut]:
        return [(along, p.axis) for along, p in enumerate(self.placements) if isinstance(p, Shard)]

    @property
    def partials(self) -> dict[int, str]:
        """The op of each mesh axis that has something to reduce."""
        return {
            along: p.op
            for along, p in enumerate(self.placements)
            if isinstance(p, Partial) and self.mesh.shape[along] > 1
        }

    def boxes(self, cuts: Sequence[Cut] | None = None) -> dict[int, Box]:
        """What each rank holds. A later cut divides the pieces of an earlier one."""
        cuts = self.cuts if cuts is None else cuts
        boxes = {}
        for rank, coordinates in self.mesh._coordinates.items():
            box = list(whole(self.shape))
            for along, axis in cuts:
                box[axis] = part_of(box[axis], coordinates[along], self.mesh.shape[along])
            boxes[rank] = tuple(box)
        return boxes

    def __str__(self) -> str:
        return f"{list(self.placements)} on {self.mesh}"


def checked_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise UsageError(f"mesh must be a Mesh, such as Mesh([0, 1]), not {mesh!r}")
    return mesh


def checked_layout(shape: tuple[int, ...], mesh: object, placements: object) -> Layout:
    """From the caller's arguments, with every axis counted from the front."""
    mesh = checked_mesh(mesh)
    if not isinstance(placements, list | tuple):
        raise UsageError(f"placements must be a list, with one for each mesh axis, not {placements!r}")
    if len(placements) != len(mesh.shape):
        raise UsageError(
            f"a mesh of shape {mesh.shape} takes one placement for each of its axes, "
            f"so {len(mesh.shape)}, not {len(placements)}: {list(placements)}"
        )
    return Layout(shape, mesh, tuple([_checked_placement(placement, shape) for placement in placements]))


def coordinates_of(mesh: Mesh, rank: int) -> tuple[int, ...]:
    return mesh._coordinates[rank]


def lines(mesh: Mesh, axes: Iterable[int]) -> list[Ranks]:
    """The groups of ranks whose places differ only along these mesh axes, each in the mesh's order."""
    others = sorted(set(range(len(mesh.shape))).difference(axes))
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, coordinates in mesh._coordinates.items():
        groups.setdefault(tuple(coordinates[along] for along in others), []).append(rank)
    return [tuple(group) for group in groups.values()]


def _checked_placement(placement: object, shape: tuple[int, ...]) -> Placement:
    if isinstance(placement, Shard):
        if not -len(shape) <= placement.axis < len(shape):
            raise UsageError(
                f"{placement}: axis {placement.axis} is out of range for an array of shape {shape}"
            )
        return Shard(placement.axis + len(shape)) if placement.axis < 0 else placement
    if isinstance(placement, Replicate | Partial):
        return placement
    raise UsageError(f"a placement is Shard(axis), Replicate() or Partial(op), not {placement!r}")
