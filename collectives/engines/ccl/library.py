"""What the device engine needs to know of a vendor's library."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from dlaunch.collectives.device import frameworks
from dlaunch.collectives.device.vendor import Device, Vendor
from dlaunch.collectives.errors import CommunicationError

Call = Callable[..., int]  # takes integers only; returns the library's result code, 0 for success


class CclLibrary(ABC):
    """A loaded library. Making one checks its version, and raises CommunicationError if it is of no use.

    The engine does without any dtype or op that the tables lack, but for `uint8`, which carries all data that
    is only moved. It makes no call for 0 elements, and none from a rank to itself.
    """

    name: str  # as `comm.backend` shows it
    title: str  # as messages show it, with the version if there is one
    vendor: Vendor  # of its devices
    dtypes: Mapping[str, int]  # by our names
    ops: Mapping[str, int]

    # In NCCL's order of arguments. Each ends with (..., comm, stream).
    all_reduce: Call  # send, recv, count, dtype, op
    reduce: Call  # send, recv, count, dtype, op, root
    reduce_scatter: Call  # send, recv, recv_count, dtype, op
    broadcast: Call  # send, recv, count, dtype, root
    all_gather: Call  # send, recv, send_count, dtype
    send: Call  # address, count, dtype, peer
    recv: Call  # address, count, dtype, peer
    # The sends and receives between these two may run at once. Their order is safe one by one too.
    group_start: Call
    group_end: Call

    # In a larger group, each block of so many ranks meets at an id of its own. 0: never. It must be the same
    # for all versions of a library, while `takes_several_ids` says whether this one can go along.
    ranks_per_id = 0
    takes_several_ids = False
    release_hint = "It may be waiting for the other ranks"  # why `destroy` or `abort` has not returned

    @abstractmethod
    def make_id(self) -> bytes: ...

    @abstractmethod
    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        """Join a group and return its `comm`. This runs on a new thread, whose device the vendor has chosen.

        Several ids come one after the other in `group_id`.
        """

    @abstractmethod
    def destroy(self, comm: int) -> None:
        """Release `comm`, whose work is done."""

    @abstractmethod
    def explain(self, code: int) -> str:
        """The library's own text for a result code."""

    def stream(self, handle: int) -> int:
        """What the calls take for the framework's stream: a cudaStream_t, a sycl::queue*, or 0."""
        return handle

    def abort(self, comm: int) -> None:  # noqa: B027 (optional)
        """Give up `comm` and the work queued on it. Where a library cannot, they end with the process."""

    def outcome(self, code: int, comm: int) -> int:
        """The result of a call that has returned `code`. This waits if that means "not yet"."""
        return code

    def async_error(self, comm: int) -> int:
        """The result code of the work queued earlier, if the library can tell. Another thread asks."""
        return 0

    def synchronize(self, device_index: int) -> None:
        """Wait for the work queued on the device, in whichever stream."""
        frameworks.synchronize(self.vendor, Device(self.vendor.kind, device_index))

    def check(self, code: int, doing: str) -> None:
        if code:
            raise self.failure(code, doing)

    def failure(self, code: int, doing: str) -> CommunicationError:
        return CommunicationError(f"{doing} failed; {self.title} says: {self.explain(code)}")


@functools.cache
def load_ccl(name: str) -> CclLibrary:
    ccl: CclLibrary = importlib.import_module(f"dlaunch.collectives.engines.ccl.{name}").load()
    return ccl
