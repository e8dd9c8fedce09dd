"""Runs an engine's asynchronous calls in order, on a thread that the first of them starts.

A signal handler may raise anywhere on the caller's thread. So that uses only locks and a queue that are
written in C, which no exception leaves held.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue

from dlaunch.collectives.engines.checking import Origin


class QueuedCall:
    def __init__(self, action: Callable[[], None], origin: Origin) -> None:
        self._action: Callable[[], None] | None = action
        self.origin = origin
        self._error: Exception | None = None
        self._under_way = threading.Lock()
        self._under_way.acquire()

    def run(self) -> None:
        assert self._action
        try:
            self._action()
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        self._action = None  # which holds its arrays
        self._under_way.release()

    def join(self) -> None:
        with self._under_way:
            pass

    def wait(self) -> None:
        self.join()
        if self._error:
            raise self._error


class CallQueue:
    def __init__(self) -> None:
        self.origin: Origin | None = None  # of the call that is running
        self._calls: SimpleQueue[QueuedCall | None] = SimpleQueue()
        self._running = threading.RLock()
        self._thread: threading.Thread | None = None

    def put(self, action: Callable[[], None], origin: Origin) -> QueuedCall:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="dlaunch-async", daemon=True)
            self._thread.start()
        self._calls.put(call := QueuedCall(action, origin))
        return call

    def await_running(self) -> None:
        with self._running:
            pass

    def close(self) -> None:
        """Calls that are still queued run first."""
        self._calls.put(None)
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        while call := self._next_queued_call():
            with self._running:
                self.origin = call.origin
                call.run()
                self.origin = None
            call.finish()

    def _next_queued_call(self) -> QueuedCall | None:
        """The launcher knows by this name that the thread is idle."""
        return self._calls.get()
