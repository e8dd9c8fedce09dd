"""Deadlines and retries."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from dlaunch.store.errors import StoreUnavailable

T = TypeVar("T")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


def backoff(first: float, longest: float) -> Iterator[float]:
    """Pauses that double. The jitter keeps a thousand nodes that started together from retrying together."""
    while True:
        yield first * (0.5 + os.urandom(1)[0] / 510)
        first = min(2 * first, longest)


def persist(request: Callable[[], T], cancelled: threading.Event) -> T:
    """Repeat a request through an outage of the store, until it is closed or `cancelled` is set."""
    pauses = backoff(0.2, 0.3)
    while True:
        try:
            return request()
        except StoreUnavailable as error:
            if error.reason == "gone" or cancelled.wait(next(pauses)):
                raise


class BlockingCall(Generic[T]):
    """Runs a call that nothing can interrupt, such as a driver's, on a thread that can be left behind."""

    def __init__(self, call: Callable[[], T], on_done: Callable[[], object] = lambda: None) -> None:
        self._call, self._on_done = call, on_done
        self._error: Exception | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, name="dlaunch-call", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended by then."""
        return self._done.wait(min(seconds, threading.TIMEOUT_MAX))

    def result(self) -> T:
        """What it returned or raised, once it has ended."""
        if self._error:
            raise self._error
        return self._result

    def _run(self) -> None:
        try:
            self._result = self._call()
        except Exception as error:
            self._error = error
        self._done.set()
        self._on_done()
