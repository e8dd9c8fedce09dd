"""`MPICommunicator`: mpi4py's names for a few collectives, with a count of the bytes they move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlaunch.collectives import mpi_owner
from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.engines import checking
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import group_of
from dlaunch.collectives.group_factory import uninterrupted
from dlaunch.collectives.mpi_style import calls
from dlaunch.collectives.mpi_style.buffers import Message, is_in_place, loaded_mpi
from dlaunch.collectives.operations import Operations

if TYPE_CHECKING:
    from mpi4py import MPI

_OMITTED: Any = object()


class MPICommunicator:
    """Wraps an mpi4py communicator or a dlaunch one. As in MPI, arrays count as flat, in memory order.

    `total_bytes_transferred` is what this rank would send and receive if it dealt with each peer directly.
    `src_array` and `dest_array` may also be given by mpi4py's names, `sendbuf` and `recvbuf`.
    """

    def __init__(self, comm: Communicator | MPI.Intracomm) -> None:
        self.comm = comm
        self.total_bytes_transferred = 0
        self._attached: Operations | None = None
        mpi = loaded_mpi()
        if isinstance(comm, Communicator):
            self._rank, self._size = comm.rank, comm.size
        elif mpi and isinstance(comm, mpi.Intracomm) and comm:
            from dlaunch.collectives.mpi_style.wrapping import operations_on

            self._rank, self._size = comm.Get_rank(), comm.Get_size()
            self._attach = partial(operations_on, comm)  # a collective, so it waits for the first
            mpi_owner.claim()
        else:
            raise UsageError(
                f"expected dlaunch.init() or a live communicator like MPI.COMM_WORLD, not {comm!r}"
            )

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._size

    def Barrier(self) -> None:
        with self._call("barrier") as operations:
            operations.barrier()

    def Allreduce(
        self,
        src_array: Array = _OMITTED,
        dest_array: Array = _OMITTED,
        op: str | MPI.Op = "sum",
        **named: Array,
    ) -> None:
        with self._call("all_reduce") as operations:
            if not named and (name := calls.plain_reduction(src_array, dest_array, op)):
                operations.all_reduce(src_array.ravel(), name, out=dest_array.ravel())
                self.total_bytes_transferred += 2 * src_array.nbytes * (self._size - 1)
                return
            with _checks(operations, "all_reduce"):
                src, dest = _buffers(src_array, dest_array, named)
                result = Message(dest, written=True)
                source = result if is_in_place(src) else Message(src)
                calls.check_count(result, source.count)
                op = calls.checked_op(op, source, result)
            if isinstance(op, str):
                operations.all_reduce(source.array, op, out=result.array)
            else:
                arguments = calls.apart(source, result), result.for_mpi(), op
                calls.by_mpi(operations, "all_reduce", calls.reduction(source, op), "Iallreduce", *arguments)
            self._finish(result, source.nbytes + result.nbytes)

    def Allgather(self, src_array: Array = _OMITTED, dest_array: Array = _OMITTED, **named: Array) -> None:
        with self._call("all_gather") as operations:
            with _checks(operations, "all_gather"):
                src, dest = _buffers(src_array, dest_array, named)
                result = Message(dest, written=True, blocks=self._size)
                source = None if is_in_place(src) else Message(src)
                is_ours = calls.check_gather(source, result, self._size)
            block = result.count // self._size
            if is_ours:
                own = source.array if source else result.array[self._rank * block :][:block]
                operations.all_gather(own, out=result.array)
            else:
                arguments = (
                    calls.apart(source, result) if source else loaded_mpi().IN_PLACE,
                    result.for_mpi(block),
                )
                calls.by_mpi(operations, "all_gather", f"{result.nbytes} bytes", "Iallgather", *arguments)
            self._finish(result, result.nbytes // self._size + result.nbytes)

    def Reduce_scatter(
        self,
        src_array: Array = _OMITTED,
        dest_array: Array = _OMITTED,
        recvcounts: Sequence[int] | str | MPI.Op | None = None,
        op: str | MPI.Op = "sum",
        **named: Array,
    ) -> None:
        """Without `recvcounts`, whose place `op` may take, each rank gets what its destination holds."""
        given: Any = recvcounts
        if isinstance(given, (str, getattr(loaded_mpi(), "Op", str))):
            given, op = None, given
        with self._call("reduce_scatter") as operations:
            with _checks(operations, "reduce_scatter"):
                src, dest = _buffers(src_array, dest_array, named)
                result = Message(dest, written=True)
                source = result if is_in_place(src) else Message(src)
                op = calls.checked_op(op, source, result)
                source.check_device(group_of(operations), result)
                counts = calls.given_counts(given, self._size)
                if counts is None and source is result:
                    counts = [source.count // self._size] * self._size
            if counts is None:
                own = np.where(np.arange(self._size) == self._rank, result.count, 0)
                counts = operations.all_reduce(own).tolist()
            with _checks(operations, "reduce_scatter"):
                if source.count != sum(counts):
                    raise UsageError(
                        f"{source.count} elements do not divide into the ranks' blocks, {counts}"
                    )
                if source is not result:
                    calls.check_count(result, counts[self._rank])
            if isinstance(op, str):
                piece = result.array[: counts[self._rank]]
                calls.reduce_scatter(group_of(operations), source.array, piece, op, counts)
            else:
                arguments = calls.apart(source, result), result.for_mpi(counts[self._rank]), counts, op
                terms = f"{calls.reduction(source, op)}, in blocks of {counts}"
                calls.by_mpi(operations, "reduce_scatter", terms, "Ireduce_scatter", *arguments)
            self._finish(result, source.nbytes + source.nbytes * counts[self._rank] // max(source.count, 1))

    def Split(self, color: int | None = 0, key: int = 0) -> MPICommunicator | None:
        """None or MPI.UNDEFINED as color gives None."""
        comm, mpi = self.comm, loaded_mpi()
        if mpi and isinstance(color, int | np.integer) and color == mpi.UNDEFINED:
            color = None
        if isinstance(comm, Communicator):
            part = comm.split(color, key)
            return MPICommunicator(part) if part else None
        with self._call("split") as operations:
            with _checks(operations, "split"):
                if color is not None and integer(color, "color") < 0:
                    raise UsageError(f"MPI takes no negative color, such as {color}; None joins no group")
                if max(color or 0, abs(integer(key, "key"))) >= 2**31:
                    raise UsageError(f"MPI takes a color and a key of 32 bits, not {color} and {key}")
            group = group_of(operations)

            def split() -> MPICommunicator | None:
                checking.compare(group.host, "split()")
                made: Any = comm.Split(mpi.UNDEFINED if color is None else color, key)
                if not made:
                    return None
                part = MPICommunicator(made)
                part._operations("split")  # now, so that an abort can reach its members
                return part

            def give_up(part: MPICommunicator | None) -> None:
                if part:
                    group_of(part._operations("split")).abort()

            return group.run("split", uninterrupted, split, give_up)

    def _operations(self, name: str) -> Operations:
        if isinstance(self.comm, Communicator):
            return self.comm
        if self._attached is None:
            self._attached = self._attach(name)
        return self._attached

    @contextmanager
    def _call(self, name: str) -> Iterator[Operations]:
        operations = self._operations(name)
        try:
            yield operations
        except BaseException as error:
            group_of(operations).abort_unless_in_step(error)
            raise

    def _finish(self, result: Message, nbytes: int) -> None:
        result.finish()
        self.total_bytes_transferred += nbytes * (self._size - 1)


@contextmanager
def _checks(operations: Operations, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as fault:
        group_of(operations).refuse(name, fault)


def _buffers(src: Array, dest: Array, named: dict[str, Array]) -> tuple[Array, Array]:
    src = named.pop("sendbuf", src) if src is _OMITTED else src
    dest = named.pop("recvbuf", dest) if dest is _OMITTED else dest
    if named:
        raise TypeError(f"unexpected or repeated keyword argument {next(iter(named))!r}")
    if src is _OMITTED or dest is _OMITTED:
        raise TypeError("this call takes a source and a destination")
    return src, dest
