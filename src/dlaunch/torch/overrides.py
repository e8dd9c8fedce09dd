"""The four places where torch's Python knows its own back ends by name or type, and must be told of ours.

For any other group each does what it did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any

from torch.distributed import distributed_c10d as c10d

from dlaunch.torch.cpu_backend import NAME


def create_ours_last() -> None:
    """In "cpu:dlaunch,cuda:nccl", torch makes no further back end once one turns out to be a whole group."""
    in_given_order = c10d.BackendConfig.get_device_backend_map

    @functools.wraps(in_given_order)
    def with_ours_last(config: object) -> Any:
        backends = in_given_order(config)
        for device in [device for device, name in backends.items() if name == NAME]:
            backends[device] = backends.pop(device)
        return backends

    c10d.BackendConfig.get_device_backend_map = with_ours_last


@functools.cache
def admit_our_groups() -> None:
    _replace(c10d.monitored_barrier, _monitored_barrier)
    _replace(c10d._set_pg_timeout, _set_pg_timeout)


@functools.cache
def admit_other_devices() -> None:
    _replace(c10d.batch_isend_irecv, _batch_isend_irecv)


def _ours(group: Any) -> Any:
    group = group or c10d.GroupMember.WORLD
    return group if isinstance(group, c10d.ProcessGroup) and group.name() == NAME else None


def _monitored_barrier(
    torchs: Callable[..., Any], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    if not (ours := _ours(group)):
        return torchs(group, timeout, wait_all_ranks)
    if timeout is not None:
        timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        c10d._check_valid_timeout(timeout)
    return ours.monitored_barrier(timeout, wait_all_ranks)


def _set_pg_timeout(torchs: Callable[..., Any], timeout: timedelta, group: Any = None) -> Any:
    return ours.set_timeout(timeout) if (ours := _ours(group)) else torchs(timeout, group)


def _batch_isend_irecv(torchs: Callable[..., Any], p2p_op_list: Any) -> Any:
    """NCCL's sends and receives can deadlock unless they start together, which torch denies a subclass."""
    c10d._check_p2p_op_list(p2p_op_list)
    group, device = _ours(p2p_op_list[0].group), p2p_op_list[0].tensor.device
    if not group or not group._get_backend(device).supports_coalescing:
        return torchs(p2p_op_list)
    with c10d._coalescing_manager(group, device, async_ops=True) as manager:
        torchs(p2p_op_list)
    return manager.works


def _replace(function: Any, replacement: Callable[..., Any]) -> None:
    """In place, since scripts have imported it by name. `replacement` gets a copy of it first."""
    code = function.__code__
    torchs = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    # It keeps its place, by which preload and the verdict know it for torch's.
    place = {name: getattr(code, name) for name in ("co_filename", "co_firstlineno", "co_name")}
    function.__code__ = _forward.__code__.replace(**place)
    function.__defaults__, function.__wrapped__ = None, torchs
    function.__kwdefaults__ = {"_to": functools.partial(replacement, torchs)}


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)
