"""Several gradients of one library, device and dtype, averaged by one all-reduce.

A bucket's memory is allocated once. Where the library allows, one call fills it and one call empties it.
"""

from __future__ import annotations

import ctypes
import io
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array, library_named
from dlaunch.collectives.arrays.staging import ArraySpec
from dlaunch.collectives.engines.shm import capacity
from dlaunch.collectives.operations import Operations

Average = Callable[[Operations, Sequence[Array]], None]


def bucket_for(specs: Sequence[ArraySpec]) -> Average:
    """It takes only gradients that have passed the fast check, or that are plain and packed."""
    if specs[0].library == "numpy":
        return (NumPyBucket if capacity.extension_problem() else NativeBucket)(specs).average
    if specs[0].library == "torch":
        return TorchBucket(specs).average
    if specs[0].library == "paddle" and specs[0].device == HOST:
        return PaddleHostBucket(specs).average
    return Bucket(specs).average


class Bucket:
    """For any library. On a device the copies are queued on the current stream, as the all-reduce is."""

    def __init__(self, specs: Sequence[ArraySpec]) -> None:
        self._library = library = library_named(specs[0].library)
        ends = list(accumulate(spec.elements for spec in specs))
        self._flat = library.empty((ends[-1],), specs[0].dtype, specs[0].device)
        self._views = [
            library.reshape(self._flat[end - spec.elements : end], spec.shape)
            for spec, end in zip(specs, ends, strict=True)
        ]

    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        library = self._library
        pairs = list(zip(map(library.plain, gradients), self._views, strict=True))
        for gradient, view in pairs:
            library.copy(gradient, view)
        comm.all_reduce(self._flat, "avg", out=self._flat)
        for gradient, view in pairs:
            library.copy(view, gradient)
            library.mark_written(gradient)


class TorchBucket(Bucket):
    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode():  # the one mode in which every kind of tensor may be written
            torch._foreach_copy_(self._views, gradients)
            comm.all_reduce(self._flat, "avg", out=self._flat)
            torch._foreach_copy_(gradients, self._views)


class PaddleHostBucket(Bucket):
    """Paddle's own copy takes microseconds a tensor, so this one copies between addresses."""

    def __init__(self, specs: Sequence[ArraySpec]) -> None:
        super().__init__(specs)
        self._places = [self._library.address(view) for view in self._views]
        self._sizes = [spec.elements * spec.dtype.itemsize for spec in specs]

    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        addresses = [int(gradient.data_ptr()) for gradient in gradients]
        deque(map(ctypes.memmove, self._places, addresses, self._sizes), maxlen=0)
        comm.all_reduce(self._flat, "avg", out=self._flat)
        deque(map(ctypes.memmove, addresses, self._places, self._sizes), maxlen=0)
        deque(map(self._library.mark_written, gradients), maxlen=0)


class NativeBucket:
    """For NumPy. Beside an all-reduce over shared memory, even one Python call for each gradient shows."""

    def __init__(self, specs: Sequence[ArraySpec]) -> None:
        from dlaunch.collectives.engines.shm.native import transfer

        self._transfer = transfer
        self._flat = np.empty(sum(spec.elements for spec in specs), specs[0].dtype.name)

    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        flat = self._flat
        self._transfer(gradients, flat, flat.itemsize, True)
        comm.all_reduce(flat, "avg", out=flat)
        self._transfer(gradients, flat, flat.itemsize, False)


class NumPyBucket:
    """A byte stream copies a small array, of any shape, several times as fast as NumPy does."""

    def __init__(self, specs: Sequence[ArraySpec]) -> None:
        self._dtype = np.dtype(specs[0].dtype.name)
        self._stream = io.BytesIO(bytes(sum(spec.elements for spec in specs) * self._dtype.itemsize))

    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        stream = self._stream
        stream.seek(0)
        stream.writelines(gradients)
        flat = np.frombuffer(stream.getbuffer(), self._dtype)  # not kept: a stream in view refuses writes
        try:
            comm.all_reduce(flat, "avg", out=flat)
        except BaseException:
            self._stream = io.BytesIO()  # the traceback keeps the old one in view
            raise
        stream.seek(0)
        deque(map(stream.readinto, gradients), maxlen=0)
