"""Element types and flat memory: all that an engine knows of an array."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.errors import UsageError

HOST = "cpu"


class DType(NamedTuple):
    name: str
    kind: Literal["bool", "integer", "float", "complex"]
    itemsize: int
    storage: str  # the NumPy type that holds its bits


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, "u1"),
        *(DType(f"int{8 * size}", "integer", size, f"i{size}") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", "integer", size, f"u{size}") for size in (1, 2, 4, 8)),
        *(DType(f"float{8 * size}", "float", size, f"f{size}") for size in (2, 4, 8)),
        DType("bfloat16", "float", 2, "u2"),
        *(DType(f"complex{8 * size}", "complex", size, f"c{size}") for size in (8, 16)),
    )
}
BYTE = DTYPES["uint8"]


def dtype_named(name: str) -> DType:
    try:
        return DTYPES[name]
    except KeyError:
        raise UsageError(
            f"arrays of dtype {name} cannot be sent; convert to a usual numeric dtype or to bool, "
            "or use broadcast_object or all_gather_object"
        ) from None


def address_of(array: NDArray[Any]) -> int:
    """Several times as fast as `array.ctypes.data`, for most arrays."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # read-only, strided or empty
        return array.ctypes.data


@dataclass(slots=True)
class Buffer:
    """`count` contiguous elements at `address`, on the host or a device, kept alive by `owner`."""

    address: int
    count: int
    dtype: DType
    owner: object

    @classmethod
    def over(cls, data: bytes | bytearray) -> Buffer:
        array = np.frombuffer(data, np.uint8)
        return cls(address_of(array), array.size, BYTE, array)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def split(self, counts: Sequence[int]) -> list[Buffer]:
        return [
            Buffer(self.address + start * self.dtype.itemsize, count, self.dtype, self.owner)
            for start, count in zip(accumulate(counts, initial=0), counts, strict=False)
        ]

    def overlaps(self, other: Buffer) -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def view(self) -> NDArray[Any]:
        """The same memory as a NumPy array of the storage type. For host memory only."""
        return np.asarray(self) if self.count else np.empty(0, self.dtype.storage)

    @property
    def __array_interface__(self) -> dict[str, object]:
        typestr = "=" + self.dtype.storage
        return {"version": 3, "shape": (self.count,), "typestr": typestr, "data": (self.address, False)}
