"""A thread of ours in a rank. Not by `threading`: the script should find none that it did not start."""

from __future__ import annotations

import _thread
import atexit
import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Set


def start(run: Callable[[_thread.LockType], None], takes_signals: Set[int] = frozenset()) -> None:
    """`run` holds the lock while it looks into libraries, and is kept from that once the rank exits.

    A thread that is inside torch when the interpreter ends aborts the process.
    """
    looking, pid = _thread.allocate_lock(), os.getpid()
    atexit.register(lambda: os.getpid() == pid and looking.acquire())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - takes_signals)
    _thread.start_new_thread(run, (looking,))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
