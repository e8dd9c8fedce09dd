"""What a collective needs from an array library, and which library an array belongs to."""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dlaunch.collectives.arrays.buffer import DType, dtype_named
from dlaunch.collectives.errors import UsageError

Array = Any
Shape = tuple[int, ...]
FastSpec = tuple[int, int, str, str, int]  # address, elements, dtype's name, device, current stream

# By a library's module: its array class, and its adapter, which is imported only once such an array turns up.
ADAPTERS = {
    "numpy": ("ndarray", "dlaunch.collectives.arrays.numpy_arrays"),
    "torch": ("Tensor", "dlaunch.collectives.arrays.torch_tensors"),
    "paddle": ("Tensor", "dlaunch.collectives.arrays.paddle_tensors"),
    "cupy": ("ndarray", "dlaunch.collectives.arrays.cupy_arrays"),
}
_NUMPY_TYPES = (np.ndarray, np.generic)


class ArrayLibrary(ABC):
    """Every method works in the library's own terms and leaves the data on its device.

    The defaults are the way that most libraries share.
    """

    name: str
    module: Any

    @abstractmethod
    def plain(self, array: Array) -> Array:
        """The same memory, outside autograd and any subclass. The other methods take only such arrays."""

    def dtype(self, array: Array) -> DType:
        return _translate(array.dtype)

    @abstractmethod
    def device(self, array: Array) -> str:
        """`cpu`, or as `dlaunch.device` prints it: `gpu:1`."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def is_packed(self, array: Array) -> bool:
        """Whether the memory at `address` is just the values: in row-major order, aligned and native."""

    def is_writable(self, array: Array) -> bool:
        return not is_broadcast(array.shape, array.strides)

    @abstractmethod
    def packed(self, array: Array) -> Array:
        """The array itself if it is packed, else a packed copy."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, device: str) -> Array: ...

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.module.moveaxis(array, source, destination)

    def reshape(self, array: Array, shape: Shape) -> Array:
        """A view of a packed array."""
        return array.reshape(shape)

    def copy(self, source: Array, destination: Array) -> None:
        self.module.copyto(destination, source)

    def copy_into(self, source: Array, destination: Array, index: tuple[slice, ...]) -> None:
        self.copy(source, destination[index])

    def fill(self, array: Array, value: float) -> None:
        array[...] = value

    def styled_like(self, array: Array, model: Array) -> Array:
        """Give a result back any trait of the input's dtype that `packed` took away."""
        return array

    def mark_written(self, array: Array) -> None:  # noqa: B027 (optional)
        """Tell the library that the array's memory changed behind its back."""

    # The rest is asked only about arrays on a device.

    def stream(self, array: Array) -> int:
        """The handle of the current stream on the array's device."""
        raise NotImplementedError

    def fold(self, rows: Array, op: str) -> Array:
        """A new, packed array of the same dtype: the reduction along axis 0. A NaN wins min and max."""
        if op in ("min", "max"):
            return getattr(rows, op)(axis=0)
        wide = rows.astype("float32") if rows.dtype == "float16" else rows
        total = wide.prod(axis=0) if op == "prod" else wide.sum(axis=0)
        return (total / len(rows) if op == "avg" else total).astype(rows.dtype)

    def borrowed(self, array: Array) -> Array:
        """Another library's array as one of this library's, on the same memory."""
        return self.module.from_dlpack(array)

    def describe_fast(self, array: Array) -> FastSpec | None:
        """All that a fast path needs of an unchecked array, if it is plain, packed and on a device."""
        return None


@functools.lru_cache(maxsize=64, typed=True)  # NumPy takes microseconds to work out a name
def _translate(dtype: Any) -> DType:
    return dtype_named(dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2])


def is_broadcast(shape: Shape, strides: Shape) -> bool:
    return 0 not in shape and any(n > 1 and not stride for n, stride in zip(shape, strides, strict=True))


@functools.cache
def library_named(name: str) -> ArrayLibrary:
    try:
        adapter = importlib.import_module(ADAPTERS[name][1])
    except ImportError as error:
        raise UsageError(f"a peer sent a {name} array, but this rank cannot import {name}: {error}") from None
    library: ArrayLibrary = adapter.LIBRARY
    return library


def library_of(array: object) -> ArrayLibrary:
    if isinstance(array, _NUMPY_TYPES):
        return library_named("numpy")
    for name, (array_class, _) in ADAPTERS.items():
        if isinstance(array, getattr(sys.modules.get(name), array_class, ())):
            return library_named(name)
    kind = type(array).__name__
    if hasattr(array, "__cuda_array_interface__"):
        raise UsageError(
            f"this {kind} is in the device memory of a library that dlaunch cannot allocate from; "
            "wrap it, without a copy, in cupy.asarray or torch.as_tensor"
        )
    raise UsageError(
        f"expected a NumPy or CuPy array or a torch or Paddle tensor, not {kind}; "
        "wrap numbers in numpy.asarray, or use broadcast_object or all_gather_object"
    )
