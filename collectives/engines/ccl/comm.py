"""The life of one communicator of a vendor's library: joining in time, failing, and ending."""

from __future__ import annotations

import threading

from dlaunch.collectives.engines.ccl.library import CclLibrary
from dlaunch.collectives.errors import BootstrapTimeout, CommunicationError
from dlaunch.collectives.shutdown import end_process
from dlaunch.store.retry import BlockingCall

# The libraries offer no way to be woken by an error.
POLL_SECONDS = 0.5
# How long the program has to see an asynchronous error in a call of its own.
GRACE_SECONDS = 5.0


class CclComm:
    """`handle` may be used while `fault` is None; after that, raise `abort()`."""

    def __init__(
        self, ccl: CclLibrary, group_id: bytes, rank: int, size: int, device_index: int, timeout: float
    ) -> None:
        self.ccl, self.rank, self.size = ccl, rank, size
        self.fault: str | None = None
        self.handle = self._join(group_id, device_index, timeout)
        self._ended = threading.Event()
        self._lock = threading.Lock()  # so that the watcher never asks about a freed communicator
        if ccl.async_error:
            threading.Thread(target=self._watch, name=f"dlaunch-{ccl.name}-errors", daemon=True).start()

    def abort(self, code: int = 0, doing: str = "") -> CommunicationError:
        """Abort, since the ranks are no longer in step, and return the error to raise."""
        self.fault = self.fault or str(self.ccl.failure(code, doing))
        if self._end():
            self.ccl.abort(self.handle)
        return CommunicationError(self.fault)

    def close(self) -> None:
        if self.fault and not self._ended.is_set():
            raise self.abort()
        if self._end():
            self.fault = "this communicator is closed"
            self.ccl.destroy(self.handle)

    def _end(self) -> bool:
        """True the first time."""
        with self._lock:
            first = not self._ended.is_set()
            self._ended.set()
        return first

    def _join(self, group_id: bytes, device_index: int, timeout: float) -> int:
        call = BlockingCall(lambda: self.ccl.connect(group_id, self.rank, self.size, device_index))
        if not call.wait(timeout):
            raise BootstrapTimeout(
                f"{self.ccl.title} did not connect a group of {self.size} ranks in {timeout:g} s, "
                "though all had its id. Check that the nodes reach one another on the interface that it "
                "chooses, or allow longer with init(timeout=SECONDS)"
            )
        return call.result()

    def _watch(self) -> None:
        assert self.ccl.async_error
        while not self.fault and not self._ended.wait(POLL_SECONDS):
            with self._lock:
                if not self._ended.is_set() and (code := self.ccl.async_error(self.handle)):
                    self.fault = str(self.ccl.failure(code, "a collective queued on the device"))
        if not self._ended.wait(GRACE_SECONDS):
            # The program is probably waiting for the device. An abort would let it go on with garbage.
            end_process(str(self.fault))
