"""CuPy's arrays."""

from __future__ import annotations

import importlib

from dlaunch.collectives.arrays.buffer import DType
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape
from dlaunch.collectives.errors import UsageError

cupy = importlib.import_module("cupy")  # by name, so that type checking needs no CuPy


class CuPyArrays(ArrayLibrary):
    name, module = "cupy", cupy

    def plain(self, array: Array) -> Array:
        return array

    def device(self, array: Array) -> str:
        return f"gpu:{array.device.id}"

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def is_packed(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def packed(self, array: Array) -> Array:
        return array if self.is_packed(array) else array.copy(order="C")

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        kind, _, index = device.partition(":")
        if kind != "gpu":
            raise UsageError(f"CuPy has no arrays on {device}, where the sender's is")
        with cupy.cuda.Device(int(index)):
            try:
                return cupy.empty(shape, dtype.name)
            except TypeError:
                raise UsageError(f"CuPy has no {dtype.name}; receive into a torch or Paddle tensor") from None

    def stream(self, array: Array) -> int:
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)


LIBRARY = CuPyArrays()
