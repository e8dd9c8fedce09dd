"""Describes the collectives in torch's dispatcher, and compares the descriptions between ranks.

A call that blocks on gloo waits for those of all ranks, so all raise and they stay in step. Any other call
may not wait. Its first rank leaves the description in the group's store, and a rank that comes later with
another raises instead of starting.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

from ..files import OUR_PACKAGE
from ..uncompiled import never_compiled

# By operator: the call's name, and the argument whose sizes all ranks share. Ranks may use different
# operators of one name. All-to-alls have sizes for each pair, which are not compared.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", "tensor"),
}
_NOT_SITES = (OUR_PACKAGE, "torch.", "typing_extensions", "warnings", "contextlib")
_RECORD_BYTES = 1024
_JOB_RANK, _JOB_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

_libraries: list[Any] = []  # a library's kernels go when it does
_out_of_step: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # groups, and the reason
_without_store: weakref.WeakSet[Any] = weakref.WeakSet()


class CollectiveMismatch(RuntimeError):
    """A RuntimeError, as torch's own errors are."""


class _Call(NamedTuple):
    text: str
    site: str
    rank: int  # in the job
    waits: bool

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def add_kernels() -> None:
    torch: Any = sys.modules["torch"]
    if not hasattr(torch, "distributed") or not torch.distributed.is_available():
        return
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for operator in _OPERATORS:
        if hasattr(torch.ops.c10d, operator):
            # This key comes after autograd and tensor subclasses, and before every device's own kernel.
            library.impl(operator, _kernel(torch, operator), "BackendSelect", with_keyset=True)


def _kernel(torch: Any, operator: str) -> Any:
    overload, (name, sized) = getattr(torch.ops.c10d, operator).default, _OPERATORS[operator]
    defaults = {argument.name: argument.default_value for argument in overload._schema.arguments}
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def check_then_start(keys: Any, *args: Any) -> Any:
        arguments = defaults | dict(zip(defaults, args, strict=False))
        group = torch.distributed.ProcessGroup.unbox(arguments["process_group"])
        tensors = _flattened(arguments[sized])
        if group.size() > 1 and tensors and not tensors[0].is_meta:
            # The script's own modes, such as a default device or a tracer, are not for our tensors.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                _compare(
                    torch, group, tensors[0].device, _describe(torch, name, tensors, arguments), arguments
                )
        return overload.redispatch(keys & below, *args)

    return _never_compiled(torch, check_then_start)


def _never_compiled(torch: Any, function: Any) -> Any:
    """After a graph break, `torch.compile` would trace it as a part of the script."""
    if not hasattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy"):
        return torch._disable_dynamo(function)  # which takes seconds to import the compiler
    never_compiled(torch, function)
    return function


def _flattened(tensors: Any) -> list[Any]:
    if isinstance(tensors, list | tuple):
        return [tensor for part in tensors for tensor in _flattened(part)]
    return [tensors]


def _describe(torch: Any, name: str, tensors: list[Any], arguments: dict[str, Any]) -> str:
    """Just what must agree. Of shapes only a reduction's must, since the back ends take tensors as flat."""
    if name == "barrier":
        return "barrier()"
    dtypes = " and ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors))
    counts = [tensor.numel() for tensor in tensors]
    size = counts if len(set(counts)) > 1 else sum(counts)
    terms = [dtypes if name == "all_to_all" else f"{size} of {dtypes}"]
    shapes = [tuple(n for n in tensor.shape if n != 1) for tensor in tensors]
    if name in ("all_reduce", "reduce") and any(len(shape) > 1 for shape in shapes):
        terms[0] += f" in shape {', '.join(map(str, shapes))}"
    if tensors[0].is_sparse:
        terms.append("sparse")
    if "reduce_op" in arguments:
        terms.append(f"op={torch.distributed.ReduceOp.RedOpType(arguments['reduce_op'].op()).name}")
    if "root_rank" in arguments:
        terms.append(f"root={arguments['root_rank']}")
    text = f"{name}({', '.join(terms)})"
    return text if len(text) < 300 else f"{text[:100]} ... {_digest(text)} ... {text[-150:]}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _compare(torch: Any, group: Any, device: Any, text: str, arguments: dict[str, Any]) -> None:
    if group in _out_of_step:
        raise CollectiveMismatch(f"this group is of no further use, since earlier {_out_of_step[group]}")
    backend = group._get_backend(device)
    if backend.name() == "fake":
        return
    can_gather = backend.name() == "gloo" and _is_of_the_job(torch.distributed, group)
    own = _Call(text, _site(), _JOB_RANK, can_gather and not arguments.get("async_op", True))
    calls = [own]
    if can_gather:  # on every rank, since one that waits may be beside one that does not
        calls = _gather(torch, backend, own, arguments.get("timeout", -1)) or calls
    all_wait = all(call.waits for call in calls)
    if not all_wait and (first := _first_call(group, backend.name(), own)) not in calls:
        calls.append(first)
    if any(call.text != text for call in calls):
        if not all_wait:
            _out_of_step[group] = _report(calls)
        raise CollectiveMismatch(_report(calls))


def _is_of_the_job(distributed: Any, group: Any) -> bool:
    """A process from outside the job would not take part in the comparison."""
    return (
        group in distributed.distributed_c10d._world.pg_map
        and distributed.get_world_size() == _JOB_SIZE
        and group.size() <= distributed.get_world_size()
    )


def _gather(torch: Any, backend: Any, own: _Call, timeout_ms: int) -> list[_Call]:
    """All ranks' calls, if this one waits."""
    record = torch.frombuffer(bytearray(own.encode().ljust(_RECORD_BYTES)), dtype=torch.uint8)
    everyones = bytearray(_RECORD_BYTES * backend.size())
    options = torch.distributed.distributed_c10d.AllgatherOptions()
    options.timeout = timedelta(milliseconds=timeout_ms)
    # The clones own their memory, so gloo's thread can free them when Python has ended.
    output = torch.empty(backend.size(), _RECORD_BYTES, dtype=torch.uint8, device="cpu")
    work = backend.allgather([list(output)], [record.clone()], options)
    if not own.waits:
        return []
    work.wait()
    torch.frombuffer(everyones, dtype=torch.uint8).copy_(output.view(-1))
    starts = range(0, len(everyones), _RECORD_BYTES)
    return [_Call(*json.loads(everyones[start : start + _RECORD_BYTES])) for start in starts]


def _first_call(group: Any, backend: str, own: _Call) -> _Call:
    """That of the rank which came first. The last to come removes it."""
    if group in _without_store:
        return own
    try:
        store, prefix = group.get_group_store(), f"dlaunch-check/{backend}"
        key = f"{prefix}/call/{store.add(f'{prefix}/calls-of/{group.rank()}', 1)}"
        first = store.compare_set(key, "", own.encode())
        if store.add(f"{key}/seen", 1) == group.size():
            store.delete_key(key)
            store.delete_key(f"{key}/seen")
    except (RuntimeError, AttributeError) as error:  # its rank has finished, or the group never had a store
        _without_store.add(group)
        reason = str(error).partition("\n")[0]
        print(
            f"dlaunch: cannot check asynchronous calls without their group's store: {reason}", file=sys.stderr
        )
        return own
    return _Call(*json.loads(first))


def _site() -> str:
    """The innermost line that is neither ours nor torch's."""
    frame: Any = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_NOT_SITES):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{os.path.basename(frame.f_code.co_filename)[-40:]}:{frame.f_lineno}"


def _report(calls: list[_Call]) -> str:
    makers: dict[str, list[_Call]] = {}
    for call in sorted(calls, key=lambda call: call.rank):
        makers.setdefault(call.text, []).append(call)
    lines = ["the ranks disagree on a collective; all must make the same calls in the same order:"]
    for text, alike in list(makers.items())[:6]:
        others = f" and {len(alike) - 1} more" if alike[1:] else ""
        lines.append(f"  rank {alike[0].rank} at {alike[0].site}{others}: {text}")
    return "\n".join(lines)
