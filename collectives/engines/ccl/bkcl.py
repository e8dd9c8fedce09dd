"""Kunlunxin's BKCL, through an adapter that is compiled against the site's own header."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.device import xpu
from dlaunch.collectives.engines.ccl.bkcl_build import INCLUDE_VARIABLE, load_adapter
from dlaunch.collectives.engines.ccl.library import CclLibrary
from dlaunch.collectives.engines.ccl.loader import SearchPaths, declare, open_library, path_of
from dlaunch.collectives.errors import CommunicationError

SEARCH = SearchPaths(
    "BKCL", "libbkcl.so", "DLAUNCH_BKCL_LIBRARY", ("paddle/libs",), "install Paddle's build for XPU"
)

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# The first rank's values and the last's. Every op, and every misreading of the bits, gives another answer.
_FIRST, _LAST = (3, 2, 7, -5), (5, 9, 4, 6)
_HALF_BYTES = 64  # for each of send and recv: enough even if the library takes the elements for wider ones
_TO_HOST, _TO_DEVICE = 0, 1


class BKCL(CclLibrary):
    name, title, vendor = "bkcl", "BKCL", xpu.KUNLUNXIN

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
        self.group_start, self.group_end = adapter.dlaunch_group_start, adapter.dlaunch_group_end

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
        handle = c_void_p()
        code = self._adapter.dlaunch_connect(byref(handle), rank, size, group_id)
        self.check(code, f"joining a group on xpu:{device_index}")
        comm = handle.value or 0
        if wrong := _wrong_answers(self, self._runtime, comm, rank, size):
            raise CommunicationError(
                f"{self._path} failed an all-reduce whose answer is known: {wrong[0]}. Its header may be of "
                f"another release; set {INCLUDE_VARIABLE} to the folder of the bkcl.h that came with it"
            )
        return comm

    def destroy(self, comm: int) -> None:
        self.check(self._adapter.dlaunch_destroy(c_void_p(comm)), "close")

    def abort(self, comm: int) -> None:
        self._adapter.dlaunch_abort(c_void_p(comm))

    def explain(self, code: int) -> str:
        return f"result {code >> 1} (see bkcl.h)"  # the adapter's encoding; BKCL has no known text for it

    def _constants(self, *names: str) -> dict[str, int]:
        """Those that the header has."""
        find = declare(self._adapter, "dlaunch_constant", c_char_p, POINTER(c_int), returns=c_bool)
        value = c_int()
        return {name: value.value for name in names if find(name.encode(), byref(value))}


def load() -> BKCL:
    runtime = xpu.runtime()  # first, since BKCL needs it by name
    library = open_library(SEARCH)
    if runtime is None:
        raise CommunicationError("BKCL needs the XPU runtime; put libxpurt.so's folder on LD_LIBRARY_PATH")
    return BKCL(path_of(library), runtime)


def _wrong_answers(bkcl: CclLibrary, runtime: ctypes.CDLL, comm: int, rank: int, size: int) -> list[str]:
    """All-reduces with known answers. Nothing else can show that a bkcl.h belongs to the libbkcl.so in use.

    Every member makes all the calls, so that none is left waiting.
    """

    def call(name: str, types: tuple[Any, ...], *arguments: object) -> None:
        if code := declare(runtime, name, *types)(*arguments):
            raise CommunicationError(f"cannot test BKCL: Kunlunxin's {name} failed with code {code}")

    copying = (c_void_p, c_void_p, c_uint64, c_int)
    memory, wrong = c_void_p(), []
    call("xpu_malloc", (POINTER(c_void_p), c_uint64, c_int), byref(memory), 2 * _HALF_BYTES, 0)
    send = memory.value or 0
    recv = send + _HALF_BYTES
    cases = [("float32", op) for op in bkcl.ops] + [
        (name, "sum") for name in bkcl.dtypes if name != "float32"
    ]
    try:
        for dtype, op in cases:
            rows = _contributions(op, size)
            mine, expected = (_stored(row, dtype) for row in (rows[rank], _UFUNCS[op].reduce(rows)))
            call("xpu_memcpy", copying, send, mine.ljust(2 * _HALF_BYTES, b"\0"), 2 * _HALF_BYTES, _TO_DEVICE)
            code = bkcl.all_reduce(send, recv, len(_FIRST), bkcl.dtypes[dtype], bkcl.ops[op], comm, 0)
            if code and (dtype, op) != ("float32", "sum"):
                continue  # an honest refusal, which a script that needs this case will get too
            bkcl.check(code, "a first all-reduce")
            call("xpu_wait", (c_void_p,), None)
            result = ctypes.create_string_buffer(_HALF_BYTES)
            call("xpu_memcpy", copying, result, recv, _HALF_BYTES, _TO_HOST)
            if result.raw != expected.ljust(_HALF_BYTES, b"\0"):
                got = result.raw[: len(expected)]
                wrong.append(f"the {dtype} {op} has the bytes {got.hex()}, not {expected.hex()}")
    finally:
        declare(runtime, "xpu_free", c_void_p)(memory)
    return wrong


def _contributions(op: str, size: int) -> NDArray[np.int64]:
    """The ranks in between change nothing, so the answer is exact in every dtype for any size."""
    rows = np.empty((size, len(_FIRST)), np.int64)
    rows[:] = {"sum": 0, "prod": 1}.get(op, _FIRST)
    rows[0], rows[-1] = _FIRST, _LAST
    return rows


def _stored(values: NDArray[np.int64], dtype: str) -> bytes:
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype).tobytes()
