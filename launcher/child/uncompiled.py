"""Keeps `torch.compile` off our functions."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def never_compiled(torch: Any, function: Any, *, with_callees: bool = True) -> None:
    """After a graph break, it would take the function for a part of the script.

    `torch.compiler.disable` would import the compiler, and break the graph of a caller that is traced.
    """
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # before torch 2.7
        frames.skip_code(function.__code__)
        return
    skip = frames._FrameAction.SKIP
    callees = skip if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))


def hide_from_compiler(function: Any, *, with_callees: bool = True) -> None:
    """Likewise, in a rank that may have no torch, or one without a compiler."""
    if hasattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame"):
        never_compiled(sys.modules["torch"], function, with_callees=with_callees)
