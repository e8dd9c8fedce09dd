"""NVIDIA's NCCL, through ctypes."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from ctypes import POINTER, byref, c_int, c_void_p

from dlaunch.collectives import library_settings
from dlaunch.collectives.device.nvidia import NVIDIA
from dlaunch.collectives.device.vendor import Vendor
from dlaunch.collectives.engines.ccl.loader import SearchPaths, declare, open_library
from dlaunch.collectives.engines.ccl.nccl_api import NcclStyleLibrary, signatures
from dlaunch.collectives.errors import CommunicationError
from dlaunch.store.retry import backoff

SEARCH = SearchPaths(
    "NCCL",
    "libnccl.so.2",
    "DLAUNCH_NCCL_LIBRARY",
    ("nvidia/nccl/lib", "torch/lib"),
    "`pip install nvidia-nccl-cu12` (or -cu13, as your CUDA is)",
)
OLDEST = (2, 13, 0)  # the first with ncclGetLastError
ID_BYTES = 128
IN_PROGRESS = 7
SIGNATURES = signatures(ID_BYTES, c_int) | {
    "CommAbort": (c_void_p,),
    "CommGetAsyncError": (c_void_p, POINTER(c_int)),
}
# comm, size, rank, how many ids, the ids, and a config that may be NULL
SCALABLE_SIGNATURE = (POINTER(c_void_p), c_int, c_int, c_int, SIGNATURES["GetUniqueId"][0], c_void_p)
FIRST_SCALABLE = (2, 23, 0)
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}


class NCCL(NcclStyleLibrary):
    name, prefix, ops, search = "nccl", "nccl", OPS, SEARCH
    vendor: Vendor = NVIDIA
    ranks_per_id = 128  # as torch has it
    release_hint = (
        "It waits for the node's other ranks to close theirs, and for every CUDA graph that holds one of its "
        "calls: delete such graphs first"
    )

    def __init__(self, library: ctypes.CDLL) -> None:
        self.version = _version(library)
        self.title = f"{self.search.title} {_dotted(self.version)}"
        if self.version < OLDEST:
            raise CommunicationError(
                f"{library._name} is {self.title}, and dlaunch needs {_dotted(OLDEST)} or newer; "
                f"{self.search.remedy}, or set {self.search.variable} to a newer one"
            )
        has_one_id = library_settings.with_files(os.environ).get("NCCL_COMM_ID")  # all ids are that address
        self.takes_several_ids = self.version >= FIRST_SCALABLE and not has_one_id
        scalable = {"CommInitRankScalable": SCALABLE_SIGNATURE} if self.takes_several_ids else {}
        super().__init__(library, SIGNATURES | scalable)
        self._asking = threading.Lock()  # asking also frees a finished call's record, without a lock

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        made, ids = c_void_p(), (self._id_type * (len(group_id) // ID_BYTES)).from_buffer_copy(group_id)
        if len(ids) == 1:
            code = self._calls["CommInitRank"](byref(made), size, ids[0], rank)
        else:
            code = self._calls["CommInitRankScalable"](byref(made), size, rank, len(ids), ids, None)
        comm = made.value or 0
        # ncclCommInitRank reports success also where it is still in progress.
        self.check(self.outcome(code or IN_PROGRESS, comm), f"joining a group on gpu:{device_index}")
        return comm

    def outcome(self, code: int, comm: int) -> int:
        """Under NCCL_COMM_BLOCKING=0 a thread queues the call, which later work on the stream must follow."""
        pauses = backoff(1e-5, 1e-3)
        while code == IN_PROGRESS and (code := self._state(comm)) == IN_PROGRESS:
            time.sleep(next(pauses))
        return code

    def async_error(self, comm: int) -> int:
        return 0 if (code := self._state(comm)) == IN_PROGRESS else code

    def synchronize(self, device_index: int) -> None:
        self.vendor.synchronize(device_index)  # its driver knows every stream

    def destroy(self, comm: int) -> None:
        if (code := self._calls["CommDestroy"](comm)) != IN_PROGRESS:  # there is no `comm` left to ask
            self.check(code, "close")

    def abort(self, comm: int) -> None:
        self._calls["CommAbort"](comm)

    def _state(self, comm: int) -> int:
        state = c_int()
        with self._asking:
            return self._calls["CommGetAsyncError"](comm, byref(state)) or state.value


def load() -> NCCL:
    return NCCL(open_library(SEARCH))


def _version(library: ctypes.CDLL) -> tuple[int, int, int]:
    code = c_int()
    declare(library, "ncclGetVersion", *SIGNATURES["GetVersion"])(byref(code))
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)  # it grew a digit with 2.9
    return major, *divmod(rest, 100)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
