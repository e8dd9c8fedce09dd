"""One communicator of a vendor's library, from joining to release. Nothing can interrupt the library's calls.

Each has a thread. It watches for errors and for overdue calls, and in the end it releases the communicator,
since that may never return and Python starts no new thread at exit.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from dlaunch.collectives.engines.ccl.library import Call, CclLibrary
from dlaunch.collectives.errors import BootstrapTimeout, CommunicationError
from dlaunch.collectives.shutdown import end_process
from dlaunch.store.errors import DlaunchError
from dlaunch.store.retry import BlockingCall, Deadline

# The libraries offer no way to be woken by an error.
POLL_SECONDS = 0.5
# How long the program has to see an asynchronous error in a call of its own.
GRACE_SECONDS = 5.0
# For a communicator whose work is done. The wait lets what was sent last leave the host.
RELEASE_SECONDS = 5.0

_REMEDY = (
    "Check that the nodes reach one another on the interface that it chooses, "
    "or allow longer with init(timeout=SECONDS)"
)
_overdue_releases: list[threading.Event] = []


def is_any_release_overdue() -> bool:
    return not all(released.is_set() for released in _overdue_releases)


class CclComm:
    """Once it has a `fault`, every call raises that."""

    def __init__(
        self,
        ccl: CclLibrary,
        group_id: bytes,
        rank: int,
        size: int,
        device_index: int,
        timeout: float,
        peer_fault: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`peer_fault` tells of work that is queued here, and that a peer will never queue."""
        self.ccl, self.rank, self.size, self._peer_fault = ccl, rank, size, peer_fault
        self._device_index, self._timeout = device_index, timeout
        self.fault: str | None = None
        self.handle = self._join(group_id)
        self._is_unused = True
        self._limit: tuple[Deadline, str] | None = None  # of the call under way, and the fault if it passes
        self._release: Callable[[int], None] = ccl.destroy
        self._release_error = ""
        self._ended, self._released = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name=f"dlaunch-{ccl.name}-errors", daemon=True).start()

    def queue(self, doing: str, call: Call, *arguments: int) -> None:
        if self.fault:
            raise self.abort()
        if self._is_unused:
            # NCCL connects the peers only now. They have all just joined, so none is merely late.
            self._is_unused = False
            with self._limited(f"{self._not_connected()} in its first call, {doing}. {_REMEDY}"):
                self.queue(doing, call, *arguments)
        elif (code := call(*arguments)) and (code := self.ccl.outcome(code, self.handle)):
            self.fault = self.fault or str(self.ccl.failure(code, doing))
            raise self.abort()

    def abort(self) -> CommunicationError:
        """Abort, since the ranks are no longer in step, and return the error to raise."""
        self._end(self.ccl.abort)
        return CommunicationError(self.fault)

    def close(self, *, at_exit: bool = False) -> None:
        """Let the queued work finish. At exit no stall watch sees that wait, so there it has a limit."""
        if self._ended.is_set():
            return
        self.fault = self.fault or self._peer_fault()  # that work would never finish
        if not self.fault:
            unfinished = (
                f"the work queued on the device has not finished {self._timeout:g} s after the script's end. "
                "Every rank must make the same collective calls; init(timeout=SECONDS) allows longer"
            )
            with self._limited(unfinished) if at_exit else contextlib.nullcontext():
                self.ccl.synchronize(self._device_index)
        if self.fault:
            raise self.abort()
        self.fault = "this communicator is closed"
        self._end(self.ccl.destroy)
        if self._release_error:
            raise CommunicationError(self._release_error)

    def _join(self, group_id: bytes) -> int:
        def connect() -> int:
            self.ccl.vendor.select(self._device_index)
            return self.ccl.connect(group_id, self.rank, self.size, self._device_index)

        if not (call := BlockingCall(connect)).wait(self._timeout):
            raise BootstrapTimeout(f"{self._not_connected()}, though all had its id. {_REMEDY}")
        return call.result()

    def _not_connected(self) -> str:
        return f"{self.ccl.title} did not connect a group of {self.size} ranks in {self._timeout:g} s"

    @contextlib.contextmanager
    def _limited(self, fault: str) -> Iterator[None]:
        self._limit = Deadline(self._timeout), fault
        try:
            yield
        finally:
            self._limit = None

    def _end(self, release: Callable[[int], None]) -> None:
        """Have the thread release the communicator, and wait a while for that. Only the first call counts."""
        if self._ended.is_set():
            return
        self._release = release
        self._ended.set()
        is_known = is_any_release_overdue()  # what holds up one holds up the next
        if not self._released.wait(0.1 if is_known else RELEASE_SECONDS):
            _overdue_releases.append(self._released)
            if not is_known:
                print(
                    f"dlaunch: this rank goes on, though {self.ccl.title} has not released a communicator "
                    f"in {RELEASE_SECONDS:g} s. {self.ccl.release_hint}",
                    file=sys.stderr,
                    flush=True,
                )

    def _watch(self) -> None:
        while not self.fault and not self._ended.wait(POLL_SECONDS):
            if fault := self._find_fault():
                self.fault = self.fault or fault
        if not self._ended.wait(GRACE_SECONDS):
            # The program is probably waiting for the device. An abort would let it go on with garbage.
            end_process(str(self.fault))
        try:
            self.ccl.vendor.select(self._device_index)  # or the library makes a context on device 0
            self._release(self.handle)
        except DlaunchError as error:
            self._release_error = str(error)
        finally:
            self._released.set()

    def _find_fault(self) -> str | None:
        if code := self.ccl.async_error(self.handle):
            return str(self.ccl.failure(code, "a collective queued on the device"))
        if (limit := self._limit) and not limit[0].left:
            return limit[1]
        return self._peer_fault()
