"""The public class: checking gradients, and replaying the plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import itemgetter

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, library_of
from dlaunch.collectives.arrays.staging import Form, inspect
from dlaunch.collectives.engines.engine import OPS_BY_KIND
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.gradients.buckets import bucket_for
from dlaunch.collectives.gradients.plan import Plan, agree, counted, described
from dlaunch.collectives.gradients.screening import screen_for
from dlaunch.collectives.operations import Operations

# The device engine queues every call on the current stream, so all_reduce_xpu needs no path of its own.
MODES = ("all_reduce", "fuse_all_reduce", "all_gather", "all_reduce_xpu")

_Inspected = tuple[ArrayLibrary, Array, Form]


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
        comm._check_usable()
        self._comm = comm
        own: Plan | UsageError
        try:
            bucket_bytes = _check_options(mode, bucket_bytes)
            self._gathers = mode == "all_gather"
            seen = [self._inspect(index, gradient) for index, gradient in enumerate(_listed(grads))]
            own = Plan(mode, bucket_bytes, [form for _, _, form in seen])
        except UsageError as fault:
            own = fault
        self._plan = plan = agree(comm, own)
        self._screen = screen_for(plan.forms, [plain for _, plain, _ in seen])
        groups = plan.groups() if comm.size > 1 and not self._gathers else []
        self._singles = [group[0] for group in groups if len(group) == 1]
        self._buckets = [
            (itemgetter(*group), bucket_for([plan.forms[index] for index in group]))
            for group in groups
            if len(group) > 1
        ]

    def __repr__(self) -> str:
        gradients, calls = len(self._plan.forms), len(self._singles) + len(self._buckets)
        if self._gathers and self._comm.size > 1:
            calls = gradients
        return f"<GradientSync {self._plan.mode} of {counted(gradients)}, collectives a step: {calls}>"

    def __call__(self, grads: Iterable[Array]) -> list[Array]:
        """Average the gradients in place, and return them.

        Under all_gather, leave them alone and return a new array for each, whose row r is rank r's.
        """
        comm = self._comm
        comm._check_usable()
        try:
            gradients = _listed(grads)
            unusual = self._check(gradients)
        except UsageError as fault:
            comm._tell_refusal("GradientSync", fault)
            raise
        if self._gathers:
            return [self._gather(gradient) for gradient in gradients]
        if comm.size > 1:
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
            library.note_written(plain)

    def _gather(self, gradient: Array) -> Array:
        library, plain, form = inspect(gradient)
        row = library.reshape(library.packed(plain), (1, *form.shape))
        if self._comm.size > 1:
            return self._comm.all_gather(row)
        rows = library.empty((1, *form.shape), form.dtype, form.device)
        library.copy(row, rows)
        return rows

    def _check(self, gradients: list[Array]) -> dict[int, _Inspected]:
        """Refuse gradients that do not fit the plan. Return those that took a full inspection."""
        forms = self._plan.forms
        if len(gradients) != len(forms):
            remedy = "build a new GradientSync" if gradients else "an iterator can be read only once"
            raise UsageError(f"the plan is for {counted(len(forms))}, not {len(gradients)}; {remedy}")
        return {
            index: self._inspect(index, gradients[index], forms[index]) for index in self._screen(gradients)
        }

    def _inspect(self, index: int, gradient: Array, planned: Form | None = None) -> _Inspected:
        if gradient is None:
            raise UsageError(
                f"gradient {index} is None; run the backward pass first, leave frozen parameters out, "
                "and pass zeros for a parameter that this step did not use"
            )
        try:
            library, plain, form = inspect(gradient)
            if planned is None and form.device != HOST:
                self._comm._devices_for(form).check(form)
        except UsageError as fault:
            raise UsageError(f"gradient {index}: {fault}") from None
        if planned is not None and form != planned:
            raise UsageError(
                f"gradient {index} is {described(form)}, but the plan has {described(planned)}; "
                "keep the gradients in one order, or build a new GradientSync"
            )
        if not self._gathers:
            if "avg" not in OPS_BY_KIND[form.dtype.kind]:
                raise UsageError(
                    f"gradient {index} is {form.dtype.name}, which cannot hold an average; "
                    "convert it to a float dtype, or sum it with comm.all_reduce"
                )
            if not library.is_writable(plain):
                raise UsageError(
                    f"gradient {index} is read-only, a scalar or a broadcast view, so it cannot be "
                    "averaged in place; pass a writable array"
                )
        return library, plain, form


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
