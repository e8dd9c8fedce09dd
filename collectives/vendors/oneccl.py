"""Intel's oneCCL, through ctypes and its C API. That API can neither abort nor report a late error."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from dlaunch.collectives.device.control import synchronize
from dlaunch.collectives.device.selection import local_place
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.vendors.finding import Whereabouts, declare, open_library
from dlaunch.collectives.vendors.neighbours import load_with_neighbours, path_of
from dlaunch.collectives.vendors.vendor import Vendor

WHERE = Whereabouts(
    "oneCCL", "libccl.so.2", "DLAUNCH_ONECCL_LIBRARY", ("../..",), "`pip install 'oneccl>=2022'`"
)
OLDEST = (2021, 17, 0)  # the first with the C API
ID_BYTES = 4096
NOT_IMPLEMENTED = 12
DTYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
DTYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}  # the header has an average too, but not every plugin does
HOST_PLUGIN, NULL_PLUGIN = "ONECCL_LEGACY_CPU", "ONECCL_NULL"


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * ID_BYTES),)


_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send, recv, count, dtype
_QUEUE = (c_void_p, c_void_p)  # comm, sycl::queue*
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "onecclGetVersion": (POINTER(c_int),),
    "onecclGetUniqueId": (POINTER(UniqueId),),
    "onecclSetDevice": (c_uint32,),
    "onecclCommInitRank": (POINTER(c_void_p), c_size_t, UniqueId, c_int),
    "onecclCommDestroy": (c_void_p,),
    "onecclAllReduce": (*_DATA, c_int, *_QUEUE),
    "onecclReduce": (*_DATA, c_int, c_int, *_QUEUE),
    "onecclReduceScatter": (*_DATA, c_int, *_QUEUE),
    "onecclBroadcast": (*_DATA, c_int, *_QUEUE),
    "onecclAllGather": (*_DATA, *_QUEUE),
    "onecclSend": (*_DATA[1:], c_int, *_QUEUE),
    "onecclRecv": (*_DATA[1:], c_int, *_QUEUE),
    "onecclGroupStart": (),
    "onecclGroupEnd": (),
}
TEXT_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "onecclGetErrorString": (c_int,),
    "onecclGetLastError": (c_void_p,),
}


class OneCCL(Vendor):
    name, title = "oneccl", "oneCCL"
    dtypes = DTYPES
    ops = OPS

    def __init__(self, library: ctypes.CDLL) -> None:
        self._calls = calls = {name: declare(library, name, *types) for name, types in SIGNATURES.items()}
        for name, types in TEXT_SIGNATURES.items():
            calls[name] = declare(library, name, *types, returns=c_char_p)
        self._on_host = os.environ.get("CCL_PLUGIN") == HOST_PLUGIN
        complaint = _load_plugin(path_of(library).parent, self._on_host)
        code = c_int()
        if result := calls["onecclGetVersion"](byref(code)):  # this call starts the plugin
            raise CommunicationError(f"{self.failure(result, f'starting {path_of(library)}')}{complaint}")
        self.version = code.value // 10000, code.value // 100 % 100, code.value % 100
        self.title = "oneCCL {}.{}.{}".format(*self.version)
        if self.version < OLDEST:
            raise CommunicationError(
                f"{path_of(library)} is {self.title}, and dlaunch needs {OLDEST[0]}.{OLDEST[1]} or newer; "
                f"{WHERE.remedy}, or set {WHERE.variable} to a newer one"
            )
        self._complaint = complaint
        self.all_reduce, self.reduce = calls["onecclAllReduce"], calls["onecclReduce"]
        self.reduce_scatter, self.all_gather = calls["onecclReduceScatter"], calls["onecclAllGather"]
        self.broadcast = calls["onecclBroadcast"]
        self.send, self.recv = calls["onecclSend"], calls["onecclRecv"]

    def make_id(self) -> bytes:
        made = UniqueId()
        self.check(self._calls["onecclGetUniqueId"](byref(made)), "making a group's id")
        return bytes(made)

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        if not self._on_host:
            code = self._calls["onecclSetDevice"](device_index)
            if code == NOT_IMPLEMENTED:
                raise CommunicationError(
                    f"{self.title} has fallen back on a plugin that cannot use xpu:{device_index}; "
                    f"CCL_LOG_LEVEL=info shows why{self._complaint}"
                )
            self.check(code, f"choosing xpu:{device_index}")
        comm = c_void_p()
        code = self._calls["onecclCommInitRank"](byref(comm), size, UniqueId.from_buffer_copy(group_id), rank)
        self.check(code, f"joining a group on xpu:{device_index}")
        return comm.value or 0

    def destroy(self, comm: int) -> None:
        synchronize()
        self.check(self._calls["onecclCommDestroy"](comm), "close")

    def group_start(self) -> int:
        return int(self._calls["onecclGroupStart"]())

    def group_end(self) -> int:
        return int(self._calls["onecclGroupEnd"]())

    def stream(self, handle: int) -> int:
        # Without a queue, oneCCL reads the addresses as the host's, and crashes.
        if self._on_host and handle:
            raise UsageError(f"CCL_PLUGIN={HOST_PLUGIN} cannot use device memory; unset it")
        if not self._on_host and not handle:
            raise UsageError("oneCCL needs a SYCL queue, and this array has none; pass a torch tensor on xpu")
        return handle

    def explain(self, code: int) -> str:
        texts = self._calls["onecclGetErrorString"](code), self._calls["onecclGetLastError"](None)
        return ": ".join(text.decode(errors="replace").strip() for text in texts if text)


def load() -> OneCCL:
    if os.environ.get("CCL_PLUGIN") == NULL_PLUGIN:
        raise CommunicationError(f"CCL_PLUGIN={NULL_PLUGIN} reports success and moves no data; unset it")
    library = open_library(WHERE)
    for variable, value in _settings(path_of(library).parent).items():
        if not os.environ.get(variable):
            os.environ[variable] = value
    return OneCCL(library)


def _settings(folder: Path) -> dict[str, str]:
    local_rank, local_size = local_place()
    settings = {
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_LOCAL_RANK": str(local_rank),
        "CCL_LOCAL_SIZE": str(local_size),
        "CCL_ATL_TRANSPORT": "ofi",  # by default it starts Intel's MPI, which need not be this process's
    }
    if (folder / "libfabric").is_dir():  # Intel's wheels, which nothing has put on any path
        settings["FI_PROVIDER_PATH"] = str(folder / "libfabric")
    return settings


def _load_plugin(folder: Path, on_host: bool) -> str:
    """oneCCL opens its parts by name alone. If one here cannot be loaded, return the end of a message."""
    with suppress(OSError):
        ctypes.CDLL(str(folder / "libfabric.so.1"))
    if not os.environ.get("CCL_PLUGIN", "").startswith("/"):
        try:
            load_with_neighbours(folder / ("libccl_legacy_cpu.so" if on_host else "libccl_legacy.so"))
        except OSError as error:
            return f". The loader says: {error}"
    return ""
