"""What `group._get_backend(cpu)` returns. It stands for torch's `Backend`, which Python cannot subclass."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from torch._C import _distributed_c10d as c10d

from dlaunch.collectives.errors import UsageError

NAME = "dlaunch"


class NotOffered(UsageError, NotImplementedError):
    """A RuntimeError, as gloo raises for the same."""


def lacking(what: str) -> Callable[..., NoReturn]:
    """A method that only accelerators' back ends have."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotOffered(f"the dlaunch back end, like gloo, does not support {what}")

    return refuse


class CpuBackend:
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        """Collectives, messages, the rank and the like are the group's."""
        if name.startswith("__") or not hasattr(c10d.Backend, name):
            raise AttributeError(f"the dlaunch back end has no attribute {name!r}")
        return getattr(self._group, name)

    @property
    def options(self) -> Any:
        options = c10d.Backend.Options(NAME, timedelta(seconds=self._group._queue.timeout))
        options.group_name, options.global_ranks_in_group = self._group.group_name, self._group._group.ranks
        return options

    def set_timeout(self, timeout: timedelta) -> None:
        self._group._queue.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def eager_connect_single_device(self, device: object) -> None:
        """The group is connected from the start."""

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    shrink = lacking("shrinking a group; call new_group")
    allocate_tensor = lacking("allocating tensors")
    mem_allocator = property(allocate_tensor)
    memory_stats = lacking("memory statistics")
    suspend = resume = lacking("suspending a group")
    setUsePgForSymmMemRendezvous = lacking("symmetric memory")
    _start_coalescing = _end_coalescing = lacking("coalescing by device; leave `device` out")
