"""How each dtype and operation is put to MPI so that the answer is NumPy's.

MPI has no dependable 16-bit floats: they travel as float32 and are rounded once, at the end.
MPI's min and max keep or drop a NaN by the order of their operands: floats travel as integers that sort
the same way, with NaN as the integer that wins.
Open MPI's vectorised sums of 8- and 16-bit integers saturate: there they travel as int32, then wrap.
Open MPI 4.1.4 compares MPI_UNSIGNED_LONG as if it had a sign, but not MPI_UINT64_T.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dlaunch.collectives.arrays.buffer import DType

Values = NDArray[Any]

_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_BOOL_OPS = {"sum": MPI.BOR, "max": MPI.BOR, "prod": MPI.BAND, "min": MPI.BAND}
_UFUNCS: list[tuple[MPI.Op, np.ufunc]] = [
    (MPI.SUM, np.add),
    (MPI.PROD, np.multiply),
    (MPI.MIN, np.minimum),
    (MPI.MAX, np.maximum),
    (MPI.BOR, np.bitwise_or),
    (MPI.BAND, np.bitwise_and),
]
_BFLOAT16_NAN = 0x7FC0
_SMALL_SUMS_SATURATE = MPI.get_vendor()[0] == "Open MPI"


class MPIReduction:
    def __init__(self, dtype: DType, op: str) -> None:
        self._dtype, self._op_name = dtype, op
        self._number = np.dtype(dtype.storage)
        if dtype.kind == "float" and dtype.itemsize == 2:
            self._number = np.dtype(np.float32)
        elif dtype.kind == "integer" and dtype.itemsize <= 2 and op == "sum" and _SMALL_SUMS_SATURATE:
            self._number = np.dtype(np.int32)
        self._widened = self._number.itemsize > dtype.itemsize
        self._ordered = dtype.kind == "float" and op in ("min", "max")
        self.wire = np.dtype(f"i{self._number.itemsize}") if self._ordered else self._number
        self.direct = not (self._widened or self._ordered)  # MPI works on the caller's own memory
        self.datatype = MPI.UINT64_T if self.wire == np.uint64 else MPI.Datatype.fromcode(self.wire.char)
        if self._ordered:  # as 0-d arrays, which NumPy takes faster than Python's integers
            limits = np.iinfo(self.wire)
            self._sign_shift = np.array(limits.bits - 1, self.wire)
            self._magnitude = np.array(limits.max, self.wire)
            self._nan_key = limits.max if op == "max" else limits.min  # both are NaNs' keys
        self.op = (_BOOL_OPS if dtype.kind == "bool" else _OPS)[op]
        self._fold = next(ufunc for its, ufunc in _UFUNCS if its == self.op).reduce

    def encode(self, values: Values) -> Values:
        """What MPI should read for `values`."""
        if self._dtype.name == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        elif self._widened:
            values = values.astype(self._number)
        if not self._ordered:
            return values
        keys = self._flip_negatives(values.view(self.wire))
        keys[np.isnan(values)] = self._nan_key
        return keys

    def target(self, result: Values) -> Values:
        """Where MPI should write for `result`."""
        return result if self.direct else np.empty(result.size, self.wire)

    def fold(self, rows: Values, result: Values) -> None:
        """In MPI's place, from a row of encoded values for each rank."""
        target = self.target(result).view(self.wire)
        with np.errstate(all="ignore"):
            self._fold(rows, 0, self.wire, target)
        self.decode(target, result, len(rows))

    def decode(self, received: Values, result: Values, ranks: int) -> None:
        if self.direct and self._op_name != "avg":
            return
        if self._ordered:
            received = self._flip_negatives(received).view(self._number)
            if not self._widened:
                result[:] = received
                return
        with np.errstate(all="ignore"):  # overflow gives inf without a word, as it does inside MPI
            if self._op_name == "avg":
                received /= ranks
            if not self.direct:
                result[:] = _round_to_bfloat16(received) if self._dtype.name == "bfloat16" else received

    def _flip_negatives(self, bits: Values) -> Values:
        """Between a float's sign and magnitude and an integer of the same order; its own inverse."""
        flipped: Values = bits >> self._sign_shift
        flipped &= self._magnitude
        flipped ^= bits
        return flipped


reduction = functools.cache(MPIReduction)


def _round_to_bfloat16(values: Values) -> Values:
    bits = values.view(np.uint32)
    rounded: Values = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16  # to nearest, ties to even
    rounded[np.isnan(values)] = _BFLOAT16_NAN
    return rounded
