"""Keeps `torch.compile` out of the back end. It would trace what DDP calls as a part of the model."""

from __future__ import annotations

from types import FunctionType
from typing import TypeVar

import torch

T = TypeVar("T")


def never_compiled(target: T) -> T:
    """For a function, or each of a class's. Unlike `torch.compiler.disable`, it costs no import or call."""
    frames = torch._C._dynamo.eval_frame
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, FunctionType) and hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
            vars(function)["_torchdynamo_disable"] = True
    return target
