"""What an optimizer tells of the step from which a script without dlaunch.State has gone on.

It is asked at a process's first step and as the script saves, but never while torch's profiler or a CUDA
graph would record the question.
"""

from __future__ import annotations

import sys

from ..after_import import after_import
from ..uncompiled import hide_from_compiler
from .graph_replays import is_capturing
from .step_page import UNKNOWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_DIGESTED = 4  # parameters
_LARGEST = 1 << 20  # elements in one, since it is copied


def parameters(optimizer: Any) -> Iterator[Any]:
    """Of torch's or Paddle's."""
    for group in getattr(optimizer, "param_groups", None) or getattr(optimizer, "_param_groups", None) or ():
        yield from group["params"] if isinstance(group, dict) else [group]


def weights(optimizer: Any) -> float:
    """A digest of the smallest that are trained, or 0. A script that begins with the same has begun anew."""
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    try:
        found = list(parameters(optimizer))
        if torch and all(type(each) is torch.nn.Parameter for each in found) and not _is_recorded(torch):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                trained = [each for each in found if each.requires_grad and (each.is_cpu or each.is_cuda)]
                return _digest(trained, torch.numel)
        if paddle and all(isinstance(each, paddle.Tensor) and not each.is_dist() for each in found):
            return _digest([each for each in found if not each.stop_gradient], lambda each: int(each.size))
    except Exception:  # tensors of any kind
        pass
    return 0.0


def _digest(trained: list[Any], size_of: Callable[[Any], int]) -> float:
    trained = [each for each in trained if each.grad is not None] or trained  # a closure makes them later
    smallest = [each for each in sorted(trained, key=size_of)[:_DIGESTED] if 0 < size_of(each) <= _LARGEST]
    values = tuple(value for each in smallest for value in each.detach().flatten()[:256].tolist())
    return float(hash(values) % (1 << 48) + 1) if values else 0.0


def updates_before(optimizer: Any) -> int:
    """Adam and its kin count theirs. None before this one is no evidence: the weights may be restored."""
    try:
        torch = sys.modules["torch"]
        if _is_recorded(torch):
            return UNKNOWN
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            updates = next(int(state["step"]) for state in optimizer.state.values() if "step" in state)
        return updates - 1 if updates > 1 else UNKNOWN
    except Exception:  # it does not count, or is not torch's
        return UNKNOWN


def on_save(action: Callable[[], None]) -> None:
    """Neither library has a hook. Each calls the function that is wrapped here only as it saves a file."""

    def wrap(module: str, owner: str, name: str) -> None:
        holder = getattr(sys.modules[module], owner, None) if owner else sys.modules[module]
        if not (plain := getattr(holder, name, None)):
            return

        def saving(argument: Any) -> Any:
            action()
            return plain(argument)

        hide_from_compiler(saving)
        setattr(holder, name, saving)

    def hook_torch() -> None:
        for writer in ("_open_zipfile_writer_file", "_open_zipfile_writer_buffer"):
            wrap("torch.serialization", writer, "__enter__")

    after_import("torch.serialization", hook_torch)
    after_import("paddle.framework.io", lambda: wrap("paddle.framework.io", "", "_parse_save_config"))


def _is_recorded(torch: Any) -> bool:
    return bool(torch.autograd._profiler_enabled()) or is_capturing()
