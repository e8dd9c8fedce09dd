"""torch's tensors and ops, as an engine takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dlaunch.collectives.arrays.buffer import BYTE, DTYPES, Buffer, DType
from dlaunch.collectives.arrays.torch_tensors import LIBRARY
from dlaunch.collectives.engines.engine import check_op
from dlaunch.collectives.errors import UsageError
from dlaunch.torch import bitwise

_DTYPES = {getattr(torch, name, None): dtype for name, dtype in DTYPES.items()}
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {op.upper(): op for op in bitwise.OPS}
_OPS_BY_VALUE = {int(getattr(dist.ReduceOp, name)): op for name, op in _OPS.items()}
_WITHOUT_DISPATCH = torch.Tensor.__torch_dispatch__


class NeedsDispatcher(UsageError):
    """The tensor has no memory of its own, and torch's dispatcher knows what to do instead."""


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"the dlaunch back end does not support {what}; pass a group from new_group(backend='gloo')"
    )


def checked(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not _WITHOUT_DISPATCH or tensor.is_meta:
            raise NeedsDispatcher(
                f"a {type(tensor).__name__} has no memory of its own; pass the tensor inside it"
            )
        if not tensor.is_cpu:
            raise UsageError(
                f"this group has no back end for tensors on {tensor.device}; "
                "name one beside ours, as in 'cpu:dlaunch,cuda:nccl'"
            )
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UsageError(
                "nested and quantized tensors cannot be sent, and sparse ones only by all_reduce, "
                "in the COO layout; make the tensor dense first"
            )
    return tensors


def only(tensors: Sequence[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    """torch wraps a call's tensor in a list, from the days of several devices a process."""
    if isinstance(tensors, torch.Tensor):
        tensors = [tensors]
    if len(tensors) != 1:
        raise unsupported("several tensors a rank in one call")
    return checked(tensors)[0]


def check_alike(model: torch.Tensor, tensors: Sequence[torch.Tensor], count: int) -> None:
    """There must be `count` of them, with the model's dtype."""
    if len(tensors) != count:
        raise UsageError(f"the list must hold {count} tensors, one for each rank, not {len(tensors)}")
    for tensor in checked(tensors):
        if tensor.dtype != model.dtype:
            raise UsageError(f"a call's tensors must have one dtype, not {model.dtype} and {tensor.dtype}")


def check_count(tensor: torch.Tensor, count: int, role: str) -> None:
    if tensor.numel() != count:
        raise UsageError(f"the {role} must have {count} elements, not {tensor.numel()}")


def reduction(tensor: torch.Tensor, options: Any) -> tuple[DType, str]:
    """`options` are torch's for the call."""
    kind = options.reduceOp.op
    op = _OPS_BY_VALUE.get(int(kind))
    dtype = _DTYPES.get(tensor.dtype)
    if op is None:
        raise UsageError(f"ReduceOp.{kind.name} is NCCL's alone; scale the tensor, and use SUM")
    if dtype is None:
        raise unsupported(f"reductions of {tensor.dtype}")
    if op not in bitwise.OPS:
        check_op(op, dtype)
    elif dtype.kind not in ("integer", "bool"):
        raise UsageError(f"ReduceOp.{kind.name} needs integers or booleans, not {tensor.dtype}")
    return dtype, op


def source(tensor: torch.Tensor, dtype: DType = BYTE) -> Buffer:
    """The tensor's values in order: its own memory if that will do, else a copy."""
    if not LIBRARY.is_packed(tensor):
        tensor = LIBRARY.packed(tensor.detach())
    return Buffer(tensor.data_ptr(), tensor.nbytes // dtype.itemsize, dtype, tensor)


def source_apart(tensor: torch.Tensor, others: Sequence[Buffer], dtype: DType = BYTE) -> Buffer:
    """torch allows an input to be part of the output, and engines do not."""
    buffer = source(tensor, dtype)
    return source(tensor.detach().clone(), dtype) if any(map(buffer.overlaps, others)) else buffer


def deliver(buffer: Buffer, tensor: torch.Tensor) -> None:
    """After an engine has written to `source(tensor)`."""
    if buffer.owner is not tensor:
        LIBRARY.copy(buffer.owner, tensor.detach())


def rows(tensor: torch.Tensor, lengths: Sequence[int], ranks: int) -> Sequence[torch.Tensor]:
    """Views of the pieces along the first axis: equal ones if `lengths` is empty."""
    total = len(tensor) if tensor.dim() else -1
    lengths = [int(length) for length in lengths] or [total // ranks] * ranks
    if len(lengths) != ranks or sum(lengths) != total or min(lengths) < 0:
        raise UsageError(
            f"cannot split shape {tuple(tensor.shape)} into {list(lengths)} rows for {ranks} ranks"
        )
    pieces: Sequence[torch.Tensor] = tensor.detach().split(list(lengths))
    return pieces
