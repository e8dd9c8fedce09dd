"""`MPICommunicator`: mpi4py's names for a few collectives, with a count of the bytes they move."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import ArraySpec, Operand, Output, inspect
from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group, group_of
from dlaunch.collectives.operations import Operations

if TYPE_CHECKING:
    from mpi4py import MPI


class MPICommunicator:
    """Wraps an mpi4py communicator or a dlaunch one. As in MPI, arrays count as flat, whatever their shape.

    `total_bytes_transferred` is what this rank would send and receive if it dealt with each peer directly.
    """

    def __init__(self, comm: Communicator | MPI.Intracomm) -> None:
        self.comm = comm
        self.total_bytes_transferred = 0
        self._operations: Operations
        mpi = sys.modules.get("mpi4py.MPI")
        if isinstance(comm, Communicator):
            self._operations = comm
        elif mpi and isinstance(comm, mpi.Intracomm) and comm:
            from dlaunch.collectives.engines.mpi import MPIEngine

            self._operations = Operations(Group(MPIEngine(comm)))
        else:
            raise UsageError(
                f"expected dlaunch.init() or a live communicator like MPI.COMM_WORLD, not {comm!r}"
            )

    def Get_rank(self) -> int:
        return self._operations.rank

    def Get_size(self) -> int:
        return self._operations.size

    def Barrier(self) -> None:
        self._operations.barrier()

    def Allreduce(self, src_array: Array, dest_array: Array, op: str | MPI.Op = "sum") -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and src_array is mpi.IN_PLACE:
            src_array = dest_array
        self._transfer("all_reduce", src_array, dest_array, 1, 1, op=op)

    def Allgather(self, src_array: Array, dest_array: Array) -> None:
        self._transfer("all_gather", src_array, dest_array, 1, self.Get_size())

    def Reduce_scatter(self, src_array: Array, dest_array: Array, op: str | MPI.Op = "sum") -> None:
        """Each rank gets an equal block, as from MPI's Reduce_scatter_block."""
        self._transfer("reduce_scatter", src_array, dest_array, self.Get_size(), 1, op=op)

    def Split(self, *, key: int = 0, color: int | None = 0) -> MPICommunicator | None:
        """Keywords only, since wrappers disagree on the order. None or MPI.UNDEFINED as color gives None."""
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and color == mpi.UNDEFINED:
            color = None
        part: Any
        if isinstance(self.comm, Communicator):
            part = self.comm.split(color, key)
        else:
            assert mpi
            if color is not None and integer(color, "color") < 0:
                raise UsageError(f"MPI takes no negative color, such as {color}; None joins no group")
            chosen = mpi.UNDEFINED if color is None else color
            part = group_of(self._operations).run("split", self.comm.Split, chosen, integer(key, "key"))
        return MPICommunicator(part) if part else None

    def _transfer(
        self, name: str, src: Array, dest: Array, src_blocks: int, dest_blocks: int, **options: str | MPI.Op
    ) -> None:
        try:
            if "op" in options:
                options["op"] = _op_name(options["op"])
            source = Operand(src)
            library, _, spec = inspect(dest)
            _check_sizes(source.spec, spec, src_blocks, dest_blocks)
            result = Output(library, spec, dest)
            if result.fault:
                raise result.fault
        except UsageError as fault:
            if (group := group_of(self._operations)).checked:
                group.compare(name, fault)
            raise
        getattr(self._operations, name)(
            source.library.reshape(source.buffer.owner, (source.buffer.count,)),
            out=library.reshape(result.buffer.owner, (result.buffer.count,)),
            **options,
        )
        result.finish()
        self.total_bytes_transferred += (source.buffer.nbytes + result.buffer.nbytes) * (self.Get_size() - 1)


def _check_sizes(src: ArraySpec, dest: ArraySpec, src_blocks: int, dest_blocks: int) -> None:
    if src.dtype != dest.dtype:
        raise UsageError(f"the source is {src.dtype.name} but the destination is {dest.dtype.name}")
    block, rest = divmod(src.elements, src_blocks)
    if rest:
        raise UsageError(
            f"{src.elements} elements do not divide into {src_blocks} equal blocks; "
            "a dlaunch communicator's reduce_scatter takes uneven lengths"
        )
    if dest.elements != block * dest_blocks:
        raise UsageError(f"the destination must have {block * dest_blocks} elements, but has {dest.elements}")


def _op_name(op: str | MPI.Op) -> str:
    if isinstance(op, str):
        return op
    mpi = sys.modules.get("mpi4py.MPI")
    for name in ("sum", "prod", "min", "max"):
        if mpi and op == getattr(mpi, name.upper()):
            return name
    raise UsageError(f"op must be MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX or a name such as 'avg', not {op!r}")
