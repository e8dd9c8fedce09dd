"""One part of a commit: a safetensors file in memory.

The safetensors package cannot write into a given buffer, and reads by copying.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.arrays.buffer import DType
from dlaunch.launcher.commits.client import StateError

VERSION = "1"
METADATA = "__metadata__"
_ALIGNMENT = 64  # of the data, which is copied fastest from the start of a cache line
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "F64",  # the format has no such type, so these get a last axis of two
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}

Bits = NDArray[Any]  # an array's values in its dtype's storage type
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class Tensor:
    __slots__ = ("dtype", "name", "save", "shape", "size")

    def __init__(self, name: str, dtype: DType, shape: tuple[int, ...], save: Callable[[Bits], None]) -> None:
        """`save` copies the values into its argument."""
        self.name, self.dtype, self.shape, self.save = name, dtype, shape, save
        self.size = math.prod(shape) * dtype.itemsize


class PartWriter:
    def __init__(self, tensors: Iterable[Tensor], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {METADATA: {"dlaunch": VERSION, **metadata}}
        self._tensors: list[tuple[int, Tensor]] = []
        end = 0
        # The format allows no gaps, so only this order aligns every tensor.
        for tensor in sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize):
            start, end = end, end + tensor.size
            shape = (*tensor.shape, 2) if tensor.dtype.name == "complex128" else tensor.shape
            header[tensor.name] = {
                "dtype": _CODES[tensor.dtype.name],
                "shape": shape,
                "data_offsets": (start, end),
            }
            if end > start:
                self._tensors.append((start, tensor))
        text = to_json(header).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self._head = len(text).to_bytes(8, "little") + text
        self.size = len(self._head) + end

    def write(self, buffer: memoryview) -> None:
        data = len(self._head)
        buffer[:data] = self._head
        for start, tensor in self._tensors:
            tensor.save(np.ndarray(tensor.shape, tensor.dtype.storage, buffer, data + start))


class PartReader:
    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._data = 8 + int.from_bytes(buffer[:8], "little")
        try:
            self._header = json.loads(bytes(buffer[8 : self._data]))
            self.metadata: dict[str, str] = self._header.pop(METADATA)
            version = self.metadata["dlaunch"]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StateError("a part of the commit is not a safetensors file that dlaunch wrote") from None
        if version != VERSION:
            raise StateError(
                f"the commit has format {version}, and this dlaunch reads format {VERSION}; "
                "resume with the release that wrote it"
            )

    def view(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Bits | None:
        """The tensor in the part's own memory, if the part has it with this dtype and size."""
        if (entry := self._header.get(name)) is None:
            return None
        start, end = entry["data_offsets"]
        if entry["dtype"] != _CODES[dtype.name] or end - start != math.prod(shape) * dtype.itemsize:
            return None
        return np.ndarray(shape, dtype.storage, self._buffer, self._data + start)
