"""Run a plan on the communicators' engines. The plan has every count, so no shapes are exchanged.

Memory is allocated late and dropped early: beside the input there are at most two pieces' worth at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate

from dlaunch.collectives.arrays.buffer import HOST, Buffer, DType
from dlaunch.collectives.arrays.library import Array, Shape, library_named
from dlaunch.collectives.arrays.staging import ArraySpec
from dlaunch.collectives.communicator import Communicator, subgroup
from dlaunch.collectives.group import Group
from dlaunch.collectives.reshard import local_plan
from dlaunch.collectives.reshard.boxes import shape_of
from dlaunch.collectives.reshard.layout import Ranks
from dlaunch.collectives.reshard.local_plan import LocalMove, LocalReduce, Region
from dlaunch.collectives.reshard.planner import Move, Reduce, ReshardPlan

# Engines make several working copies for some reductions, so a large one of those goes a window at a time.
_WINDOWS = 32
_LEAST_WINDOW = 8192
# In elements. Beyond it, direct sends fill new host memory sooner than MPI's all-gather does.
_LONGEST_HOST_GATHER = 1 << 17


def identity(op: str, dtype: DType) -> float:
    if op in ("sum", "prod"):
        return op == "prod" if dtype.kind == "bool" else int(op == "prod")
    if dtype.kind == "bool":
        return op == "min"
    if dtype.kind == "float":
        return math.inf if op == "min" else -math.inf
    values = 1 << 8 * dtype.itemsize
    least = 0 if dtype.name.startswith("u") else -values // 2
    return least + values - 1 if op == "min" else least


class PlanExecutor:
    """Takes this rank's piece through a plan. `spec` gives the library, device and dtype."""

    def __init__(self, world: Communicator, spec: ArraySpec, piece: Array | None) -> None:
        self._world, self._rank, self._spec = world, world.rank, spec
        self._library = library_named(spec.library)
        self._piece: Array = None if piece is None else self._library.plain(piece)

    def run(self, plan: ReshardPlan) -> Array | None:
        """The new piece, in memory of its own."""
        model = self._piece
        for step in plan.steps:
            if isinstance(step, Move):
                self._piece = self._move(step, plan.ranks, own_piece=step is not plan.steps[0])
            else:
                self._piece = self._reduce(step)
        if model is None or self._piece is None:
            return self._piece
        return self._library.styled_like(self._piece, model)

    def _reduce(self, step: Reduce) -> Array | None:
        result = self._new_piece(step)
        if self._rank in step.before and (work := local_plan.local_reduce(step, self._rank)).regions:
            group = subgroup(self._world, work.group)
            group.run("reshard", self._reduce_into, result, group, step, work)
        return result

    def _reduce_into(self, result: Array | None, group: Group, step: Reduce, work: LocalReduce) -> None:
        engine, own = group.engine_for(self._spec), work.counts[group.rank]
        send = self._contribution(work)
        recv = self._buffer(result, own) if own else send.split([0])[0]
        if step.kind == "all_reduce":
            for start, stop in self._windows(send.count, step.op):
                engine.all_reduce(_window(send, start, stop), _window(recv, start, stop), step.op)
            return
        edges, done = list(accumulate(work.counts, initial=0)), 0
        for start, stop in self._windows(send.count, step.op):
            counts = [max(0, min(stop, edges[i + 1]) - max(start, edges[i])) for i in range(group.size)]
            target = _window(recv, done, done + counts[group.rank])
            engine.reduce_scatter(_window(send, start, stop), target, step.op, counts)
            done += target.count

    def _contribution(self, work: LocalReduce) -> Buffer:
        if len(work.regions) == 1:
            return self._outgoing(work.regions[0])
        library, total = self._library, sum(work.counts)
        if work.in_order and library.is_packed(self._piece):
            return self._buffer(self._piece, total)
        packed, start = self._empty((total,)), 0
        for region in work.regions:
            library.copy(
                self._part(region), library.reshape(packed[start : start + region.size], region.shape)
            )
            start += region.size
        return self._buffer(packed, total)

    def _windows(self, count: int, op: str) -> Iterator[tuple[int, int]]:
        dtype = self._spec.dtype
        widened = dtype.itemsize == 2 and self._spec.device == HOST
        copied = dtype.kind == "float" and (widened or op in ("min", "max"))
        length = max(count // _WINDOWS + 1, _LEAST_WINDOW) if copied else count
        return ((start, min(start + length, count)) for start in range(0, count, length))

    def _move(self, step: Move, everyone: Ranks, *, own_piece: bool) -> Array | None:
        work = local_plan.local_move(step, self._rank)
        if work.gathered and self._spec.device == HOST and sum(work.gathered) > _LONGEST_HOST_GATHER:
            work = work._replace(gathered=None)
        # Regions land in the new piece if each is one run there. Else it is made once the sends are dropped.
        staged = any(region.offset is None for region in work.receives.values())
        result = None if staged else self._new_piece(step, step.fills.get(self._rank))
        received = {peer: self._empty(region.shape) for peer, region in work.receives.items() if staged}
        if ranks := everyone if step.kind == "all_to_all" else work.group:
            group = subgroup(self._world, ranks)
            group.run("reshard", self._communicate, result, received, group, step, work)
        if work.gathered:
            return result
        parts = [(work.receives[peer], array) for peer, array in received.items()]
        if work.keeps:
            old, new = work.keeps
            parts.append((new, self._copy_of(old) if staged and own_piece else self._part(old)))
        if staged:
            self._piece = None
            result = self._new_piece(step, step.fills.get(self._rank))
        for region, array in parts:
            if region.slices is None:
                self._library.copy(array, result)
            else:
                self._library.copy_into(array, result, region.slices)
        return result

    def _communicate(
        self, result: Array, received: dict[int, Array], group: Group, step: Move, work: LocalMove
    ) -> None:
        engine = group.engine_for(self._spec)  # even with nothing to send: a device's group forms only whole
        number = group.ranks.index
        sends: dict[int, Buffer] = {}
        for region, peers in work.sends:
            sends.update(dict.fromkeys(map(number, peers), self._outgoing(region)))
        send = next(iter(sends.values()), None)
        if work.gathered:
            recv = self._buffer(result, sum(work.gathered))
            engine.all_gather(send or recv.split([0])[0], recv, work.gathered)
            return
        recvs = {
            number(peer): self._buffer(received[peer], region.size)
            if received
            else self._buffer(result, region.size, region.offset or 0)
            for peer, region in work.receives.items()
        }
        if step.kind != "broadcast":
            engine.exchange(sends, recvs)
        elif send:
            engine.broadcast(send, send, group.rank)
        else:
            [(root, recv)] = recvs.items()
            engine.broadcast(None, recv, root)

    def _outgoing(self, region: Region) -> Buffer:
        if region.offset is not None and self._library.is_packed(self._piece):
            return self._buffer(self._piece, region.size, region.offset)
        return self._buffer(self._copy_of(region), region.size)

    def _new_piece(self, step: Reduce | Move, fill: str | None = None) -> Array | None:
        if self._rank not in step.after:
            return None
        piece = self._empty(shape_of(step.after[self._rank]))
        if fill:
            self._library.fill(piece, identity(fill, self._spec.dtype))
        return piece

    def _part(self, region: Region) -> Array:
        return self._piece if region.slices is None else self._piece[region.slices]

    def _copy_of(self, region: Region) -> Array:
        copy = self._empty(region.shape)
        self._library.copy(self._part(region), copy)
        return copy

    def _empty(self, shape: Shape) -> Array:
        return self._library.empty(shape, self._spec.dtype, self._spec.device)

    def _buffer(self, packed: Array, count: int, offset: int = 0) -> Buffer:
        dtype = self._spec.dtype
        return Buffer(self._library.address(packed) + offset * dtype.itemsize, count, dtype, packed)


def _window(buffer: Buffer, start: int, stop: int) -> Buffer:
    return Buffer(buffer.address + start * buffer.dtype.itemsize, stop - start, buffer.dtype, buffer.owner)
