"""What a collective needs from an array library, and which library an array belongs to."""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dlaunch.collectives.arrays.buffer import DType
from dlaunch.collectives.errors import UsageError

Array = Any
Shape = tuple[int, ...]

# A library's module, and its adapter's, which is imported only once one of its arrays turns up.
_ADAPTERS = {"numpy": "numpy_arrays", "torch": "torch_tensors", "paddle": "paddle_tensors"}
_NUMPY_TYPES = (np.ndarray, np.generic)


class ArrayLibrary(ABC):
    """Every method works in the library's own terms and leaves the data on its device."""

    name: str

    @abstractmethod
    def plain(self, array: Array) -> Array:
        """The same memory, outside autograd and any subclass. The other methods take only such arrays."""

    @abstractmethod
    def dtype(self, array: Array) -> DType: ...

    @abstractmethod
    def device(self, array: Array) -> str:
        """`cpu`, or a name that `empty` understands."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def is_packed(self, array: Array) -> bool:
        """Whether the memory at `address` is just the values: in row-major order, aligned and native."""

    @abstractmethod
    def is_writable(self, array: Array) -> bool: ...

    @abstractmethod
    def packed(self, array: Array) -> Array:
        """The array itself if it is packed, else a packed copy."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, device: str) -> Array: ...

    @abstractmethod
    def move_axis(self, array: Array, source: int, destination: int) -> Array: ...

    @abstractmethod
    def reshape(self, array: Array, shape: Shape) -> Array:
        """A view of a packed array."""

    @abstractmethod
    def copy(self, source: Array, destination: Array) -> None: ...

    def styled_like(self, array: Array, model: Array) -> Array:
        """Give a result back any trait of the input's dtype that `packed` took away."""
        return array

    def note_written(self, array: Array) -> None:  # noqa: B027 (optional)
        """Tell the library that the array's memory changed behind its back."""


@functools.cache
def library_named(name: str) -> ArrayLibrary:
    try:
        adapter = importlib.import_module(f"dlaunch.collectives.arrays.{_ADAPTERS[name]}")
    except ImportError as error:
        raise UsageError(f"a peer sent a {name} array, but this rank cannot import {name}: {error}") from None
    library: ArrayLibrary = adapter.LIBRARY
    return library


def library_of(array: object) -> ArrayLibrary:
    if isinstance(array, _NUMPY_TYPES):
        return library_named("numpy")
    for name in ("torch", "paddle"):
        if isinstance(array, getattr(sys.modules.get(name), "Tensor", ())):
            return library_named(name)
    kind = type(array).__name__
    if hasattr(array, "__cuda_array_interface__"):
        raise UsageError(f"this {kind} is in device memory, which a CPU communicator cannot use")
    raise UsageError(
        f"expected a NumPy array or a torch or Paddle tensor, not {kind}; "
        "wrap numbers in numpy.asarray, or use broadcast_object or all_gather_object"
    )
