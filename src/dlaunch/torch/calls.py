"""Checks the arguments of each collective, in their long form, and says what is to be run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dlaunch.collectives.arguments import member
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group
from dlaunch.torch import bitwise, call_forms, collectives
from dlaunch.torch.tensors import check_alike, check_count, only, reduction, rows, unsupported

Tensors = Sequence[Tensor]
Options = Any  # torch has a class for each call's

# Ranks may use either of each pair.
_SAME_CALL = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}


class Call(NamedTuple):
    results: Tensors
    step: Callable[..., None]  # takes the engine, then `args`
    args: tuple[Any, ...] = ()
    # What the ranks must compare first. An engine sees a reduction's dtype, and of the rest only bytes.
    terms: str = ""

    def describe(self, name: str) -> str:
        """The text that the ranks compare: always if there are `terms`, else under `--check-collectives`."""
        return f"{_SAME_CALL.get(name, name)}({self.terms or self.reduction_terms()})"

    def reduction_terms(self) -> str:
        """The whole input, the op and the root."""
        if not self.args:
            return ""
        whole = self.args[0]
        if self.step in (collectives.all_reduce, collectives.reduce):
            shape = tuple(n for n in whole.shape if n != 1)  # an axis of 1 moves no element
            text = _elements(whole) + f" in shape {shape}" * (len(shape) > 1)
        else:
            pieces = [whole] if isinstance(whole, Tensor) else whole
            text = f"{sum(piece.numel() for piece in pieces)} of {pieces[0].dtype}"
        return ", ".join([text, *(repr(arg) for arg in self.args if type(arg) in (str, int))])


def barrier(group: Group, opts: Options) -> Call:
    return Call([], collectives.barrier)


def all_reduce(group: Group, tensors: Tensors, opts: Options) -> Call:
    if len(tensors) == 1 and tensors[0].is_sparse and tensors[0].is_cpu:
        return _all_reduce_sparse(tensors[0], opts)
    tensor = only(tensors)
    return _reducing(tensor, collectives.all_reduce, tensor, opts)


def _all_reduce_sparse(tensor: Tensor, opts: Options) -> Call:
    if reduction(tensor, opts)[1] != "sum":
        raise UsageError("sparse tensors can only be summed; use ReduceOp.SUM, or call to_dense() first")
    terms = f"sparse {tuple(tensor.shape)} of {tensor.dtype}, with {tensor.dense_dim()} dense axes"
    return Call([tensor], collectives.all_reduce_sparse, (tensor,), terms)


def reduce(group: Group, tensors: Tensors, opts: Options) -> Call:
    tensor = only(tensors)
    return _reducing(tensor, collectives.reduce, tensor, opts, _root(group, opts))


def broadcast(group: Group, tensors: Tensors, opts: Options) -> Call:
    tensor, root = only(tensors), _root(group, opts)
    return Call([tensor], collectives.broadcast, (tensor, root), f"{_elements(tensor)}, root={root}")


def all_gather(group: Group, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Call:
    tensor, pieces = only(inputs), _only_list(outputs)
    check_alike(tensor, pieces, group.size)
    check_count(pieces[group.rank], tensor.numel(), "rank's own output")
    return Call(pieces, collectives.all_gather_list, (tensor, pieces), str(tensor.dtype))


def all_gather_single(group: Group, output: Tensor, tensor: Tensor, opts: Options) -> Call:
    check_alike(only(tensor), [output], 1)
    check_count(output, tensor.numel() * group.size, "output")
    return Call([output], collectives.all_gather, (tensor, output), str(tensor.dtype))


def reduce_scatter(group: Group, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Call:
    output, pieces = only(outputs), _only_list(inputs)
    check_alike(output, pieces, group.size)
    check_count(output, pieces[group.rank].numel(), "output")
    return _reducing(output, collectives.reduce_scatter_list, pieces, opts, output)


def reduce_scatter_single(group: Group, output: Tensor, tensor: Tensor, opts: Options) -> Call:
    check_alike(only(output), [tensor], 1)
    check_count(tensor, output.numel() * group.size, "input")
    return _reducing(output, collectives.reduce_scatter, tensor, opts, output, [output.numel()] * group.size)


def gather(group: Group, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Call:
    tensor, root = only(inputs), _root(group, opts)
    pieces = _at_root(group, root, tensor, outputs)
    sides = {root: tensor}, dict(enumerate(pieces))
    return Call(pieces, collectives.exchange, sides, f"{tensor.dtype}, root={root}")


def scatter(group: Group, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Call:
    output, root = only(outputs), _root(group, opts)
    sides = dict(enumerate(_at_root(group, root, output, inputs))), {root: output}
    return Call([output], collectives.exchange, sides, f"{output.dtype}, root={root}")


def all_to_all(group: Group, outputs: Tensors, inputs: Tensors, opts: Options) -> Call:
    if not inputs:
        raise UsageError(f"the list must hold {group.size} tensors, one for each rank, not 0")
    for tensors in (inputs, outputs):
        check_alike(inputs[0], tensors, group.size)
    sides = dict(enumerate(inputs)), dict(enumerate(outputs))
    return Call(list(outputs), collectives.exchange, sides, str(inputs[0].dtype))


def all_to_all_single(
    group: Group, output: Tensor, tensor: Tensor, taken: Sequence[int], given: Sequence[int], opts: Options
) -> Call:
    check_alike(only(tensor), [output], 1)
    sides = rows(tensor, given, group.size), rows(output, taken, group.size)
    return Call(
        [output], collectives.exchange, tuple(dict(enumerate(side)) for side in sides), str(tensor.dtype)
    )


def all_reduce_coalesced(group: Group, tensors: Tensors, opts: Options) -> Call:
    return _joined([all_reduce(group, [tensor], opts) for tensor in tensors])


def all_gather_single_coalesced(group: Group, outputs: Tensors, inputs: Tensors, opts: Options) -> Call:
    return _joined([all_gather_single(group, *pair, opts) for pair in _pairs(outputs, inputs)])


def reduce_scatter_single_coalesced(group: Group, outputs: Tensors, inputs: Tensors, opts: Options) -> Call:
    return _joined([reduce_scatter_single(group, *pair, opts) for pair in _pairs(outputs, inputs)])


def all_gather_coalesced(group: Group, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Call:
    if len(outputs) != group.size or any(len(of_rank) != len(inputs) for of_rank in outputs):
        raise UsageError(
            f"the outputs must be {group.size} lists, one for each rank, of {len(inputs)} tensors"
        )
    by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
    return _joined([all_gather(group, [pieces], [tensor], opts) for pieces, tensor in by_input])


def _reducing(result: Tensor, step: Callable[..., None], whole: object, opts: Options, *rest: object) -> Call:
    dtype, op = reduction(result, opts)
    call = Call([result], step, (whole, dtype, op, *rest))
    if op in bitwise.OPS:
        sizes = [piece.numel() for piece in whole] if isinstance(whole, list) else ""
        return Call([result], bitwise.run, (step, *call.args), f"{call.reduction_terms()} {sizes}".rstrip())
    return call


def _joined(calls: Sequence[Call]) -> Call:
    """One call, so that it is refused as a whole, and ranks with lists of different lengths find out."""
    results = [result for call in calls for result in call.results]
    terms = [*map(_elements, results), *dict.fromkeys(call.terms for call in calls if call.terms)]
    return Call(results, _run_each, (tuple(calls),), f"[{', '.join(terms)}]")


def _run_each(engine: Engine, calls: Sequence[Call]) -> None:
    for call in calls:
        call.step(engine, *call.args)


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise UsageError(f"each input needs an output, but there are {len(inputs)} and {len(outputs)}")
    return list(zip(outputs, inputs, strict=True))


def _elements(tensor: Tensor) -> str:
    return f"{tensor.numel()} of {tensor.dtype}"


def _root(group: Group, opts: Options) -> int:
    if getattr(opts, "rootTensor", 0):
        raise unsupported("several tensors a rank in one call")
    return member(opts.rootRank, "the root", group.size)


def _only_list(lists: Sequence[Tensors]) -> list[Tensor]:
    if len(lists) > 1:
        raise unsupported("several tensors a rank in one call")
    return list(lists[0]) if lists else []


def _at_root(group: Group, root: int, model: Tensor, lists: Sequence[Tensors]) -> Tensors:
    if group.rank != root:
        return []
    check_alike(model, pieces := _only_list(lists), group.size)
    return pieces


class Collective(NamedTuple):
    name: str  # in messages
    forms: call_forms.Forms
    check: Callable[..., Call]  # takes the group, then the long form


# By the name of the method of torch's group. With an underscore added, that is its operator's too.
COLLECTIVES = {
    "barrier": Collective("barrier", call_forms.BARRIER, barrier),
    "allreduce": Collective("all_reduce", call_forms.ALLREDUCE, all_reduce),
    "reduce": Collective("reduce", call_forms.REDUCE, reduce),
    "broadcast": Collective("broadcast", call_forms.BROADCAST, broadcast),
    "allgather": Collective("all_gather", call_forms.ALLGATHER, all_gather),
    "_allgather_base": Collective("all_gather_into_tensor", call_forms.ALL_GATHER_SINGLE, all_gather_single),
    "reduce_scatter": Collective("reduce_scatter", call_forms.REDUCE_SCATTER, reduce_scatter),
    "_reduce_scatter_base": Collective(
        "reduce_scatter_tensor", call_forms.REDUCE_SCATTER_SINGLE, reduce_scatter_single
    ),
    "gather": Collective("gather", call_forms.GATHER, gather),
    "scatter": Collective("scatter", call_forms.SCATTER, scatter),
    "alltoall": Collective("all_to_all", call_forms.ALLTOALL, all_to_all),
    "alltoall_base": Collective("all_to_all_single", call_forms.ALL_TO_ALL_SINGLE, all_to_all_single),
    "allreduce_coalesced": Collective(
        "all_reduce_coalesced", call_forms.ALLREDUCE_COALESCED, all_reduce_coalesced
    ),
    "allgather_coalesced": Collective(
        "all_gather_coalesced", call_forms.ALLGATHER_COALESCED, all_gather_coalesced
    ),
    "allgather_into_tensor_coalesced": Collective(
        "all_gather_coalesced", call_forms.ALL_GATHER_SINGLE_COALESCED, all_gather_single_coalesced
    ),
    "reduce_scatter_tensor_coalesced": Collective(
        "reduce_scatter_coalesced",
        call_forms.REDUCE_SCATTER_SINGLE_COALESCED,
        reduce_scatter_single_coalesced,
    ),
}
