"""Kunlunxin's BKCL, through an adapter that is compiled against the site's own header."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.device import kunlunxin
from dlaunch.collectives.device.control import synchronize
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.vendors.bkcl_build import INCLUDE_VARIABLE, load_adapter
from dlaunch.collectives.vendors.bkcl_proof import wrong_answers
from dlaunch.collectives.vendors.finding import Whereabouts, declare, open_library
from dlaunch.collectives.vendors.neighbours import path_of
from dlaunch.collectives.vendors.vendor import Vendor

WHERE = Whereabouts(
    "BKCL", "libbkcl.so", "DLAUNCH_BKCL_LIBRARY", ("paddle/libs",), "install Paddle's build for XPU"
)


class BKCL(Vendor):
    name, title = "bkcl", "BKCL"

    def __init__(self, path: Path, runtime: ctypes.CDLL) -> None:
        self._path, self._runtime = path, runtime
        self._adapter = adapter = load_adapter(path)
        self.dtypes = self._constants(*DTYPES)
        self.ops = self._constants("sum", "prod", "min", "max")
        data, queue = (c_void_p, c_void_p, c_size_t, c_int), (c_void_p, c_void_p)
        self.all_reduce = declare(adapter, "dlaunch_all_reduce", *data, c_int, *queue)
        self.reduce = declare(adapter, "dlaunch_reduce", *data, c_int, c_int, *queue)
        self.reduce_scatter = declare(adapter, "dlaunch_reduce_scatter", *data, c_int, *queue)
        self.broadcast = declare(adapter, "dlaunch_broadcast", *data, c_int, *queue)
        self.all_gather = declare(adapter, "dlaunch_all_gather", *data, *queue)
        self.send = declare(adapter, "dlaunch_send", *data[1:], c_int, *queue)
        self.recv = declare(adapter, "dlaunch_recv", *data[1:], c_int, *queue)

    def make_id(self) -> bytes:
        made = ctypes.create_string_buffer(self._constants("id_bytes")["id_bytes"])
        self.check(self._adapter.dlaunch_make_id(made), "making a group's id")
        return made.raw

    def connect(self, group_id: bytes, rank: int, size: int, device_index: int) -> int:
        if len(group_id) != (expected := self._constants("id_bytes")["id_bytes"]):
            raise CommunicationError(
                f"the group's id has {len(group_id)} bytes, and this node's bkcl.h expects {expected}; "
                "install one release of BKCL on all nodes"
            )
        kunlunxin.KUNLUNXIN.select(device_index)
        handle = c_void_p()
        code = self._adapter.dlaunch_connect(byref(handle), rank, size, group_id)
        self.check(code, f"joining a group on xpu:{device_index}")
        comm = handle.value or 0
        if wrong := wrong_answers(self, self._runtime, comm, rank, size):
            raise CommunicationError(
                f"{self._path} failed an all-reduce whose answer is known: {wrong[0]}. Its header may be of "
                f"another release; set {INCLUDE_VARIABLE} to the folder of the bkcl.h that came with it"
            )
        return comm

    def destroy(self, comm: int) -> None:
        synchronize()
        self.check(self._adapter.dlaunch_destroy(c_void_p(comm)), "close")

    def group_start(self) -> int:
        return int(self._adapter.dlaunch_group_start())

    def group_end(self) -> int:
        return int(self._adapter.dlaunch_group_end())

    def explain(self, code: int) -> str:
        return f"result {code >> 1} (see bkcl.h)"  # the adapter's encoding; BKCL has no known text for it

    def _constants(self, *names: str) -> dict[str, int]:
        """Those that the header has."""
        find = declare(self._adapter, "dlaunch_constant", c_char_p, POINTER(c_int), returns=c_bool)
        value = c_int()
        return {name: value.value for name in names if find(name.encode(), byref(value))}


def load() -> BKCL:
    runtime = kunlunxin.runtime()  # first, since BKCL needs it by name
    library = open_library(WHERE)
    if runtime is None:
        raise CommunicationError("BKCL needs the XPU runtime; put libxpurt.so's folder on LD_LIBRARY_PATH")
    return BKCL(path_of(library), runtime)
