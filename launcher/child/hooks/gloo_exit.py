"""Lets gloo's threads finish before the interpreter ends.

They release a collective's Python objects after its caller has gone on. Python ends a thread that asks for
the GIL during teardown, which aborts the process. DDP keeps them alive past `destroy_process_group`.
"""

from __future__ import annotations

import sys
from time import monotonic, sleep

from .. import system

_THREAD = "pt_gloo_runloop"
_PATIENCE = 5.0


def await_threads() -> None:
    """One that waits for the GIL counts as running, since each look releases the GIL and so wakes it."""
    deadline = monotonic() + _PATIENCE
    while "torch" in sys.modules and system.is_thread_running(_THREAD) and monotonic() < deadline:
        sleep(0.001)
