"""All-reduces with known answers. Nothing else can show that a bkcl.h belongs to the libbkcl.so in use."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_int, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.vendors.finding import declare
from dlaunch.collectives.vendors.vendor import Vendor

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# The first rank's values and the last's. Every op, and every misreading of the bits, gives another answer.
_FIRST, _LAST = (3, 2, 7, -5), (5, 9, 4, 6)
_HALF_BYTES = 64  # for each of send and recv: enough even if the library takes the elements for wider ones
_TO_HOST, _TO_DEVICE = 0, 1


def wrong_answers(bkcl: Vendor, runtime: ctypes.CDLL, comm: int, rank: int, size: int) -> list[str]:
    """Try each op and each dtype. Every member makes all the calls, so that none is left waiting."""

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
