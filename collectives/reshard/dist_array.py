"""An array whose pieces lie on a mesh of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import ArraySpec, inspect
from dlaunch.collectives.communicator import Communicator, abort_subgroups, subgroup
from dlaunch.collectives.engines.engine import check_op
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.group import Group, group_of, is_in_step, mark_in_step
from dlaunch.collectives.reshard import planner
from dlaunch.collectives.reshard.boxes import shape_of
from dlaunch.collectives.reshard.executor import PlanExecutor
from dlaunch.collectives.reshard.layout import (
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    checked_layout,
    checked_mesh,
    lines,
)
from dlaunch.collectives.reshard.planner import ReshardPlan, ranks_of
from dlaunch.collectives.world import init


class DistArray:
    """Made by `distribute`, `DistArray.from_local` and `reshard`. A rank outside the mesh knows its shape."""

    def __init__(self, world: Communicator, spec: ArraySpec, layout: Layout, local: Array | None) -> None:
        self._world, self._spec, self._layout, self._local = world, spec, layout, local

    @classmethod
    def from_local(cls, piece: Array | None, mesh: Mesh, placements: Sequence[Placement]) -> DistArray:
        """The array that these pieces make up; they are not copied. Every rank of the job calls this.

        A rank outside the mesh passes None.
        """
        with _all_or_abort(world := init()):
            return cls._from_local(world, piece, mesh, placements)

    @classmethod
    def _from_local(
        cls, world: Communicator, piece: Array | None, mesh: Mesh, placements: Sequence[Placement]
    ) -> DistArray:
        try:
            own = None if piece is None else _spec_of(world, piece)
            _check_mesh(world, mesh)
        except Exception as fault:
            _refuse(group_of(world), "from_local", fault)
        listed = list(placements) if isinstance(placements, tuple) else placements
        group_of(world).compare("from_local", f"from_local({listed!r} on {mesh})")
        spec, layout = _join_pieces(world.all_gather_object(own), mesh, placements)
        _check_ops(layout, spec)
        if own is not None and world.rank in mesh:
            return cls(world, own._replace(shape=spec.shape), layout, piece)
        if spec.device != HOST:
            spec = spec._replace(device=str(world.device))
        return cls(world, spec, layout, None)

    @property
    def local(self) -> Array | None:
        """This rank's piece, or None outside the mesh. It may be updated, or replaced by one like it."""
        return self._local

    @local.setter
    def local(self, piece: Array | None) -> None:
        old, new = (None if array is None else inspect(array)[2] for array in (self._local, piece))
        if new != old:
            wanted, given = (f"{spec.library} {spec}" if spec else "None" for spec in (old, new))
            raise UsageError(
                f"this rank's piece must stay {wanted}, not {given}; from_local makes a new array"
            )
        self._local = piece

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole array."""
        return self._layout.shape

    @property
    def mesh(self) -> Mesh:
        return self._layout.mesh

    @property
    def placements(self) -> list[Placement]:
        return list(self._layout.placements)

    def __repr__(self) -> str:
        return f"<DistArray {self._spec}, {self._layout}>"

    def plan(self, placements: Sequence[Placement], mesh: Mesh | None = None) -> ReshardPlan:
        """The steps that `reshard` would take, for printing. Any rank may ask alone."""
        target = checked_layout(self.shape, self.mesh if mesh is None else mesh, placements)
        _check_ops(target, self._spec)
        return planner.plan(self._layout, target)

    def reshard(self, placements: Sequence[Placement], mesh: Mesh | None = None) -> DistArray:
        """The same array in another layout, in new memory. Every rank of the two meshes calls this."""
        group_of(self._world).check_usable()
        with _all_or_abort(self._world):
            return self._reshard(placements, mesh)

    def _reshard(self, placements: Sequence[Placement], mesh: Mesh | None) -> DistArray:
        world, ranks = self._world, self.mesh.ranks
        # Copies need nothing from one another, so no rank can be left waiting.
        alone = not group_of(world).checked and all(type(p) is Replicate for p in self._layout.placements)
        alone = alone and (mesh is None or (isinstance(mesh, Mesh) and mesh == self.mesh))
        try:
            if mesh is not None:
                _check_mesh(world, mesh)
                ranks = (*ranks, *mesh.ranks)
            plan = self.plan(placements, mesh)
        except Exception as fault:
            if alone or world.rank not in ranks:
                mark_in_step(fault)
                raise
            _refuse(subgroup(world, ranks_of(ranks, ())), "reshard", fault)
        if world.rank not in ranks:
            return DistArray(world, self._spec, plan.target, None)
        if not alone:
            subgroup(world, plan.ranks).compare("reshard", f"reshard({_element(self._spec)} {plan.title})")
        return DistArray(
            world, self._spec, plan.target, PlanExecutor(world, self._spec, self._local).run(plan)
        )

    def full(self) -> Array | None:
        """The whole array on every rank of the mesh, which all call this. None outside the mesh."""
        return self.reshard([Replicate()] * len(self.mesh.shape)).local


def distribute(x: Array, mesh: Mesh, placements: Sequence[Placement]) -> DistArray:
    """Every rank of the job passes the same whole `x`, and keeps a copy of its own piece."""
    with _all_or_abort(world := init()):
        return _distribute(world, x, mesh, placements)


def _distribute(world: Communicator, x: Array, mesh: Mesh, placements: Sequence[Placement]) -> DistArray:
    try:
        spec = _spec_of(world, x)
        _check_mesh(world, mesh)
        layout = checked_layout(spec.shape, mesh, placements)
        _check_ops(layout, spec)
    except Exception as fault:
        _refuse(group_of(world), "distribute", fault)
    group_of(world).compare("distribute", f"distribute({_element(spec)} of shape {spec.shape} to {layout})")
    if world.rank not in mesh:
        return DistArray(world, spec, layout, None)
    copies = layout._replace(placements=(Replicate(),) * len(mesh.shape))
    return DistArray(world, spec, layout, PlanExecutor(world, spec, x).run(planner.plan(copies, layout)))


@contextmanager
def _all_or_abort(world: Communicator) -> Iterator[None]:
    """A plan has steps on several groups, and the peers of a rank that leaves it may wait in any."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, CommunicationError) or not is_in_step(error):
            abort_subgroups(world)
        raise


def _spec_of(world: Communicator, array: Array) -> ArraySpec:
    spec = inspect(array)[2]
    group_of(world).check_device(spec)
    return spec


def _element(spec: ArraySpec) -> str:
    return f"{spec.dtype.name} on {spec.device_kind}"


def _check_mesh(world: Communicator, mesh: object) -> None:
    mesh = checked_mesh(mesh)
    if max(mesh.ranks) >= world.size:
        raise UsageError(f"{mesh} has rank {max(mesh.ranks)}, but the job's ranks are 0 to {world.size - 1}")


def _check_ops(layout: Layout, spec: ArraySpec) -> None:
    for placement in layout.placements:
        if isinstance(placement, Partial):
            try:
                check_op(placement.op, spec.dtype)
            except UsageError as fault:
                raise UsageError(f"{placement}: {fault}") from None


def _refuse(group: Group, name: str, fault: Exception) -> NoReturn:
    group.compare(name, fault)
    mark_in_step(fault)
    raise fault


def _join_pieces(
    specs: Sequence[ArraySpec | None], mesh: Mesh, placements: Sequence[Placement]
) -> tuple[ArraySpec, Layout]:
    """The array that the pieces make up. `specs` has that of each rank of the job, or None."""
    pieces = {}
    for rank, spec in enumerate(specs):
        if rank in mesh:
            if spec is None:
                raise UsageError(f"rank {rank} is in {mesh} and must pass its piece, if only an empty one")
            pieces[rank] = spec
        elif spec is not None and spec.elements:
            raise UsageError(f"rank {rank} is not in {mesh}, so its piece would be lost; pass None there")
    leader = mesh.ranks[0]
    first = pieces[leader]
    for rank, spec in pieces.items():
        if _traits(spec) != _traits(first):
            raise UsageError(
                "the pieces must agree in dtype, kind of device and number of axes, "
                f"but rank {leader} has {first} and rank {rank} has {spec}"
            )
    cuts = checked_layout(first.shape, mesh, placements).cuts
    shape = tuple(
        sum(
            pieces[rank].shape[axis] for rank in lines(mesh, [along for along, cut in cuts if cut == axis])[0]
        )
        for axis in range(len(first.shape))
    )
    layout = checked_layout(shape, mesh, placements)
    for rank, box in layout.boxes().items():
        if pieces[rank].shape != shape_of(box):
            raise UsageError(
                f"the pieces do not fit {layout}: of an array of shape {shape}, rank {rank} would hold "
                f"{shape_of(box)}, but has {pieces[rank].shape}. A sharded axis is divided as "
                "numpy.array_split does, with the longer pieces first; along any other, lengths must agree"
            )
    return first._replace(shape=shape), layout


def _traits(spec: ArraySpec) -> tuple[object, ...]:
    return spec.dtype, spec.device_kind, len(spec.shape)
