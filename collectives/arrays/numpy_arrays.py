"""NumPy's arrays. A NumPy scalar counts as a 0-d array."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dlaunch.collectives.arrays.buffer import HOST, DType, address_of, dtype_named
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape
from dlaunch.collectives.errors import UsageError


@functools.lru_cache(maxsize=64)
def translate(dtype: np.dtype[Any]) -> DType:
    return dtype_named(dtype.name)  # NumPy takes microseconds to work out a name


def fold_rows(rows: Array, op: str) -> Array:
    """`ArrayLibrary.fold` for any array with NumPy's methods."""
    if op in ("min", "max"):
        return getattr(rows, op)(axis=0)
    wide = rows.astype("float32") if rows.dtype == "float16" else rows
    total = wide.prod(axis=0) if op == "prod" else wide.sum(axis=0)
    return (total / len(rows) if op == "avg" else total).astype(rows.dtype)


class NumPyArrays(ArrayLibrary):
    name = "numpy"

    def plain(self, array: Array) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise UsageError("a masked array would lose its mask; send array.filled(...) instead")
        view = np.asarray(array)
        if isinstance(array, np.generic):
            view.flags.writeable = False  # a copy, so writing to it would change nothing
        return view

    def dtype(self, array: Array) -> DType:
        return translate(array.dtype)

    def device(self, array: Array) -> str:
        return HOST

    def address(self, array: Array) -> int:
        return address_of(array)

    def is_packed(self, array: Array) -> bool:
        flags = array.flags
        return bool(flags.c_contiguous and flags.aligned and array.dtype.isnative)

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def packed(self, array: Array) -> Array:
        return array if self.is_packed(array) else array.astype(array.dtype.newbyteorder("="), order="C")

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        if device != HOST:
            raise UsageError(
                f"the sender's array is on {device}, and NumPy's are on the host; pass None instead"
            )
        try:
            return np.empty(shape, dtype.name)
        except TypeError:
            raise UsageError(f"NumPy has no {dtype.name}; receive into a torch or Paddle tensor") from None

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return np.moveaxis(array, source, destination)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def copy(self, source: Array, destination: Array) -> None:
        np.copyto(destination, source)

    def styled_like(self, array: Array, model: Array) -> Array:
        return array if model.dtype.isnative else array.astype(array.dtype.newbyteorder())


LIBRARY = NumPyArrays()
