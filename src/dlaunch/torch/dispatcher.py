"""The way through torch's dispatcher, which Python's subclass of a group otherwise goes round.

A call takes it when the dispatcher has a part to play: for other devices, tensor subclasses, dispatch modes
and the profiler. So do `torch.ops.c10d` and much of torch's C++. Kernels lead CPU tensors back to our groups.
"""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from dlaunch.torch.calls import COLLECTIVES, Collective
from dlaunch.torch.compiler import never_compiled
from dlaunch.torch.work import QueuedWork, Work

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
modes_in_force: Callable[[], int] = torch._C._len_torch_dispatch_stack

# After subclasses and modes, and before the devices. The CPU's own kernel cannot be replaced: Python could
# call it only with the GIL held, which deadlocks gloo.
_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_CPU_KEYS = torch._C.DispatchKey.CPU, torch._C.DispatchKey.SparseCPU
_OPERATORS: dict[str, Collective | str] = {"send": "send", "recv_": "recv", "recv_any_source_": "recv"}
_OPERATORS |= {name if name == "barrier" else f"{name}_": each for name, each in COLLECTIVES.items()}
# For these, C++ does not look for a Python subclass's method.
_ALWAYS_DISPATCHED = (
    *("_allgather_base_", "_reduce_scatter_base_", "allgather_coalesced_", "recv_any_source_"),
    *("reduce_", "gather_", "scatter_", "alltoall_"),
)
_OPTIONS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "reduce_op": ("reduceOp", lambda op: dist.ReduceOp.RedOpType(op.op())),
    "root_rank": ("rootRank", int),
    "root_tensor": ("rootTensor", int),
    "async_op": ("asyncOp", bool),
    "timeout": ("timeout", lambda milliseconds: timedelta(milliseconds=milliseconds)),
}


class Served(Protocol):
    def _start(self, collective: Collective, args: tuple[Any, ...]) -> Work: ...
    def _post(self, name: str, tensors: Any, peer: int | None, tag: int) -> Work: ...


_served: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()  # by torch's ids
_thread = threading.local()


def serve(group: Served, *ids: int) -> None:
    """Have the operators' calls on CPU tensors reach `group`, for torch's groups of these ids."""
    for operator in _ALWAYS_DISPATCHED:
        _add_kernel(operator)
    _served.update(dict.fromkeys(ids, group))


def through(method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of torch's own group. If that comes back to us, return our handle, which can do more."""
    add_all_kernels()
    outer, _thread.started = getattr(_thread, "started", None), []
    try:
        theirs = method(*args)
        return _thread.started[-1] if _thread.started else theirs
    finally:
        _thread.started = outer


@functools.cache
def add_all_kernels() -> None:
    """Only when needed, since other back ends' calls pass through them too."""
    for operator in _OPERATORS:
        _add_kernel(operator)


@functools.cache
def _add_kernel(operator: str) -> object:
    """It lasts as long as the library that is returned."""
    library, overload = torch.library.Library("c10d", "IMPL"), getattr(torch.ops.c10d, operator).default
    if not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), _KEY):
        kernel = _kernel(operator, lambda keys, *args: overload.redispatch(keys & _BELOW, *args))
        library.impl(operator, kernel, _KEY, with_keyset=True)
    else:  # that of --check-collectives
        kernel = _kernel(operator, torch.library.get_kernel(overload, _KEY).call_boxed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            library.impl(operator, kernel, _KEY, with_keyset=True, allow_override=True)
    return library


def _kernel(operator: str, pass_on: Callable[..., Any]) -> Callable[..., Any]:
    call, schema = _OPERATORS[operator], getattr(torch.ops.c10d, operator).default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    position, name = list(defaults).index("process_group"), call if isinstance(call, str) else call.name

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        group = _served.get(dist.ProcessGroup.unbox(args[position])._id())
        if group is None or (keys & _BELOW).highestPriorityTypeId() not in _CPU_KEYS:
            return pass_on(keys, *args)
        given = defaults | dict(zip(defaults, args, strict=False))
        if isinstance(call, str):
            start = functools.partial(
                group._post, call, args[0], given.get("dst", given.get("src")), args[-1]
            )
        else:
            start = functools.partial(group._start, call, _long_form(call, args[:position], given))
        work = _profiled(name, start) if is_profiling() else start()
        if (started := getattr(_thread, "started", None)) is not None:
            started.append(work)
        return (args[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()

    return kernel


def _long_form(collective: Collective, tensors: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, ...]:
    options = collective.forms.options()
    for name in _OPTIONS.keys() & given.keys():
        field, convert = _OPTIONS[name]
        setattr(options, field, convert(given[name]))
    sizes = [given[name] for name in ("output_split_sizes", "input_split_sizes") if name in given]
    return (*tensors, *sizes, options)[-collective.forms.length :]  # a barrier's tensor only names a device


def _profiled(name: str, start: Callable[[], Work]) -> Work:
    with torch.profiler.record_function(f"dlaunch:{name}") as event:
        work = start()
        if isinstance(work, QueuedWork):
            event._call_end_callbacks_on_future(work.get_future())
    return work
