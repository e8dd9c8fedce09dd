"""`GradientSync`: which gradients travel together, the ranks' agreement on it, and each step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, library_of
from dlaunch.collectives.arrays.staging import ArraySpec, inspect
from dlaunch.collectives.engines.engine import OPS_BY_KIND
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.gradients.buckets import bucket_for
from dlaunch.collectives.gradients.fast_check import fast_check_for
from dlaunch.collectives.group import group_of
from dlaunch.collectives.operations import Operations
from dlaunch.collectives.progress import progress

# The device engine queues every call on the current stream, so all_reduce_xpu needs no path of its own.
MODES = ("all_reduce", "fuse_all_reduce", "all_gather", "all_reduce_xpu")

_Inspected = tuple[ArrayLibrary, Array, ArraySpec]


# From this size, copying host memory into a bucket and back costs more than the call that it saves.
ALONE_ON_HOST_BYTES = 256 << 10


class BucketPlan(NamedTuple):
    mode: str
    bucket_bytes: int
    specs: list[ArraySpec]

    def groups(self) -> list[list[int]]:
        """The indices of the gradients in each all-reduce. Empty gradients are in none."""
        groups: list[list[int]] = []
        filling: dict[object, tuple[list[int], int]] = {}  # by kind of array: a bucket, and its free bytes
        for index, spec in enumerate(self.specs):
            size = spec.elements * spec.dtype.itemsize
            if not size:
                continue
            alone = size >= self.bucket_bytes or (spec.device == HOST and size >= ALONE_ON_HOST_BYTES)
            if alone or self.mode != "fuse_all_reduce":
                groups.append([index])
                continue
            kind = spec.library, spec.device, spec.dtype
            bucket, free = filling.get(kind, ([], 0))
            if size > free:
                bucket, free = [], self.bucket_bytes
                groups.append(bucket)
            bucket.append(index)
            filling[kind] = bucket, free - size
        return groups

    def terms(self) -> list[str]:
        """All that the ranks must share. Each has a device of its own, so only its kind counts."""
        terms = [f"mode={self.mode!r}", f"bucket_bytes={self.bucket_bytes}", counted(len(self.specs))]
        for index, spec in enumerate(self.specs):
            anywhere = spec._replace(device=spec.device_kind)
            terms.append(f"gradient {index} as {described(anywhere)}")
        return terms


def described(spec: ArraySpec) -> str:
    return f"{spec.library} {spec}"


def counted(gradients: int) -> str:
    return f"{gradients} gradient{'s' * (gradients != 1)}"


def agree(comm: Operations, own: BucketPlan | UsageError) -> BucketPlan:
    """Every rank returns the same plan, or every rank raises."""
    if comm.size > 1:
        _compare(comm.all_gather_object(own.terms() if isinstance(own, BucketPlan) else str(own)))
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


class GradientSync:
    """Averages gradients over the ranks, in place: `sync = GradientSync(comm, grads)`, then `sync(grads)`.

    Every rank builds it, from like gradients in the same order. It keeps their shapes, not the arrays.
    """

    def __init__(
        self,
        comm: Operations,
        grads: Iterable[Array],
        mode: str = "fuse_all_reduce",
        *,
        bucket_bytes: int = 16 << 20,
    ) -> None:
        if not isinstance(comm, Operations):
            raise UsageError(
                f"comm must be a communicator, such as dlaunch.init() returns, not {type(comm).__name__}"
            )
        self._comm, self._group = comm, group_of(comm)
        self._group.check_usable()
        own: BucketPlan | UsageError
        try:
            bucket_bytes = _check_options(mode, bucket_bytes)
            self._gathers = mode == "all_gather"
            seen = [self._inspect(index, gradient) for index, gradient in enumerate(_listed(grads))]
            own = BucketPlan(mode, bucket_bytes, [spec for _, _, spec in seen])
        except UsageError as fault:
            own = fault
        except BaseException as fault:  # such as the error of the script's own generator
            self._group.refuse("GradientSync", fault)
        self._plan = plan = agree(comm, own)
        self._fast_check = fast_check_for(plan.specs, [plain for _, plain, _ in seen])
        groups = plan.groups() if comm.size > 1 and not self._gathers else []
        self._singles = [group[0] for group in groups if len(group) == 1]
        self._buckets = [
            (itemgetter(*group), bucket_for([plan.specs[index] for index in group]))
            for group in groups
            if len(group) > 1
        ]
        self._calls = len(plan.specs) if self._gathers and comm.size > 1 else len(groups)

    def __repr__(self) -> str:
        gradients, calls = len(self._plan.specs), self._calls
        return f"<GradientSync {self._plan.mode} of {counted(gradients)}, collectives a step: {calls}>"

    def __call__(self, grads: Iterable[Array]) -> list[Array]:
        """Average the gradients in place, and return them.

        Under all_gather, leave them alone and return a new array for each, whose row r is rank r's.
        """
        self._group.check_usable()
        entered, gradients = progress.entered, None
        try:
            listed = _listed(grads)
            unusual, gradients = self._check(listed), listed
            return self._step(gradients, unusual)
        except BaseException as error:
            if self._calls and not self._group.aborted:
                unsent = gradients is None or progress.entered == entered
                if unsent and not isinstance(error, SystemExit):
                    self._group.refuse("GradientSync", error)
                self._group.abort_unless_in_step(error)
            raise

    def _step(self, gradients: list[Array], unusual: Mapping[int, _Inspected]) -> list[Array]:
        if self._gathers:
            return [self._gather(gradient) for gradient in gradients]
        if self._comm.size > 1:
            self._average(gradients, unusual)
        return gradients

    def _average(self, gradients: list[Array], unusual: Mapping[int, _Inspected]) -> None:
        comm, ready = self._comm, gradients.copy()
        for index, (library, plain, _) in unusual.items():
            ready[index] = library.packed(plain)
        for pick, average in self._buckets:
            average(comm, pick(ready))
        for index in self._singles:
            comm.all_reduce(ready[index], "avg", out=ready[index])
        for index, (library, plain, _) in unusual.items():
            if not library.is_packed(plain):
                library.copy(ready[index], plain)
            library.mark_written(plain)

    def _gather(self, gradient: Array) -> Array:
        library, plain, spec = inspect(gradient)
        row = library.reshape(library.packed(plain), (1, *spec.shape))
        if self._comm.size > 1:
            return self._comm.all_gather(row)
        rows = library.empty((1, *spec.shape), spec.dtype, spec.device)
        library.copy(row, rows)
        return rows

    def _check(self, gradients: list[Array]) -> dict[int, _Inspected]:
        """Refuse gradients that do not fit the plan. Return those that took a full inspection."""
        specs = self._plan.specs
        if len(gradients) != len(specs):
            remedy = "build a new GradientSync" if gradients else "an iterator can be read only once"
            raise UsageError(f"the plan is for {counted(len(specs))}, not {len(gradients)}; {remedy}")
        return {
            index: self._inspect(index, gradients[index], specs[index])
            for index in self._fast_check(gradients)
        }

    def _inspect(self, index: int, gradient: Array, planned: ArraySpec | None = None) -> _Inspected:
        if gradient is None:
            raise UsageError(
                f"gradient {index} is None; run the backward pass first, leave frozen parameters out, "
                "and pass zeros for a parameter that this step did not use"
            )
        try:
            library, plain, spec = inspect(gradient)
            if planned is None:
                self._group.check_device(spec)
        except UsageError as fault:
            raise UsageError(f"gradient {index}: {fault}") from None
        if planned is not None and spec != planned:
            raise UsageError(
                f"gradient {index} is {described(spec)}, but the plan has {described(planned)}; "
                "keep the gradients in one order, or build a new GradientSync"
            )
        if not self._gathers:
            if "avg" not in OPS_BY_KIND[spec.dtype.kind]:
                raise UsageError(
                    f"gradient {index} is {spec.dtype.name}, which cannot hold an average; "
                    "convert it to a float dtype, or sum it with comm.all_reduce"
                )
            if not library.is_writable(plain):
                raise UsageError(
                    f"gradient {index} is read-only, a scalar or a broadcast view, so it cannot be "
                    "averaged in place; pass a writable array"
                )
        return library, plain, spec


def _check_options(mode: object, bucket_bytes: object) -> int:
    if not isinstance(mode, str) or mode not in MODES:
        raise UsageError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if (size := integer(bucket_bytes, "bucket_bytes")) < 1:
        raise UsageError(f"bucket_bytes must be 1 or more, not {size}")
    return size


def _listed(grads: Iterable[Array]) -> list[Array]:
    if isinstance(grads, list | tuple):
        return list(grads)
    if isinstance(grads, Mapping):
        raise UsageError("grads must be a list of arrays, not a mapping; pass its values()")
    if _is_array(grads):
        raise UsageError("grads must be a list of arrays, not one array; put it in a list")
    if isinstance(grads, set | frozenset):
        raise UsageError("grads must be a list of arrays, not a set, whose order differs between ranks")
    if not isinstance(grads, Iterable):
        raise UsageError(f"grads must be a list of arrays, not {type(grads).__name__}")
    return list(grads)


def _is_array(value: object) -> bool:
    with suppress(UsageError):
        library_of(value)
        return True
    return False
