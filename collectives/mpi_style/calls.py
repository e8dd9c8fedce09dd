"""The checks of `MPICommunicator`'s calls, and the transfers that a dlaunch communicator lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import Operand, Output, inspect
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import check_op
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group, group_of
from dlaunch.collectives.mpi_style.buffers import Message, loaded_mpi
from dlaunch.collectives.operations import Operations

if TYPE_CHECKING:
    from mpi4py import MPI

_OUR_OPS = ("SUM", "PROD", "MIN", "MAX")
_OTHER_OPS = ("LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR", "MINLOC", "MAXLOC")
_PLAIN_DTYPES = {np.dtype(name) for name in DTYPES if name != "bfloat16"}


def plain_reduction(src: Array, dest: Array, op: Any) -> str | None:
    """The op's name in the usual all-reduce, whose arrays need no staging, which would cost more than it."""
    if type(src) is not np.ndarray or type(dest) is not np.ndarray or src.size != dest.size:
        return None
    if src.dtype != dest.dtype or src.dtype not in _PLAIN_DTYPES:
        return None
    return _our_name(op) if src.flags.c_contiguous and dest.flags.carray else None


def _our_name(op: Any) -> str | None:
    if isinstance(op, str):
        return op
    if (mpi := loaded_mpi()) and isinstance(op, mpi.Op):
        for name in _OUR_OPS:
            if op == getattr(mpi, name):
                return name.lower()
    return None


def check_count(result: Message, count: int) -> None:
    if result.count != count:
        raise UsageError(f"the destination must have {count} elements, but has {result.count}")


def _check_alike(source: Message, result: Message) -> None:
    if source.element != result.element:
        raise UsageError(f"the source is {source.element} but the destination is {result.element}")


def check_gather(source: Message | None, result: Message, ranks: int) -> bool:
    """Says whether dlaunch's own all_gather can do it."""
    messages = [source, result] if source else [result]
    if source and source.element != result.element:
        if not any(message.is_described or message.element == "uint8" for message in messages):
            _check_alike(source, result)
        if result.nbytes != source.nbytes * ranks:
            raise UsageError(f"the destination must have {source.nbytes * ranks} bytes, not {result.nbytes}")
    elif source:
        check_count(result, source.count * ranks)
    if result.count % ranks:
        raise UsageError(f"the destination's {result.count} elements do not divide among {ranks} ranks")
    if all(message.datatype is None and message.dtype == result.dtype for message in messages):
        return True
    for message in messages:
        _rehearse("Allgather", message)
    return False


def given_counts(given: Any, ranks: int) -> list[int] | None:
    if given is None:
        return None
    counts = [integer(count, "each of recvcounts") for count in given]
    if len(counts) != ranks or min(counts) < 0:
        raise UsageError(f"recvcounts must have a length for each of the {ranks} ranks, not {counts}")
    return counts


def checked_op(op: Any, source: Message, result: Message) -> str | MPI.Op:
    """The op's name if dlaunch's own reduction can do it, else MPI's op."""
    _check_alike(source, result)
    mpi = loaded_mpi()
    if mpi and isinstance(op, mpi.Op):
        op = _our_name(op) or op
    elif not isinstance(op, str):
        raise UsageError(f"op must be one of MPI's, such as MPI.SUM, or a name such as 'avg', not {op!r}")
    if isinstance(op, str):
        if source.datatype is None:
            check_op(op, source.dtype)
            return op
        if op.upper() not in _OUR_OPS:
            raise UsageError(f"op must be one of MPI's for {source.element}, not {op!r}")
        op = getattr(mpi, op.upper())
    source.for_mpi()
    _rehearse("Allreduce", result, op)
    chosen: MPI.Op = op
    return chosen


def _rehearse(method: str, message: Message, *op: MPI.Op) -> None:
    """Have MPI judge the arguments before the peers rely on this rank."""
    mpi = loaded_mpi()
    try:
        getattr(mpi.COMM_SELF, method)(mpi.IN_PLACE, message.for_mpi(min(message.count, 1)), *op)
    except mpi.Exception as error:
        raise UsageError(f"MPI refuses this op or datatype: {error}") from None


def reduction(source: Message, op: MPI.Op) -> str:
    names = [f"MPI.{name}" for name in (*_OUR_OPS, *_OTHER_OPS) if op == getattr(loaded_mpi(), name)]
    return f"{source.count} of {source.element}, op={names[0] if names else 'a function'}"


def apart(source: Message, result: Message) -> list[Any]:
    """MPI forbids the two to overlap."""
    memory, *rest = source.for_mpi()
    return [memory.copy() if np.may_share_memory(memory, result.for_mpi()[0]) else memory, *rest]


def by_mpi(operations: Operations, name: str, terms: str, method: str, *arguments: Any) -> None:
    group = group_of(operations)

    def transfer() -> None:
        checking.compare(group.host, f"{name}({terms})")
        if group.mpi:
            group.mpi.requests.run(getattr(group.mpi.comm, method), *arguments)
        else:
            getattr(loaded_mpi().COMM_SELF, method)(*arguments).Wait()

    group.run(name, transfer)


def reduce_scatter(group: Group, x: Array, out: Array, op: str, counts: list[int]) -> None:
    """The communicator's own divides only as numpy.array_split does."""

    def transfer() -> None:
        source = Operand(x)
        library, _, spec = inspect(out)
        result = Output(library, spec, out, source)
        group.engine_for(source.spec).reduce_scatter(source.buffer, result.buffer, op, counts)
        result.finish()

    group.run("reduce_scatter", transfer)
