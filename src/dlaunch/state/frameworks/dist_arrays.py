"""dlaunch's own DistArray."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.arrays.library import library_named
from dlaunch.collectives.arrays.staging import ArraySpec
from dlaunch.collectives.reshard.boxes import shape_of
from dlaunch.collectives.reshard.dist_array import DistArray
from dlaunch.collectives.reshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from dlaunch.collectives.world import init
from dlaunch.state import frameworks
from dlaunch.state.frameworks.dense import Dense, Sharded
from dlaunch.state.values import Examples, Generator, Node, Sharding, Target, Wrapped


class ShardedArray(Sharded):
    library = "dlaunch"

    def __init__(self, value: DistArray) -> None:
        self.dtype = value._spec.dtype
        piece = None if value.local is None else frameworks.wrap(value.local)
        if value.local is not None and not isinstance(piece, Dense):
            raise ValueError("its piece must be a NumPy array, or a torch or Paddle tensor")
        sharding = _sharding(value._layout, value._world.rank, value._world.size)
        super().__init__(value, sharding, piece if isinstance(piece, Dense) else None)

    @property
    def is_writable(self) -> bool:
        return not self._piece or self._piece.is_writable

    def traits(self) -> dict[str, Node]:
        return {"piece": self.value._spec.library, "device": self.value._spec.device}


def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    return ShardedArray if issubclass(kind, DistArray) else None


def blank(node: Node, examples: Examples) -> Target:
    """On the committed mesh; in another world size, only a line of all ranks has a counterpart."""
    world, sharding = init(), node["sharding"]
    mesh = Mesh(sharding["mesh"])
    if sharding["world"] != world.size:
        if mesh != Mesh(range(sharding["world"])):
            raise LookupError
        mesh = Mesh(range(world.size))
    layout = Layout(tuple(node["shape"]), mesh, tuple(map(_placement, sharding["placements"])))
    device = node["device"] if node["device"] == "cpu" else str(world.device)
    spec, box = (
        ArraySpec(node["piece"], device, DTYPES[node["dtype"]], layout.shape),
        layout.boxes().get(world.rank),
    )
    local = None if box is None else library_named(spec.library).empty(shape_of(box), spec.dtype, device)
    return ShardedArray(DistArray(world, spec, layout, local))


def global_generators(committed: Collection[str] = ()) -> dict[str, Generator]:
    return {}


@functools.lru_cache(maxsize=1024)
def _sharding(layout: Layout, rank: int, size: int) -> Sharding:
    grid: list[Any] = list(layout.mesh.ranks)
    for length in layout.mesh.shape[:0:-1]:
        grid = [grid[start : start + length] for start in range(0, len(grid), length)]
    placements = [p.axis if isinstance(p, Shard) else getattr(p, "op", None) for p in layout.placements]
    traits = {"mesh": grid, "placements": placements, "world": size}
    boxes = {holder: [box] for holder, box in layout.boxes().items()}
    return Sharding(boxes, rank, layout.shape, bool(layout.partials), traits)


def _placement(node: int | str | None) -> Placement:
    if node is None:
        return Replicate()
    return Shard(node) if isinstance(node, int) else Partial(node)
