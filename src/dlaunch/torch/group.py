"""The "dlaunch" back end: a ProcessGroup whose methods check their arguments and hand them to a queue.

torch lets Python subclass a group, but not a back end. So ours replaces the group that torch has begun to
fill. It keeps that *plain* one for its store, for other devices, and as the way into the dispatcher.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from dlaunch.collectives.arguments import member
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.engines.mpi_loading import refuse_in_child
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group
from dlaunch.collectives.group_factory import form_group
from dlaunch.collectives.progress import inside
from dlaunch.torch import dispatcher, overrides
from dlaunch.torch.calls import COLLECTIVES, Collective, Options, Tensors
from dlaunch.torch.compiler import never_compiled
from dlaunch.torch.cpu_backend import NAME, CpuBackend, lacking
from dlaunch.torch.dispatcher import is_profiling, modes_in_force
from dlaunch.torch.monitored_barrier import monitored_barrier
from dlaunch.torch.tensors import NeedsDispatcher, only, unsupported
from dlaunch.torch.work import Work, seconds
from dlaunch.torch.work_queue import WorkQueue, limit_of

_CPU = torch.device("cpu")
_TAGS = 2**31  # torch's are ints of C. Those from here on are for monitored barriers
# Compiled code then finds an asynchronous call by its tensor, in a registry that torch's own group fills.
_registers_work = getattr(c10d, "_allow_inflight_collective_as_graph_input", bool)


def create(options: Options, backend_options: object) -> DlaunchProcessGroup:
    """What torch calls on each member of a new group, after it has made the other devices' back ends."""
    torchs = sys._getframe(1).f_locals  # it passes neither its group nor the device
    plain, device = torchs["pg"], torchs["device"]
    if device != "cpu":
        raise UsageError(
            f"the dlaunch back end is for the CPU, not {device}; write 'cpu:dlaunch,{device}:...'"
        )
    if backend_options is not None and not plain._device_types:
        raise UsageError("the dlaunch back end takes no pg_options; leave them out")
    ranks = tuple(options.global_ranks_in_group)
    rank, size = (
        (dist.get_rank(), dist.get_world_size()) if ranks else (options.group_rank, options.group_size)
    )
    context, ranks = _context(os.getpid(), rank, size), ranks or tuple(range(size))
    refuse_in_child("the dlaunch back end", len(ranks))
    if 1 < len(ranks) < size and "mpi4py.MPI" not in sys.modules:
        raise UsageError(
            "the first dlaunch group starts MPI, which takes all ranks; call new_group(backend='dlaunch') "
            "on all of them first, or use gloo for this group"
        )
    with inside("init_process_group" if len(ranks) == size else "new_group"):
        return DlaunchProcessGroup(context, ranks, limit_of(options.timeout), plain)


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


def _method(torchs_name: str) -> Callable[..., Any]:
    collective = COLLECTIVES[torchs_name]
    name, forms = collective.name, collective.forms

    def method(self: DlaunchProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != forms.length or type(args[-1]) is not forms.options:
            try:
                args = forms.to_long(name, args, kwargs)
            except Exception as fault:
                self._refuse(name, fault)
        if not (self._others or is_profiling() or modes_in_force() or _registers_work()):
            try:
                return self._start(collective, args, may_dispatch=True)
            except NeedsDispatcher:
                pass
        return dispatcher.through(getattr(self._plain, torchs_name), *args)

    return method


def _of_other_devices(name: str, what: str) -> Callable[..., Any]:
    def method(self: DlaunchProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        is_theirs = self._others and _CPU not in (*args, *kwargs.values())
        return (getattr(self._plain, name) if is_theirs else lacking(what))(*args, **kwargs)

    return method


@never_compiled
class DlaunchProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, context: RankContext, ranks: tuple[int, ...], timeout: float, plain: Any) -> None:
        group: Group = form_group(context, ranks, "torch", timeout)
        super().__init__(group.rank, group.size)
        self._context, self._group = context, group
        self._queue = WorkQueue(group, timeout, context.departures)
        self._size, self._calls, self._monitored_barriers = group.size, 0, 0
        self._name = self._description = ""
        self._plain, self._others, self.bound_device_id = plain, plain._device_types, plain.bound_device_id
        for device in self._others:  # for C++, which does not always call our methods
            backend = plain._get_backend(device)
            kind = dist.Backend.backend_type_map.get(backend.name(), self.BackendType.CUSTOM)
            self._register_backend(device, kind, backend)
            self._set_default_backend(kind)
            plain._set_default_backend(kind)  # which torch neglects once any back end is registered
            overrides.admit_other_devices()
        overrides.admit_our_groups()
        dispatcher.serve(self, self._id(), plain._id())

    barrier = _method("barrier")
    allreduce = _method("allreduce")
    reduce = _method("reduce")
    broadcast = _method("broadcast")
    allgather = _method("allgather")
    gather = _method("gather")
    scatter = _method("scatter")
    reduce_scatter = _method("reduce_scatter")
    alltoall = _method("alltoall")
    allreduce_coalesced = _method("allreduce_coalesced")
    allgather_coalesced = _method("allgather_coalesced")
    # With their earlier names, which torch and other libraries still call.
    all_gather_single = _allgather_base = _method("_allgather_base")
    reduce_scatter_single = _reduce_scatter_base = _method("_reduce_scatter_base")
    all_to_all_single = alltoall_base = _method("alltoall_base")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _method("allgather_into_tensor_coalesced")
    reduce_scatter_single_coalesced = _method("reduce_scatter_tensor_coalesced")
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    _start_coalescing = _of_other_devices("_start_coalescing", "coalescing by device; leave `device` out")
    _end_coalescing = _of_other_devices("_end_coalescing", "coalescing by device; leave `device` out")
    _register_on_completion_hook = _of_other_devices("_register_on_completion_hook", "completion hooks")
    _wait_for_pending_works = _of_other_devices("_wait_for_pending_works", "completion hooks")
    _enable_collectives_timing = _of_other_devices("_enable_collectives_timing", "timing its collectives")

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Any:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Any:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._message("recv", tensors, None, tag)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barriers += 1
        post = functools.partial(self._transfer, tag=_TAGS + self._monitored_barriers)
        monitored_barrier(self._group, post, seconds(timeout) or self._queue.timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Any:
        """All ranks call it, each with the ranks of its own part. `opts` are for other devices."""
        ranks = sorted({member(rank, "a rank of the split", self._size) for rank in ranks})
        name = group_name or f"{self._name}:split:{ranks}"
        wanted = {device.type for device in device_types or self._device_types}
        if others := [device for device in self._others if device.type in wanted]:
            plain = self._plain.split_group(ranks, timeout, opts, name, group_desc, others)
        elif self._group.rank in ranks:
            store = dist.PrefixStore(f"{name}/", self.get_group_store())
            plain = dist.ProcessGroup(store, ranks.index(self._group.rank), len(ranks))
        if self._group.rank not in ranks:
            return None
        if "cpu" not in wanted:
            return plain
        members = tuple(self._group.ranks[rank] for rank in ranks)
        with inside("split_group"):
            limit = limit_of(timeout) if timeout else self._queue.timeout
            part = DlaunchProcessGroup(self._context, members, limit, plain)
        part.setGroupName(name)
        part.setGroupDesc(group_desc or f"{self._description}:split")
        return part

    def merge_remote_group(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise unsupported("merging groups")

    def set_timeout(self, timeout: timedelta) -> None:
        self._queue.set_timeout(timeout)
        self._plain.set_timeout(timeout)

    def shutdown(self) -> None:
        self._queue.close()
        self._plain.shutdown()

    def abort(self) -> None:
        self._queue.close(limit=0)
        self._plain.abort()

    def boxed(self) -> Any:
        dispatcher.add_all_kernels()  # it is for `torch.ops.c10d`
        return super().boxed()

    def get_group_store(self) -> Any:
        return self._plain.get_group_store()

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU, *self._others]

    def _get_backend(self, device: torch.device | str) -> Any:
        device = torch.device(device)
        return CpuBackend(self) if device.type == "cpu" else self._plain._get_backend(device)

    def _backend_id(self, backend_type: Any) -> Any:
        return (
            self._id() if backend_type == self.BackendType.CUSTOM else self._plain._backend_id(backend_type)
        )

    def _has_hooks(self) -> bool:
        return bool(self._others and super()._has_hooks())

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """As in gloo, it starts at 0 on all ranks."""

    @property
    def use_pg_for_symm_mem_rendezvous(self) -> bool:
        return bool(self._others and super().use_pg_for_symm_mem_rendezvous)

    @use_pg_for_symm_mem_rendezvous.setter
    def use_pg_for_symm_mem_rendezvous(self, value: bool) -> None:
        if value and not self._others:
            raise unsupported("symmetric memory")
        for device in self._others:
            self._plain._get_backend(device).setUsePgForSymmMemRendezvous(value)

    # torch's C++ looks for these. Its own versions ask a C++ back end, which the CPU lacks.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._plain._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._plain._set_group_desc(description)

    def _start(self, collective: Collective, args: tuple[Any, ...], may_dispatch: bool = False) -> Work:
        """`args` are in the long form."""
        options = args[-1]
        try:
            try:
                call = collective.check(self._group, *args)
            except Exception as fault:
                if may_dispatch and isinstance(fault, NeedsDispatcher):
                    raise
                self._queue.refuse(collective.name, fault, block=not options.asyncOp)
            self._calls += 1
            return self._queue.call(collective.name, call, not options.asyncOp, seconds(options.timeout))
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    def _refuse(self, name: str, fault: Exception) -> NoReturn:
        try:
            self._queue.refuse(name, fault, block=False)
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Any:
        if not (self._others or is_profiling() or modes_in_force() or _registers_work()):
            try:
                return self._post(name, tensors, peer, tag)
            except NeedsDispatcher:
                pass
        if peer is None:
            return dispatcher.through(self._plain.recv_anysource, tensors, tag)
        return dispatcher.through(getattr(self._plain, name), tensors, peer, tag)

    def _post(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        if peer is not None:
            peer = member(peer, "dst" if name == "send" else "src", self._size)
        if not 0 <= tag < _TAGS:
            raise UsageError(f"a tag must be from 0 to {_TAGS - 1}, not {tag}")
        work = self._transfer(name, only(tensors), peer, tag)
        self._calls += 1
        return work

    def _transfer(self, name: str, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        self._queue.check_usable()
        if self._group.mpi is None:
            raise UsageError(f"a group of one has no peer for {name}")
        from dlaunch.torch.messages import MessageWork

        return MessageWork(self._group, name, tensor, peer, tag, self._queue.timeout, self._queue.departures)
