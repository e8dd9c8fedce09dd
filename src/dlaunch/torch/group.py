"""The "dlaunch" back end: a ProcessGroup whose methods check their arguments and hand them to a queue."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from dlaunch.collectives.arguments import member
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.engines.mpi_loading import refuse_in_child
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group
from dlaunch.collectives.group_factory import form_group
from dlaunch.collectives.progress import inside
from dlaunch.torch import call_forms, calls
from dlaunch.torch.call_forms import Forms
from dlaunch.torch.calls import Call, Options, Tensors
from dlaunch.torch.tensors import only, unsupported
from dlaunch.torch.work import Work, seconds
from dlaunch.torch.work_queue import WorkQueue

NAME = "dlaunch"
_NO_LIMIT = min(1e8, threading.TIMEOUT_MAX)


def create(options: Options, backend_options: object) -> DlaunchProcessGroup:
    """What torch calls on each member of a new group."""
    if backend_options is not None:
        raise UsageError("the dlaunch back end takes no pg_options; leave them out")
    ranks = tuple(options.global_ranks_in_group)
    rank, size = (
        (dist.get_rank(), dist.get_world_size()) if ranks else (options.group_rank, options.group_size)
    )
    timeout = _limit(options.timeout)
    context, ranks = _context(os.getpid(), rank, size), ranks or tuple(range(size))
    refuse_in_child("the dlaunch back end", len(ranks))
    if 1 < len(ranks) < size and "mpi4py.MPI" not in sys.modules:
        raise UsageError(
            "the first dlaunch group starts MPI, which takes all ranks; call new_group(backend='dlaunch') "
            "on all of them first, or use gloo for this group"
        )
    with inside("init_process_group" if len(ranks) == size else "new_group"):
        return DlaunchProcessGroup(form_group(context, ranks, "torch", timeout), timeout)


@functools.cache
def _context(_pid: int, rank: int, size: int) -> RankContext:
    """Not that of `dlaunch.init()`, which closes with its world. `rank` and `size` are of torch's world."""
    context = RankContext()
    if (rank, size) == (context.rank, context.size):
        return context
    if context.has_launcher:
        remedy = f"its launcher made it rank {context.rank} of {context.size}. Leave rank and world_size out"
    else:
        remedy = "no launcher started it. Start the script with dlaunch or torchrun"
    raise UsageError(f"torch takes this process for rank {rank} of {size}, but {remedy}, or use gloo")


def _collective(name: str, forms: Forms, check: Callable[..., Call]) -> Callable[..., Work]:
    """A method of the group. `check` takes the long form of its arguments."""

    def method(self: DlaunchProcessGroup, /, *args: Any, **kwargs: Any) -> Work:
        try:
            try:
                if kwargs or len(args) != forms.length or type(args[-1]) is not forms.options:
                    args = forms.to_long(name, args, kwargs)
                call = check(self._group, *args)
            except Exception as fault:
                self._queue.refuse(name, fault, block=bool(args) and not getattr(args[-1], "asyncOp", True))
            return self._queue.call(name, call, not args[-1].asyncOp, seconds(args[-1].timeout))
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    return method


class DlaunchProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._queue = group, WorkQueue(group, timeout)
        self._size = group.size
        self._name = self._description = ""

    barrier = _collective("barrier", call_forms.BARRIER, calls.barrier)
    allreduce = _collective("all_reduce", call_forms.ALLREDUCE, calls.all_reduce)
    reduce = _collective("reduce", call_forms.REDUCE, calls.reduce)
    broadcast = _collective("broadcast", call_forms.BROADCAST, calls.broadcast)
    allgather = _collective("all_gather", call_forms.ALLGATHER, calls.all_gather)
    all_gather_single = _collective(
        "all_gather_into_tensor", call_forms.ALL_GATHER_SINGLE, calls.all_gather_single
    )
    reduce_scatter = _collective("reduce_scatter", call_forms.REDUCE_SCATTER, calls.reduce_scatter)
    reduce_scatter_single = _collective(
        "reduce_scatter_tensor", call_forms.REDUCE_SCATTER_SINGLE, calls.reduce_scatter_single
    )
    gather = _collective("gather", call_forms.GATHER, calls.gather)
    scatter = _collective("scatter", call_forms.SCATTER, calls.scatter)
    alltoall = _collective("all_to_all", call_forms.ALLTOALL, calls.all_to_all)
    all_to_all_single = _collective(
        "all_to_all_single", call_forms.ALL_TO_ALL_SINGLE, calls.all_to_all_single
    )
    allreduce_coalesced = _collective(
        "all_reduce_coalesced", call_forms.ALLREDUCE_COALESCED, calls.all_reduce_coalesced
    )
    allgather_coalesced = _collective(
        "all_gather_coalesced", call_forms.ALLGATHER_COALESCED, calls.all_gather_coalesced
    )
    all_gather_single_coalesced = _collective(
        "all_gather_coalesced", call_forms.ALL_GATHER_SINGLE_COALESCED, calls.all_gather_single_coalesced
    )
    reduce_scatter_single_coalesced = _collective(
        "reduce_scatter_coalesced",
        call_forms.REDUCE_SCATTER_SINGLE_COALESCED,
        calls.reduce_scatter_single_coalesced,
    )

    # Their earlier names, which torch and other libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message("send", tensors, member(dstRank, "dst", self._size), tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message("recv", tensors, member(srcRank, "src", self._size), tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message("recv", tensors, None, tag)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> NoReturn:
        raise unsupported("monitored_barrier")

    def set_timeout(self, timeout: timedelta) -> None:
        self._queue.set_timeout(_limit(timeout))

    def shutdown(self) -> None:
        self._queue.close()

    def abort(self) -> None:
        self._queue.close(limit=0)

    # torch's C++ looks for these. Its own versions ask a C++ back end, which this group lacks.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        self._group.check_usable()
        if self._group.mpi is None:
            raise UsageError(f"a group of one has no peer for {name}")
        from dlaunch.torch.messages import MessageWork

        return MessageWork(self._group, name, only(tensors), peer, tag, self._queue.timeout)


def _limit(timeout: timedelta) -> float:
    return min(seconds(timeout) or _NO_LIMIT, _NO_LIMIT)
