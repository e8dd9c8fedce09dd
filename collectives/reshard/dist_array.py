"""An array whose pieces lie on a mesh of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from dlaunch.collectives import checking
from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import Form, inspect
from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.engines.engine import check_op
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.reshard import planner
from dlaunch.collectives.reshard.layout import (
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    checked_layout,
    checked_mesh,
)
from dlaunch.collectives.reshard.pieces import joined
from dlaunch.collectives.reshard.runner import Runner, group_of
from dlaunch.collectives.reshard.steps import Plan, ranks_of
from dlaunch.collectives.world import init


class DistArray:
    """Made by `distribute`, `DistArray.from_local` and `reshard`. A rank outside the mesh knows its shape."""

    def __init__(self, world: Communicator, form: Form, layout: Layout, local: Array | None) -> None:
        self._world, self._form, self._layout, self._local = world, form, layout, local

    @classmethod
    def from_local(cls, piece: Array | None, mesh: Mesh, placements: Sequence[Placement]) -> DistArray:
        """The array that these pieces make up; they are not copied. Every rank of the job calls this.

        A rank outside the mesh passes None.
        """
        world = init()
        try:
            own = None if piece is None else _form_of(world, piece)
            _check_mesh(world, mesh)
        except UsageError as fault:
            _refuse(world, "from_local", fault)
        listed = list(placements) if isinstance(placements, tuple) else placements
        _agree(world, "from_local", f"from_local({listed!r} on {mesh})")
        form, layout = joined(world.all_gather_object(own), mesh, placements)
        _check_ops(layout, form)
        if own is not None and world.rank in mesh:
            return cls(world, own._replace(shape=form.shape), layout, piece)
        if form.device != HOST:
            form = form._replace(device=str(world.device))
        return cls(world, form, layout, None)

    @property
    def local(self) -> Array | None:
        """This rank's piece, or None outside the mesh. It may be updated, or replaced by one like it."""
        return self._local

    @local.setter
    def local(self, piece: Array | None) -> None:
        old, new = (None if array is None else inspect(array)[2] for array in (self._local, piece))
        if new != old:
            wanted, given = (f"{form.library} {form}" if form else "None" for form in (old, new))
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
        return f"<DistArray {self._form}, {self._layout}>"

    def plan(self, placements: Sequence[Placement], mesh: Mesh | None = None) -> Plan:
        """The steps that `reshard` would take, for printing. Any rank may ask alone."""
        target = checked_layout(self.shape, self.mesh if mesh is None else mesh, placements)
        _check_ops(target, self._form)
        return planner.plan(self._layout, target)

    def reshard(self, placements: Sequence[Placement], mesh: Mesh | None = None) -> DistArray:
        """The same array in another layout, in new memory. Every rank of the two meshes calls this."""
        world, ranks = self._world, self.mesh.ranks
        world._check_usable()
        # Copies need nothing from one another, so no rank can be left waiting.
        alone = world._checked_as is None and all(type(p) is Replicate for p in self._layout.placements)
        alone = alone and (mesh is None or (isinstance(mesh, Mesh) and mesh == self.mesh))
        try:
            if mesh is not None:
                _check_mesh(world, mesh)
                ranks = (*ranks, *mesh.ranks)
            plan = self.plan(placements, mesh)
        except UsageError as fault:
            if alone or world.rank not in ranks:
                raise
            _refuse(group_of(world, ranks_of(ranks, ())), "reshard", fault)
        if world.rank not in ranks:
            return DistArray(world, self._form, plan.target, None)
        if not alone:
            _agree(group_of(world, plan.ranks), "reshard", f"reshard({_element(self._form)} {plan.title})")
        return DistArray(world, self._form, plan.target, Runner(world, self._form, self._local).run(plan))

    def full(self) -> Array | None:
        """The whole array on every rank of the mesh, which all call this. None outside the mesh."""
        return self.reshard([Replicate()] * len(self.mesh.shape)).local


def distribute(x: Array, mesh: Mesh, placements: Sequence[Placement]) -> DistArray:
    """Every rank of the job passes the same whole `x`, and keeps a copy of its own piece."""
    world = init()
    try:
        form = _form_of(world, x)
        _check_mesh(world, mesh)
        layout = checked_layout(form.shape, mesh, placements)
        _check_ops(layout, form)
    except UsageError as fault:
        _refuse(world, "distribute", fault)
    _agree(world, "distribute", f"distribute({_element(form)} of shape {form.shape} to {layout})")
    if world.rank not in mesh:
        return DistArray(world, form, layout, None)
    copies = layout._replace(placements=(Replicate(),) * len(mesh.shape))
    return DistArray(world, form, layout, Runner(world, form, x).run(planner.plan(copies, layout)))


def _form_of(world: Communicator, array: Array) -> Form:
    form = inspect(array)[2]
    if form.device != HOST:
        world._devices.check(form)
    return form


def _element(form: Form) -> str:
    return f"{form.dtype.name} on {form.device_kind}"


def _check_mesh(world: Communicator, mesh: object) -> None:
    mesh = checked_mesh(mesh)
    if max(mesh.ranks) >= world.size:
        raise UsageError(f"{mesh} has rank {max(mesh.ranks)}, but the job's ranks are 0 to {world.size - 1}")


def _check_ops(layout: Layout, form: Form) -> None:
    for placement in layout.placements:
        if isinstance(placement, Partial):
            try:
                check_op(placement.op, form.dtype)
            except UsageError as fault:
                raise UsageError(f"{placement}: {fault}") from None


def _agree(group: Communicator, name: str, words: str) -> None:
    """Raise on every rank unless all make this call. It is the comparison of --check-collectives."""
    if group.size > 1:
        group._run(name, checking.compare, group._host, words, group._registry.membership.rank)


def _refuse(group: Communicator, name: str, fault: UsageError) -> NoReturn:
    _agree(group, name, checking.refusal(name, fault))
    raise fault
