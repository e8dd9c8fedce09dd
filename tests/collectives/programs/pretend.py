"""An array library whose "device" memory is NumPy's, for running the device engine without a device.

`kind = pretend.install("gpu", "nccl")`, before `dlaunch.init()`, gives a kind of array for the suite. Its
addresses have a bit set that only the stand-ins (standins/core.h) clear, so nothing else can read them.
With `on_host=True` they are plain and the stream is null, for a real library that works on host memory.
"""

import os

import numpy as np
from kinds import COMMON, KINDS, WIDE_UNSIGNED

from dlaunch.collectives.arrays import library
from dlaunch.collectives.arrays.numpy_arrays import NumPyArrays
from dlaunch.collectives.device import Device, selection
from dlaunch.collectives.device.nvidia import NVIDIA

DEVICE_BIT, STREAM = 1 << 62, 0x57


class Array:
    def __init__(self, values, device=None):
        self.values, self.device = values, device or LIBRARY.own
        self.shape, self.dtype = values.shape, values.dtype

    def __getitem__(self, index):
        return Array(self.values[index], self.device)

    def __setitem__(self, index, value):
        self.values[index] = value

    def __repr__(self):
        return f"{self.values!r} on {self.device}"


class Arrays(library.ArrayLibrary):
    name = "pretend"
    host = NumPyArrays()
    own, on_host = None, False

    def plain(self, array):
        return array

    def dtype(self, array):
        return self.host.dtype(array.values)

    def device(self, array):
        return array.device

    def address(self, array):
        return self.host.address(array.values) | (0 if self.on_host else DEVICE_BIT)

    def is_packed(self, array):
        return self.host.is_packed(array.values)

    def is_writable(self, array):
        return self.host.is_writable(array.values)

    def packed(self, array):
        return Array(self.host.packed(array.values), array.device)

    def empty(self, shape, dtype, device):
        assert device == self.own, f"a rank on {self.own} allocates on {device}"
        return Array(self.host.empty(shape, dtype, "cpu"))

    def move_axis(self, array, source, destination):
        return Array(np.moveaxis(array.values, source, destination), array.device)

    def reshape(self, array, shape):
        return Array(array.values.reshape(shape), array.device)

    def copy(self, source, destination):
        np.copyto(destination.values, source.values)

    def stream(self, array):
        return 0 if self.on_host else STREAM

    def fold(self, rows, op):
        with np.errstate(all="ignore"):
            return Array(self.host.fold(rows.values, op))

    def describe_fast(self, array):
        if not self.is_packed(array):
            return None
        return self.address(array), array.values.size, array.dtype.name, array.device, self.stream(array)


LIBRARY = Arrays()


class Kind:
    dtypes = COMMON + WIDE_UNSIGNED
    type = Array
    on_device = True

    def make(self, values, dtype):
        return Array(np.array(values, dtype, order="C"))

    def values(self, array):
        return array.values

    def swap(self, matrix):
        return Array(matrix.values.T)


def install(kind, backend, on_host=False):
    """Put this rank on a device of its own, whose library is `backend`."""
    device = Device(kind, int(os.environ.get("LOCAL_RANK", 0)))
    LIBRARY.own, LIBRARY.on_host = str(device), on_host
    library.ADAPTERS["pretend"] = "Array", __name__
    selection.current = lambda: device
    selection.select = lambda chosen: chosen
    selection.library = lambda _: backend
    NVIDIA.select = lambda index: None
    return Kind()


def disguise(name):
    """After `install`: make a real framework's host tensors count as on the device, and return their kind."""
    adapter, kind = library.library_named(name), KINDS[name]()
    address, empty = adapter.address, adapter.empty
    adapter.device = lambda array: LIBRARY.own
    adapter.address = lambda array: address(array) | DEVICE_BIT
    adapter.empty = lambda shape, dtype, device: empty(shape, dtype, "cpu")
    adapter.stream = LIBRARY.stream
    kind.on_device = True
    return kind
