"""NumPy's arrays. A NumPy scalar counts as a 0-d array."""

from __future__ import annotations

import numpy as np

from dlaunch.collectives.arrays.buffer import HOST, DType, address_of
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape
from dlaunch.collectives.errors import UsageError


class NumPyArrays(ArrayLibrary):
    name, module = "numpy", np

    def plain(self, array: Array) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise UsageError("a masked array would lose its mask; send array.filled(...) instead")
        view = np.asarray(array)
        if isinstance(array, np.generic):
            view.flags.writeable = False  # a copy, so writing to it would change nothing
        return view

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

    def styled_like(self, array: Array, model: Array) -> Array:
        return array if model.dtype.isnative else array.astype(array.dtype.newbyteorder())


LIBRARY = NumPyArrays()
