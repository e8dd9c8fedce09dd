"""The kinds of array that the suite runs on. A device needs only one more class here.

NumPy has no bfloat16, so its expected values are float32.
"""

import importlib

import numpy as np

import dlaunch

COMMON = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
COMMON += ["complex64", "complex128"]
WIDE_UNSIGNED = ["uint16", "uint32", "uint64"]


class NumPy:
    on_device = False
    dtypes = COMMON + WIDE_UNSIGNED
    type = np.ndarray

    def make(self, values, dtype):
        return np.array(values, dtype, order="C")

    def values(self, array):
        return array

    def swap(self, matrix):
        return matrix.T


class Torch:
    on_device = False
    dtypes = (*COMMON, *WIDE_UNSIGNED, "bfloat16")

    def __init__(self):
        self.torch = importlib.import_module("torch")
        self.type = self.torch.Tensor

    def make(self, values, dtype):
        tensor = self.torch.from_numpy(np.array(values, oracle_dtype(dtype), order="C"))
        return tensor.to(getattr(self.torch, dtype))

    def values(self, array):
        return (array.float() if dtype_name(array) == "bfloat16" else array).numpy(force=True)

    def swap(self, matrix):
        return matrix.T


class Paddle:
    on_device = False
    dtypes = (*COMMON, "bfloat16")

    def __init__(self):
        self.paddle = importlib.import_module("paddle")
        self.type = self.paddle.Tensor

    def make(self, values, dtype):
        return self.paddle.to_tensor(np.array(values, oracle_dtype(dtype), order="C")).astype(dtype)

    def values(self, array):
        return (array.astype("float32") if dtype_name(array) == "bfloat16" else array).numpy()

    def swap(self, matrix):
        return matrix.transpose([1, 0])


class TorchOnDevice(Torch):
    on_device = True

    def make(self, values, dtype):
        return super().make(values, dtype).to(dlaunch.device.current().replace("gpu", "cuda"))


class PaddleOnDevice(Paddle):
    on_device = True

    def make(self, values, dtype):
        return super().make(values, dtype).to(dlaunch.device.current())


class CuPy(NumPy):
    on_device = True

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.type = self.cupy.ndarray

    def make(self, values, dtype):
        return self.cupy.asarray(super().make(values, dtype))

    def values(self, array):
        return array.get()


KINDS = {"numpy": NumPy, "torch": Torch, "paddle": Paddle}
KINDS_ON_DEVICE = {"torch": TorchOnDevice, "paddle": PaddleOnDevice, "cupy": CuPy}


def oracle_dtype(dtype):
    return "float32" if dtype == "bfloat16" else dtype


def dtype_name(array):
    return str(array.dtype).rpartition(".")[2]
