"""Which gradients travel together, and the ranks' agreement on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.staging import Form
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.operations import Operations

# From this size, copying host memory into a bucket and back costs more than the call that it saves.
ALONE_ON_HOST_BYTES = 256 << 10


class Plan(NamedTuple):
    mode: str
    bucket_bytes: int
    forms: list[Form]

    def groups(self) -> list[list[int]]:
        """The indices of the gradients in each all-reduce. Empty gradients are in none."""
        groups: list[list[int]] = []
        filling: dict[object, tuple[list[int], int]] = {}  # by kind of array: a bucket, and its room
        for index, form in enumerate(self.forms):
            size = form.elements * form.dtype.itemsize
            if not size:
                continue
            alone = size >= self.bucket_bytes or (form.device == HOST and size >= ALONE_ON_HOST_BYTES)
            if alone or self.mode != "fuse_all_reduce":
                groups.append([index])
                continue
            kind = form.library, form.device, form.dtype
            bucket, room = filling.get(kind, ([], 0))
            if size > room:
                bucket, room = [], self.bucket_bytes
                groups.append(bucket)
            bucket.append(index)
            filling[kind] = bucket, room - size
        return groups

    def terms(self) -> list[str]:
        """All that the ranks must share. Each has a device of its own, so only its kind counts."""
        terms = [f"mode={self.mode!r}", f"bucket_bytes={self.bucket_bytes}", counted(len(self.forms))]
        for index, form in enumerate(self.forms):
            anywhere = form._replace(device=form.device_kind)
            terms.append(f"gradient {index} as {described(anywhere)}")
        return terms


def described(form: Form) -> str:
    return f"{form.library} {form}"


def counted(gradients: int) -> str:
    return f"{gradients} gradient{'s' * (gradients != 1)}"


def agree(comm: Operations, own: Plan | UsageError) -> Plan:
    """Every rank returns the same plan, or every rank raises."""
    if comm.size > 1:
        _compare(comm.all_gather_object(own.terms() if isinstance(own, Plan) else str(own)))
    if isinstance(own, UsageError):
        raise own
    return own


def _compare(by_rank: Sequence[list[str] | str]) -> None:
    for rank, terms in enumerate(by_rank):
        if isinstance(terms, str):
            raise UsageError(f"on rank {rank}: {terms}")
    for rank, terms in enumerate(by_rank):
        for first, other in zip(by_rank[0], terms, strict=True):  # the count comes before the gradients
            if first != other:
                raise UsageError(
                    f"the ranks disagree on a GradientSync: rank 0 has {first}, and rank {rank} has {other}; "
                    "all must pass the same options, and like gradients in the same order"
                )
