"""Checks the arguments of each collective, in their long form, and says what is to be run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from dlaunch.collectives.arguments import member
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group
from dlaunch.torch import collectives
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
        return f"{_SAME_CALL.get(name, name)}({self.terms or self._reduction_terms()})"

    def _reduction_terms(self) -> str:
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
    tensor = only(tensors)
    return Call([tensor], collectives.all_reduce, (tensor, *reduction(tensor, opts)))


def reduce(group: Group, tensors: Tensors, opts: Options) -> Call:
    tensor = only(tensors)
    return Call([tensor], collectives.reduce, (tensor, *reduction(tensor, opts), _root(group, opts)))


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
    return Call([output], collectives.reduce_scatter_list, (pieces, *reduction(output, opts), output))


def reduce_scatter_single(group: Group, output: Tensor, tensor: Tensor, opts: Options) -> Call:
    check_alike(only(output), [tensor], 1)
    check_count(tensor, output.numel() * group.size, "input")
    how = *reduction(output, opts), output, [output.numel()] * group.size
    return Call([output], collectives.reduce_scatter, (tensor, *how))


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


def all_gather_coalesced(*_: object) -> NoReturn:
    raise unsupported("all_gather_coalesced")


def _joined(calls: Sequence[Call]) -> Call:
    """One call, so that it is refused as a whole, and ranks with lists of different lengths find out."""
    results = [result for call in calls for result in call.results]
    return Call(results, _run_each, (tuple(calls),), f"[{', '.join(map(_elements, results))}]")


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
