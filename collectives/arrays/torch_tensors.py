"""torch's tensors."""

from __future__ import annotations

import importlib

from dlaunch.collectives.arrays.buffer import DType, dtype_named
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape
from dlaunch.collectives.errors import UsageError

torch = importlib.import_module("torch")  # by name, so that type checking needs no torch


class TorchTensors(ArrayLibrary):
    name = "torch"

    def plain(self, array: Array) -> Array:
        if array.layout != torch.strided or array.is_nested:
            raise UsageError("only dense tensors can be sent; call to_dense() or to_padded_tensor() first")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UsageError(f"a {type(array).__name__} has no memory of its own; pass the tensor inside it")
        return array.detach()

    def dtype(self, array: Array) -> DType:
        return dtype_named(str(array.dtype).removeprefix("torch."))

    def device(self, array: Array) -> str:
        return str(array.device)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def is_packed(self, array: Array) -> bool:
        return array.is_contiguous() and not array.is_conj() and not array.is_neg()

    def is_writable(self, array: Array) -> bool:
        strides = zip(array.shape, array.stride(), strict=True)
        return not array.numel() or all(stride or length == 1 for length, stride in strides)

    def packed(self, array: Array) -> Array:
        return array.resolve_conj().resolve_neg().contiguous()

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return array.movedim(source, destination)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.view(shape)

    def copy(self, source: Array, destination: Array) -> None:
        with torch.inference_mode(destination.is_inference()):
            destination.copy_(source)

    def note_written(self, array: Array) -> None:
        # So that autograd refuses a backward pass through the values that were overwritten.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


LIBRARY = TorchTensors()
