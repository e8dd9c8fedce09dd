"""Slurm signals every process of a step itself, so a rank has to be shielded from the inside."""

from __future__ import annotations

import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_REPEAT = 3.0


class _Once:
    """At the time limit Slurm sends TERM twice, which would re-enter a handler that is saving."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler, self._last = handler, -_REPEAT

    def __call__(self, *arguments: object) -> None:
        if (now := time.monotonic()) - self._last >= _REPEAT:
            self._last = now
            self.handler(*arguments)


def shield() -> None:
    # A rank that does not ask for these must not die of `sbatch --signal`.
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(signum) == signal.SIG_DFL:
            signal.signal(signum, signal.SIG_IGN)
    set_handler, get_handler = signal.signal, signal.getsignal

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Once) else handler

    def set_once(signalnum: int, handler: Any) -> Any:
        once = signalnum == signal.SIGTERM and callable(handler)
        return unwrapped(set_handler(signalnum, _Once(handler) if once else handler))

    vars(signal).update(signal=set_once, getsignal=lambda signalnum: unwrapped(get_handler(signalnum)))
