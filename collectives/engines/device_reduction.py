"""Which reductions a vendor's library can do with NumPy's answer, and how they are put to it.

Devices' min and max drop a NaN, which would hide a diverged rank, so those of floats are never the library's.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from dlaunch.collectives.arrays.buffer import DTYPES, DType
from dlaunch.collectives.engines.engine import OPS_BY_KIND
from dlaunch.collectives.vendors.vendor import Vendor

_BOOL_OPS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


class Native(NamedTuple):
    scale: int  # the library's elements for each of ours
    dtype: int
    op: int


@functools.cache
def native_reductions(vendor: Vendor) -> dict[tuple[str, str], Native]:
    """By our names of dtype and op."""
    return {
        (dtype.name, op): Native(scale, vendor.dtypes[as_dtype], vendor.ops[as_op])
        for dtype in DTYPES.values()
        for op in OPS_BY_KIND[dtype.kind]
        for scale, as_dtype, as_op in _equivalents(dtype, op)
        if as_dtype in vendor.dtypes and as_op in vendor.ops
    }


def _equivalents(dtype: DType, op: str) -> list[tuple[int, str, str]]:
    if dtype.kind == "bool":
        return [(1, "uint8", _BOOL_OPS[op])]
    if dtype.kind == "complex":
        return [] if op == "prod" else [(2, f"float{4 * dtype.itemsize}", op)]
    if dtype.kind == "float" and op in ("min", "max"):
        return []
    return [(1, dtype.name, op)]
