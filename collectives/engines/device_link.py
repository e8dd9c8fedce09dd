"""The life of one communicator of a vendor's library: joining in time, failing, and ending."""

from __future__ import annotations

import os
import sys
import threading
from typing import NoReturn

from dlaunch.collectives.errors import BootstrapTimeout, CommunicationError
from dlaunch.collectives.vendors.vendor import Vendor

# The libraries offer no way to be woken by an error.
POLL_SECONDS = 0.5
# How long the program has to meet an asynchronous error in a call of its own.
GRACE_SECONDS = 5.0


class Link:
    """`comm` may be used while `fault` is None; after that, raise `give_up()`."""

    def __init__(
        self, vendor: Vendor, group_id: bytes, rank: int, size: int, device_index: int, timeout: float
    ) -> None:
        self.vendor, self.rank, self.size = vendor, rank, size
        self.fault: str | None = None
        self.comm = self._join(group_id, device_index, timeout)
        self._ended = threading.Event()
        self._lock = threading.Lock()  # so that the watcher never asks about a freed communicator
        if vendor.async_error:
            threading.Thread(target=self._watch, name=f"dlaunch-{vendor.name}-errors", daemon=True).start()

    def give_up(self, code: int = 0, doing: str = "") -> CommunicationError:
        """Abort, since the ranks are no longer in step, and return the error to raise."""
        self.fault = self.fault or str(self.vendor.failure(code, doing))
        if self._end():
            self.vendor.abort(self.comm)
        return CommunicationError(self.fault)

    def close(self) -> None:
        if self.fault and not self._ended.is_set():
            raise self.give_up()
        if self._end():
            self.fault = "this communicator is closed"
            self.vendor.destroy(self.comm)

    def _end(self) -> bool:
        """True the first time."""
        with self._lock:
            first = not self._ended.is_set()
            self._ended.set()
        return first

    def _join(self, group_id: bytes, device_index: int, timeout: float) -> int:
        """The library's call cannot be interrupted, so it runs on a thread that can be left behind."""
        outcome: list[int | Exception] = []

        def join() -> None:
            try:
                outcome.append(self.vendor.connect(group_id, self.rank, self.size, device_index))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=join, name=f"dlaunch-{self.vendor.name}-init", daemon=True)
        thread.start()
        thread.join(min(timeout, threading.TIMEOUT_MAX))
        if not outcome:
            raise BootstrapTimeout(
                f"{self.vendor.title} did not connect a group of {self.size} ranks in {timeout:g} s, "
                "though all had its id. Check that the nodes reach one another on the interface that it "
                "chooses, or allow longer with init(timeout=SECONDS)"
            )
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _watch(self) -> None:
        assert self.vendor.async_error
        while not self.fault and not self._ended.wait(POLL_SECONDS):
            with self._lock:
                if not self._ended.is_set() and (code := self.vendor.async_error(self.comm)):
                    self.fault = str(self.vendor.failure(code, "a collective queued on the device"))
        if not self._ended.wait(GRACE_SECONDS):
            # The program is probably waiting for the device. An abort would let it go on with garbage.
            end_process(str(self.fault))


def end_process(reason: str) -> NoReturn:
    try:
        print(f"dlaunch: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)
