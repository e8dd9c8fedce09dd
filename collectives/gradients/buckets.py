"""Several gradients of one library, device and dtype, averaged by one all-reduce.

A bucket's memory is allocated once. Where the library allows, one call fills it and one call empties it.
"""

from __future__ import annotations

import io
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from dlaunch.collectives.arrays.library import Array, library_named
from dlaunch.collectives.arrays.staging import Form
from dlaunch.collectives.operations import Operations

Average = Callable[[Operations, Sequence[Array]], None]


def bucket_for(forms: Sequence[Form]) -> Average:
    """It takes only gradients that have passed the screen, or that are plain and packed."""
    if forms[0].library == "numpy":
        return NumPyBucket(forms).average
    return (TorchBucket if forms[0].library == "torch" else Bucket)(forms).average


class Bucket:
    """For any library. On a device the copies are queued on the current stream, as the all-reduce is."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self._library = library = library_named(forms[0].library)
        ends = list(accumulate(form.elements for form in forms))
        self._flat = library.empty((ends[-1],), forms[0].dtype, forms[0].device)
        self._views = [
            library.reshape(self._flat[end - form.elements : end], form.shape)
            for form, end in zip(forms, ends, strict=True)
        ]

    def average(self, comm: Operations, gradients: Sequence[Array]) -> None:
        self._copy(gradients, self._views)
        comm.all_reduce(self._flat, "avg", out=self._flat)
        self._copy(self._views, gradients)

    def _copy(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        for source, destination in zip(sources, destinations, strict=True):
            self._library.copy(source, destination)


class TorchBucket(Bucket):
    def _copy(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode():  # the one mode in which every kind of tensor may be written
            torch._foreach_copy_(destinations, sources)


class NumPyBucket:
    """A byte stream copies a small array, of any shape, several times as fast as NumPy does."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self._dtype = np.dtype(forms[0].dtype.name)
        self._stream = io.BytesIO(bytes(sum(form.elements for form in forms) * self._dtype.itemsize))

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
