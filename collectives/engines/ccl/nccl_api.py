"""NCCL's C API, which oneCCL copies under another prefix."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from dlaunch.collectives.engines.ccl.library import CclLibrary
from dlaunch.collectives.engines.ccl.loader import declare

DTYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
DTYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
TEXT_SIGNATURES = {"GetErrorString": (c_int,), "GetLastError": (c_void_p,)}


def signatures(id_bytes: int, size_type: Any) -> dict[str, tuple[Any, ...]]:
    """The arguments of the functions that return a result code, by their names without the prefix."""

    class UniqueId(ctypes.Structure):
        _fields_ = (("data", ctypes.c_ubyte * id_bytes),)

    data = c_void_p, c_void_p, c_size_t, c_int  # send, recv, count, dtype
    queue = c_void_p, c_void_p  # comm, stream
    return {
        "GetVersion": (POINTER(c_int),),
        "GetUniqueId": (POINTER(UniqueId),),
        "CommInitRank": (POINTER(c_void_p), size_type, UniqueId, c_int),
        "CommDestroy": (c_void_p,),
        "AllReduce": (*data, c_int, *queue),
        "Reduce": (*data, c_int, c_int, *queue),
        "ReduceScatter": (*data, c_int, *queue),
        "Broadcast": (*data, c_int, *queue),
        "AllGather": (*data, *queue),
        "Send": (*data[1:], c_int, *queue),
        "Recv": (*data[1:], c_int, *queue),
        "GroupStart": (),
        "GroupEnd": (),
    }


class NcclStyleLibrary(CclLibrary):
    prefix: str  # of its functions
    dtypes = DTYPES

    def __init__(self, library: ctypes.CDLL, functions: Mapping[str, tuple[Any, ...]]) -> None:
        calls = {name: declare(library, self.prefix + name, *types) for name, types in functions.items()}
        for name, types in TEXT_SIGNATURES.items():
            calls[name] = declare(library, self.prefix + name, *types, returns=c_char_p)
        self._calls, self._id_type = calls, functions["CommInitRank"][2]
        self.all_reduce, self.reduce = calls["AllReduce"], calls["Reduce"]
        self.reduce_scatter, self.all_gather = calls["ReduceScatter"], calls["AllGather"]
        self.broadcast, self.send, self.recv = calls["Broadcast"], calls["Send"], calls["Recv"]
        self.group_start, self.group_end = calls["GroupStart"], calls["GroupEnd"]

    def make_id(self) -> bytes:
        made = self._id_type()
        self.check(self._calls["GetUniqueId"](byref(made)), "making a group's id")
        return bytes(made)

    def explain(self, code: int) -> str:
        texts = self._calls["GetErrorString"](code), self._calls["GetLastError"](None)
        return ": ".join(text.decode(errors="replace").strip() for text in texts if text)
