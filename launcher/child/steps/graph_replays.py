"""An optimizer that is captured into a CUDA graph runs with each replay, and calls no Python then."""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, MutableMapping
    from typing import Any


def is_capturing() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


class GraphReplays:
    """It leaves torch's graphs alone until one captures an optimizer, and puts nothing into them."""

    def __init__(self, count: Callable[[Any], None]) -> None:
        self._count = count
        self._captured: list[Any] = []  # the optimizers' calls, in the capture that is under way
        self._is_following = False

    def captures(self, optimizer: Any) -> bool:
        """Whether this call has only been recorded."""
        if not is_capturing():
            return False
        if not self._is_following:
            self._is_following = True
            self._follow(sys.modules["torch.cuda"].CUDAGraph)
        self._captured.append(optimizer)
        return True

    def _follow(self, graph_type: Any) -> None:
        import weakref

        calls: MutableMapping[Any, list[Any]] = weakref.WeakKeyDictionary()
        plain_end, plain_replay = graph_type.capture_end, graph_type.replay

        @functools.wraps(plain_end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            calls[graph], self._captured = self._captured, []
            return plain_end(graph, *args, **kwargs)

        @functools.wraps(plain_replay)
        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            result = plain_replay(graph, *args, **kwargs)
            for optimizer in calls.get(graph, ()):
                self._count(optimizer)
            return result

        graph_type.capture_end, graph_type.replay = capture_end, replay
