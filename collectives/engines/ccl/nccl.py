"""NVIDIA's NCCL, through ctypes."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, byref, c_int, c_void_p

from dlaunch.collectives.device.nvidia import NVIDIA
from dlaunch.collectives.device.vendor import Vendor
from dlaunch.collectives.engines.ccl.loader import SearchPaths, declare, open_library
from dlaunch.collectives.engines.ccl.nccl_api import NcclStyleLibrary, signatures
from dlaunch.collectives.errors import CommunicationError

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

    def __init__(self, library: ctypes.CDLL) -> None:
        self.version = _version(library)
        self.title = f"{self.search.title} {_dotted(self.version)}"
        if self.version < OLDEST:
            raise CommunicationError(
                f"{library._name} is {self.title}, and dlaunch needs {_dotted(OLDEST)} or newer; "
                f"{self.search.remedy}, or set {self.search.variable} to a newer one"
            )
        # NCCL_COMM_ID makes all ids the same address.
        self.takes_several_ids = self.version >= FIRST_SCALABLE and not os.environ.get("NCCL_COMM_ID")
        scalable = {"CommInitRankScalable": SCALABLE_SIGNATURE} if self.takes_several_ids else {}
        super().__init__(library, SIGNATURES | scalable)
        self.async_error = self._async_error

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        self.vendor.select(device_index)
        if len(group_id) == ID_BYTES:
            return self._init_rank(group_id, rank, size, f"gpu:{device_index}")
        comm, ids = c_void_p(), (self._id_type * (len(group_id) // ID_BYTES)).from_buffer_copy(group_id)
        code = self._calls["CommInitRankScalable"](byref(comm), size, rank, len(ids), ids, None)
        self.check(code, f"joining a group on gpu:{device_index}")
        return comm.value or 0

    def abort(self, comm: int) -> None:
        self._calls["CommAbort"](comm)

    def _async_error(self, comm: int) -> int:
        state = c_int()
        code = self._calls["CommGetAsyncError"](comm, byref(state)) or state.value
        return 0 if code == IN_PROGRESS else code


def load() -> NCCL:
    return NCCL(open_library(SEARCH))


def _version(library: ctypes.CDLL) -> tuple[int, int, int]:
    code = c_int()
    declare(library, "ncclGetVersion", *SIGNATURES["GetVersion"])(byref(code))
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)  # it grew a digit with 2.9
    return major, *divmod(rest, 100)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
