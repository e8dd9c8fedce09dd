"""Paddle's tensors."""

from __future__ import annotations

import importlib

from dlaunch.collectives.arrays.buffer import HOST, DType
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape
from dlaunch.collectives.errors import UsageError

paddle = importlib.import_module("paddle")  # by name, so that type checking needs no Paddle


class PaddleTensors(ArrayLibrary):
    name, module = "paddle", paddle

    def plain(self, array: Array) -> Array:
        if not array.is_dense() or array.is_dist():
            raise UsageError("only dense, local tensors can be sent; call to_dense() first")
        return array.detach()

    def device(self, array: Array) -> str:
        return HOST if array.place.is_cpu_place() else str(array.place).removeprefix("Place(").rstrip(")")

    def address(self, array: Array) -> int:
        return 0 if 0 in array.shape else int(array.data_ptr())

    def is_packed(self, array: Array) -> bool:
        return 0 in array.shape or bool(array.is_contiguous())

    def packed(self, array: Array) -> Array:
        # contiguous() alone would cut the caller's view off from its base, even after detach().
        return array if self.is_packed(array) else array.clone().contiguous()

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        return paddle.empty(list(shape), dtype.name, device=device)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        order = [axis for axis in range(array.ndim) if axis != source]
        order.insert(destination, source)
        return paddle.transpose(array, order)

    def reshape(self, array: Array, shape: Shape) -> Array:
        if 0 in shape:  # to Paddle's reshape, 0 means "as before"
            return self.empty(shape, self.dtype(array), self.device(array))
        return array.reshape(list(shape))

    def copy(self, source: Array, destination: Array) -> None:
        if 0 not in destination.shape:
            paddle.assign(source, destination)

    def fill(self, array: Array, value: float) -> None:
        # As a tensor, since Paddle rounds a plain number to a float.
        self.copy(paddle.to_tensor(value, array.dtype, array.place).expand(array.shape), array)

    def mark_written(self, array: Array) -> None:
        array._bump_inplace_version()

    def stream(self, array: Array) -> int:
        # By name: a tensor's place is no CUDAPlace or XPUPlace, and Paddle takes no other.
        stream = paddle.device.current_stream(self.device(array)).stream_base
        return int((stream.cuda_stream if array.place.is_gpu_place() else stream.xpu_stream) or 0)

    def fold(self, rows: Array, op: str) -> Array:
        dtype = self.dtype(rows)
        # Paddle has few kernels for the narrow types, and its min and max may drop a NaN.
        wide = rows.astype("float32" if dtype.kind == "float" else "int64") if dtype.itemsize <= 2 else rows
        step = {"prod": paddle.multiply, "min": paddle.minimum, "max": paddle.maximum}.get(op, paddle.add)
        total = wide[0].clone()
        for index in range(1, rows.shape[0]):
            row, combined = wide[index], step(total, wide[index])
            if dtype.kind == "float" and op in ("min", "max"):
                combined = paddle.where(paddle.isnan(total) | paddle.isnan(row), total + row, combined)
            total = combined
        return (total / rows.shape[0] if op == "avg" else total).astype(dtype.name)


LIBRARY = PaddleTensors()
