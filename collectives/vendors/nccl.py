"""NVIDIA's NCCL, through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from dlaunch.collectives.device.nvidia import NVIDIA
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.vendors.finding import Whereabouts, declare, open_library
from dlaunch.collectives.vendors.vendor import Vendor

WHERE = Whereabouts(
    "NCCL",
    "libnccl.so.2",
    "DLAUNCH_NCCL_LIBRARY",
    ("nvidia/nccl/lib", "torch/lib"),
    "`pip install nvidia-nccl-cu12` (or -cu13, as your CUDA is)",
)
OLDEST = (2, 13, 0)  # the first with ncclGetLastError
ID_BYTES = 128
IN_PROGRESS = 7
DTYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
DTYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send, recv, count, dtype
_QUEUE = (c_void_p, c_void_p)  # comm, stream
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclAllReduce": (*_DATA, c_int, *_QUEUE),
    "ncclReduce": (*_DATA, c_int, c_int, *_QUEUE),
    "ncclReduceScatter": (*_DATA, c_int, *_QUEUE),
    "ncclBroadcast": (*_DATA, c_int, *_QUEUE),
    "ncclAllGather": (*_DATA, *_QUEUE),
    "ncclSend": (*_DATA[1:], c_int, *_QUEUE),
    "ncclRecv": (*_DATA[1:], c_int, *_QUEUE),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
}
TEXT_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
}


class NCCL(Vendor):
    name = "nccl"
    dtypes = DTYPES
    ops = OPS

    def __init__(self, library: ctypes.CDLL) -> None:
        self.version = _version(library)
        self.title = f"NCCL {_dotted(self.version)}"
        if self.version < OLDEST:
            raise CommunicationError(
                f"{library._name} is {self.title}, and dlaunch needs {_dotted(OLDEST)} or newer; "
                f"{WHERE.remedy}, or set {WHERE.variable} to a newer one"
            )
        self._calls = calls = {name: declare(library, name, *types) for name, types in SIGNATURES.items()}
        for name, types in TEXT_SIGNATURES.items():
            calls[name] = declare(library, name, *types, returns=c_char_p)
        self.all_reduce, self.reduce = calls["ncclAllReduce"], calls["ncclReduce"]
        self.reduce_scatter, self.all_gather = calls["ncclReduceScatter"], calls["ncclAllGather"]
        self.broadcast, self.send, self.recv = calls["ncclBroadcast"], calls["ncclSend"], calls["ncclRecv"]
        self.async_error = self._async_error

    def make_id(self) -> bytes:
        made = UniqueId()
        self.check(self._calls["ncclGetUniqueId"](byref(made)), "making a group's id")
        return bytes(made)

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        NVIDIA.select(device_index)
        comm = c_void_p()
        code = self._calls["ncclCommInitRank"](byref(comm), size, UniqueId.from_buffer_copy(group_id), rank)
        self.check(code, f"joining a group on gpu:{device_index}")
        return comm.value or 0

    def destroy(self, comm: int) -> None:
        self.check(self._calls["ncclCommDestroy"](comm), "close")

    def abort(self, comm: int) -> None:
        self._calls["ncclCommAbort"](comm)

    def group_start(self) -> int:
        return int(self._calls["ncclGroupStart"]())

    def group_end(self) -> int:
        return int(self._calls["ncclGroupEnd"]())

    def explain(self, code: int) -> str:
        texts = self._calls["ncclGetErrorString"](code), self._calls["ncclGetLastError"](None)
        return ": ".join(text.decode(errors="replace").strip() for text in texts if text)

    def _async_error(self, comm: int) -> int:
        state = c_int()
        code = self._calls["ncclCommGetAsyncError"](comm, byref(state)) or state.value
        return 0 if code == IN_PROGRESS else code


def load() -> NCCL:
    return NCCL(open_library(WHERE))


def _version(library: ctypes.CDLL) -> tuple[int, int, int]:
    code = c_int()
    declare(library, "ncclGetVersion", *SIGNATURES["ncclGetVersion"])(byref(code))
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)  # it grew a digit with 2.9
    return major, *divmod(rest, 100)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
