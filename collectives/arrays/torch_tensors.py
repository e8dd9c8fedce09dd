"""torch's tensors."""

from __future__ import annotations

import functools
import importlib

from dlaunch.collectives.arrays.buffer import DTYPES, HOST, DType
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, FastSpec, Shape, is_broadcast
from dlaunch.collectives.errors import UsageError

torch = importlib.import_module("torch")  # by name, so that type checking needs no torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_REAL_NAMES = {getattr(torch, name, None): name for name, dtype in DTYPES.items() if dtype.kind != "complex"}
# torch can store these, and little more.
_SIGNED = {getattr(torch, f"uint{bits}", None): getattr(torch, f"int{bits}") for bits in (16, 32, 64)}
# Many times as fast as the public way, which builds a Stream.
_raw_cuda_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_gpu_name = functools.cache("gpu:{}".format)


class TorchTensors(ArrayLibrary):
    name, module = "torch", torch

    def plain(self, array: Array) -> Array:
        if array.layout != torch.strided or array.is_nested:
            raise UsageError("only dense tensors can be sent; call to_dense() or to_padded_tensor() first")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UsageError(f"a {type(array).__name__} has no memory of its own; pass the tensor inside it")
        return array.detach()

    def device(self, array: Array) -> str:
        return HOST if array.is_cpu else str(array.device).replace("cuda", "gpu")

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def is_packed(self, array: Array) -> bool:
        return array.is_contiguous() and not array.is_conj() and not array.is_neg()

    def is_writable(self, array: Array) -> bool:
        return not is_broadcast(array.shape, array.stride())

    def packed(self, array: Array) -> Array:
        return array.resolve_conj().resolve_neg().contiguous()

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device.replace("gpu", "cuda"))

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.view(shape)

    def copy(self, source: Array, destination: Array) -> None:
        with torch.inference_mode(destination.is_inference()):
            destination.copy_(source)

    def fill(self, array: Array, value: float) -> None:
        if value == 2**64 - 1:  # torch takes only signed integers
            array, value = array.view(torch.int64), -1
        array.fill_(value)

    def mark_written(self, array: Array) -> None:
        # So that autograd refuses a backward pass through the values that were overwritten.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def stream(self, array: Array) -> int:
        if array.is_cuda:
            return int(_raw_cuda_stream(array.get_device()))
        return int(torch.xpu.current_stream(array.device).sycl_queue)

    def fold(self, rows: Array, op: str) -> Array:
        if signed := _SIGNED.get(rows.dtype):
            # Sums and products wrap alike with either sign; flipping the top bit keeps the order.
            flip = torch.iinfo(signed).min if op in ("min", "max") else 0
            return (self.fold(rows.view(signed) ^ flip, op) ^ flip).view(rows.dtype)
        if op in ("min", "max"):
            return rows.amin(0) if op == "min" else rows.amax(0)
        wide = rows.float() if rows.dtype in (torch.float16, torch.bfloat16) else rows
        total = wide.prod(0) if op == "prod" else wide.sum(0)
        return (total / len(rows) if op == "avg" else total).to(rows.dtype)

    def describe_fast(self, array: Array) -> FastSpec | None:
        if type(array) not in _PLAIN_TYPES or not array.is_cuda or array.layout is not torch.strided:
            return None
        name = _REAL_NAMES.get(array.dtype)
        if name is None or array.is_nested or not array.is_contiguous() or array.is_neg():
            return None
        index = array.get_device()
        return array.data_ptr(), array.numel(), name, _gpu_name(index), _raw_cuda_stream(index)


LIBRARY = TorchTensors()
