"""The array that the ranks' pieces make up, or the reason why they make none. Every rank finds the same."""

from __future__ import annotations

from collections.abc import Sequence

from dlaunch.collectives.arrays.staging import Form
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.reshard.boxes import shape_of
from dlaunch.collectives.reshard.layout import Layout, Mesh, Placement, checked_layout, lines


def joined(forms: Sequence[Form | None], mesh: Mesh, placements: Sequence[Placement]) -> tuple[Form, Layout]:
    """`forms` has the piece of each rank of the job, or None."""
    pieces = {}
    for rank, form in enumerate(forms):
        if rank in mesh:
            if form is None:
                raise UsageError(f"rank {rank} is in {mesh} and must pass its piece, if only an empty one")
            pieces[rank] = form
        elif form is not None and form.elements:
            raise UsageError(f"rank {rank} is not in {mesh}, so its piece would be lost; pass None there")
    leader = mesh.ranks[0]
    first = pieces[leader]
    for rank, form in pieces.items():
        if _traits(form) != _traits(first):
            raise UsageError(
                "the pieces must agree in dtype, kind of device and number of axes, "
                f"but rank {leader} has {first} and rank {rank} has {form}"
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


def _traits(form: Form) -> tuple[object, ...]:
    return form.dtype, form.device_kind, len(form.shape)
