"""The "dlaunch" back end: a ProcessGroup whose methods check their arguments and hand them to a queue."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from dlaunch.collectives.arguments import member
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.engines.mpi_loading import refuse_in_child
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group
from dlaunch.collectives.group_factory import form_group
from dlaunch.collectives.progress import inside
from dlaunch.torch import collectives
from dlaunch.torch.tensors import check_alike, check_count, only, reduction, rows, unsupported
from dlaunch.torch.work_queue import Step, Work, WorkQueue, seconds

NAME = "dlaunch"
_NO_LIMIT = min(1e8, threading.TIMEOUT_MAX)

Tensors = Sequence[Tensor]
Options = Any  # torch has a class for each call's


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


class DlaunchProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._queue = group, WorkQueue(group, timeout)
        self._rank, self._size = group.rank, group.size
        self._name = self._description = ""

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor = only(tensors)
        return self._call(
            "all_reduce", [tensor], opts, collectives.all_reduce, tensor, *reduction(tensor, opts)
        )

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        tensor = only(tensors)
        how = *reduction(tensor, opts), self._root(opts)
        return self._call("reduce", [tensor], opts, collectives.reduce, tensor, *how)

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor = only(tensors)
        return self._call("broadcast", [tensor], opts, collectives.broadcast, tensor, self._root(opts))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        tensor, pieces = only(inputs), list(outputs[0])
        check_alike(tensor, pieces, self._size)
        check_count(pieces[self._rank], tensor.numel(), "rank's own output")
        return self._call("all_gather", pieces, opts, collectives.all_gather_list, tensor, pieces)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        check_alike(only(tensor), [output], 1)
        check_count(output, tensor.numel() * self._size, "output")
        return self._call("all_gather_into_tensor", [output], opts, collectives.all_gather, tensor, output)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Work:
        output, pieces = only(outputs), list(inputs[0])
        check_alike(output, pieces, self._size)
        check_count(output, pieces[self._rank].numel(), "output")
        how = *reduction(output, opts), output
        return self._call("reduce_scatter", [output], opts, collectives.reduce_scatter_list, pieces, *how)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        check_alike(only(output), [tensor], 1)
        check_count(tensor, output.numel() * self._size, "input")
        how = *reduction(output, opts), output, [output.numel()] * self._size
        return self._call("reduce_scatter_tensor", [output], opts, collectives.reduce_scatter, tensor, *how)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Work:
        tensor, root = only(inputs), self._root(opts)
        pieces = self._at_root(root, tensor, outputs)
        return self._exchange("gather", opts, {root: tensor}, dict(enumerate(pieces)))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Work:
        output, root = only(outputs), self._root(opts)
        pieces = self._at_root(root, output, inputs)
        return self._exchange("scatter", opts, dict(enumerate(pieces)), {root: output})

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        for tensors in (inputs, outputs):
            check_alike(only(inputs[:1]), tensors, self._size)
        return self._exchange("all_to_all", opts, dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, taken: list[int], given: list[int], opts: Options = None
    ) -> Work:
        check_alike(only(tensor), [output], 1)
        pieces = rows(tensor, given, self._size), rows(output, taken, self._size)
        sends, recvs = (dict(enumerate(side)) for side in pieces)
        return self._call("all_to_all_single", [output], opts, collectives.exchange, sends, recvs)

    def barrier(self, opts: Options = None) -> Work:
        timeout = getattr(opts, "timeout", None)
        if seconds(timeout) is None:
            return self._call("barrier", [], opts, collectives.barrier)
        if opts.asyncOp:
            raise UsageError("an asynchronous barrier takes no timeout; pass it to wait()")
        work = self._queue.call("barrier", [], False, collectives.barrier)
        work.wait(timeout)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        return self._joined([self.allreduce([tensor], opts) for tensor in tensors], tensors, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined([self.all_gather_single(*pair, opts) for pair in pairs], outputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs, opts)

    def allgather_coalesced(self, *_: object) -> NoReturn:
        raise unsupported("all_gather_coalesced")

    # Their earlier names, which torch and other libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("send", tensors, member(peer, "dst", self._size), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("recv", tensors, member(peer, "src", self._size), tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message("recv", tensors, None, tag)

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

    def _call(self, name: str, results: Tensors, opts: Options, step: Step, *args: Any) -> Work:
        return self._queue.call(name, results, not getattr(opts, "asyncOp", True), step, *args)

    def _exchange(self, name: str, opts: Options, sends: dict[int, Tensor], recvs: dict[int, Tensor]) -> Work:
        return self._call(name, list(recvs.values()), opts, collectives.exchange, sends, recvs)

    def _joined(self, works: Iterable[Work], results: Tensors, opts: Options) -> Work:
        """One handle for several calls, which fails if any has."""
        return self._call("coalesced", results, opts, lambda _: _wait_for(works))

    def _root(self, opts: Options) -> int:
        return member(getattr(opts, "rootRank", opts or 0), "the root", self._size)

    def _at_root(self, root: int, model: Tensor, lists: Sequence[Tensors]) -> Tensors:
        if self._rank != root:
            return []
        check_alike(model, lists[0], self._size)
        return lists[0]

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        self._group.check_usable()
        if self._group.mpi is None:
            raise UsageError(f"a group of one has no peer for {name}")
        from dlaunch.torch.messages import MessageWork

        return MessageWork(self._group.mpi.comm, name, only(tensors), peer, tag, self._queue.timeout)


def _wait_for(works: Iterable[Work]) -> None:
    for work in works:
        work.wait()


def _limit(timeout: timedelta) -> float:
    return min(seconds(timeout) or _NO_LIMIT, _NO_LIMIT)
