"""Intel's oneCCL, through ctypes and its C API. That API can neither abort nor report a late error."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path

from dlaunch.collectives.device.intel import INTEL
from dlaunch.collectives.device.selection import local_place
from dlaunch.collectives.engines.ccl.loader import (
    SearchPaths,
    load_with_siblings,
    open_library,
    path_of,
)
from dlaunch.collectives.engines.ccl.nccl_api import NcclStyleLibrary, signatures
from dlaunch.collectives.errors import CommunicationError, UsageError

SEARCH = SearchPaths(
    "oneCCL", "libccl.so.2", "DLAUNCH_ONECCL_LIBRARY", ("../..",), "`pip install 'oneccl>=2022'`"
)
OLDEST = (2021, 17, 0)  # the first with the C API
ID_BYTES = 4096
NOT_IMPLEMENTED = 12
SIGNATURES = signatures(ID_BYTES, c_size_t) | {"SetDevice": (c_uint32,)}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}  # the header has an average too, but not every plugin does
HOST_PLUGIN, NULL_PLUGIN = "ONECCL_LEGACY_CPU", "ONECCL_NULL"


class OneCCL(NcclStyleLibrary):
    prefix, vendor = "oneccl", INTEL
    name, title, ops = "oneccl", "oneCCL", OPS

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, SIGNATURES)
        self._on_host = os.environ.get("CCL_PLUGIN") == HOST_PLUGIN
        load_error = _load_plugin(path_of(library).parent, self._on_host)
        code = c_int()
        if result := self._calls["GetVersion"](byref(code)):  # this call starts the plugin
            raise CommunicationError(f"{self.failure(result, f'starting {path_of(library)}')}{load_error}")
        self.version = code.value // 10000, code.value // 100 % 100, code.value % 100
        self.title = "oneCCL {}.{}.{}".format(*self.version)
        if self.version < OLDEST:
            raise CommunicationError(
                f"{path_of(library)} is {self.title}, and dlaunch needs {OLDEST[0]}.{OLDEST[1]} or newer; "
                f"{SEARCH.remedy}, or set {SEARCH.variable} to a newer one"
            )
        self._load_error = load_error

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        if not self._on_host:
            code = self._calls["SetDevice"](device_index)
            if code == NOT_IMPLEMENTED:
                raise CommunicationError(
                    f"{self.title} has fallen back on a plugin that cannot use xpu:{device_index}; "
                    f"CCL_LOG_LEVEL=info shows why{self._load_error}"
                )
            self.check(code, f"choosing xpu:{device_index}")
        comm = c_void_p()
        code = self._calls["CommInitRank"](byref(comm), size, self._id_type.from_buffer_copy(group_id), rank)
        self.check(code, f"joining a group on xpu:{device_index}")
        return comm.value or 0

    def destroy(self, comm: int) -> None:
        self.check(self._calls["CommDestroy"](comm), "close")

    def stream(self, handle: int) -> int:
        # Without a queue, oneCCL reads the addresses as the host's, and crashes.
        if self._on_host and handle:
            raise UsageError(f"CCL_PLUGIN={HOST_PLUGIN} cannot use device memory; unset it")
        if not self._on_host and not handle:
            raise UsageError("oneCCL needs a SYCL queue, and this array has none; pass a torch tensor on xpu")
        return handle


def load() -> OneCCL:
    if os.environ.get("CCL_PLUGIN") == NULL_PLUGIN:
        raise CommunicationError(f"CCL_PLUGIN={NULL_PLUGIN} reports success and moves no data; unset it")
    library = open_library(SEARCH)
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
            load_with_siblings(folder / ("libccl_legacy_cpu.so" if on_host else "libccl_legacy.so"))
        except OSError as error:
            return f". The loader says: {error}"
    return ""
