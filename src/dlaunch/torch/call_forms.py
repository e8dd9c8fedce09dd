"""The overloads of torch's group methods. Each call is brought to the long form: tensors, then options.

A subclass in Python replaces torch's bindings, and with them their reading of the arguments.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _distributed_c10d as c10d

from dlaunch.collectives.errors import UsageError

# By parameter: how many lists surround a tensor. None stands for a list of sizes.
Depths = Mapping[str, int | None]

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


class NoSuchForm(UsageError, TypeError):
    """torch raises a TypeError for this."""


class _Form(NamedTuple):
    data: Depths
    settings: tuple[str, ...]  # all but the root are optional

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        names = (*self.data, *self.settings)
        given = dict(zip(names, args, strict=False), **kwargs)
        required = {*self.data, *{"root"}.intersection(names)}
        if len(given) < len(args) + len(kwargs) or not required <= given.keys() <= set(names):
            return None
        return given if all(_fits(given[name], depth) for name, depth in self.data.items()) else None

    def __str__(self) -> str:
        data = [
            name if not depth else f"{'[' * depth}{name}{']' * depth}" for name, depth in self.data.items()
        ]
        return f"({', '.join([*data, *self.settings])})"


class Forms:
    """Of one method, under torch's names for the parameters."""

    def __init__(self, options: type, long: Depths, *short: tuple[Depths, tuple[str, ...]]) -> None:
        self.options, self.length = options, len(long) + 1
        self._long = long
        self._forms = [_Form(long, ("opts",)), *(_Form(*form) for form in short)]

    def to_long(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        for form in self._forms:
            if (given := form.bind(args, kwargs)) is not None and (options := self._options(given)):
                pairs = zip(form.data.items(), self._long.values(), strict=True)
                data = [_nested(given[key], (wanted or 0) - (depth or 0)) for (key, depth), wanted in pairs]
                return *data, options
        kinds = [*(type(arg).__name__ for arg in args), *(f"{key}=..." for key in kwargs)]
        raise NoSuchForm(f"{name} takes {' or '.join(map(str, self._forms))}, not ({', '.join(kinds)})")

    def _options(self, given: Mapping[str, Any]) -> Any:
        if "opts" in given:
            return given["opts"] if isinstance(given["opts"], self.options) else None
        options = self.options()
        try:
            for key in _FIELDS.keys() & given.keys():
                if key != "timeout" or given[key] is not None:
                    setattr(options, _FIELDS[key], given[key])
        except TypeError:
            return None
        return options


def _fits(value: Any, depth: int | None) -> bool:
    if depth == 0:
        return isinstance(value, Tensor)
    if depth is None:
        return hasattr(value, "__len__") and all(hasattr(size, "__index__") for size in value)
    return isinstance(value, Sequence) and all(_fits(item, depth - 1) for item in value)


def _nested(value: Any, times: int) -> Any:
    return _nested([value], times - 1) if times else value


_OP, _ROOT = ("op", "timeout"), ("root", "timeout")
_PAIRS = {"outputs": 1, "inputs": 1}
_SPLIT = {"output": 0, "input": 0, "output_split_sizes": None, "input_split_sizes": None}
_GATHER, _SHORT_GATHER = {"output_tensors": 2, "input_tensors": 1}, {"output_tensors": 1, "input_tensor": 0}
_SCATTER = {"output_tensors": 1, "input_tensors": 2}

ALLREDUCE = Forms(c10d.AllreduceOptions, {"tensors": 1}, ({"tensors": 1}, _OP), ({"tensor": 0}, _OP))
REDUCE = Forms(c10d.ReduceOptions, {"tensors": 1}, ({"tensor": 0}, ("root", *_OP)))
BROADCAST = Forms(c10d.BroadcastOptions, {"tensors": 1}, ({"tensor": 0}, _ROOT))
ALLGATHER = Forms(c10d.AllgatherOptions, _GATHER, (_SHORT_GATHER, ("timeout",)))
ALL_GATHER_SINGLE = Forms(c10d.AllgatherOptions, {"output": 0, "input": 0})
REDUCE_SCATTER = Forms(c10d.ReduceScatterOptions, _SCATTER, ({"output": 0, "input": 1}, _OP))
REDUCE_SCATTER_SINGLE = Forms(c10d.ReduceScatterOptions, {"outputTensor": 0, "inputTensor": 0})
GATHER = Forms(c10d.GatherOptions, _GATHER, (_SHORT_GATHER, _ROOT))
SCATTER = Forms(c10d.ScatterOptions, _SCATTER, ({"output_tensor": 0, "input_tensors": 1}, _ROOT))
ALLTOALL = Forms(c10d.AllToAllOptions, {"output_tensors": 1, "input_tensors": 1})
ALL_TO_ALL_SINGLE = Forms(c10d.AllToAllOptions, _SPLIT, (_SPLIT, ("timeout",)))
BARRIER = Forms(c10d.BarrierOptions, {}, ({}, ("timeout",)))
ALLREDUCE_COALESCED = Forms(c10d.AllreduceCoalescedOptions, {"tensors": 1})
ALLGATHER_COALESCED = Forms(c10d.AllgatherOptions, {"output_lists": 2, "input_list": 1})
ALL_GATHER_SINGLE_COALESCED = Forms(c10d.AllgatherOptions, _PAIRS)
REDUCE_SCATTER_SINGLE_COALESCED = Forms(c10d.ReduceScatterOptions, _PAIRS)
