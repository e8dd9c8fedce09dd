"""torch's tensors and DTensors."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

from dlaunch.collectives.arrays.buffer import DTYPES, HOST, dtype_named
from dlaunch.collectives.reshard.boxes import Span, shape_of, whole
from dlaunch.collectives.reshard.layout import Cut, Mesh, coordinates_of
from dlaunch.state.frameworks.dense import Dense, Sharded, in_order, is_subclass
from dlaunch.state.host_memory import advise_huge_pages
from dlaunch.state.parts import Bits
from dlaunch.state.values import Array, Examples, Node, Sharding, Target

torch = importlib.import_module("torch")  # by name, so that type checking needs no torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_REAL_DTYPES = {
    getattr(torch, name, None): dtype for name, dtype in DTYPES.items() if dtype.kind != "complex"
}


class TorchTensor(Dense):
    library = "torch"

    def __init__(self, value: Any) -> None:
        # A short cut for the usual case, since a commit does this for every tensor.
        if (
            type(value) in _PLAIN_TYPES
            and value.is_cpu
            and value.layout is torch.strided
            and (dtype := _REAL_DTYPES.get(value.dtype))
            and value.is_contiguous()
            and not (value.is_nested or value.is_neg())
        ):
            self.value, self.dtype, self.shape = value, dtype, tuple(value.shape)
            self.address, self._is_packed = value.data_ptr(), True
        elif value.is_meta or torch.nn.parameter.is_lazy(value):
            raise ValueError("it has no values yet; materialise the model before making the State")
        else:
            super().__init__(value)

    def traits(self) -> dict[str, Node]:
        traits = Dense.traits(self)
        return {**traits, "grad": True} if self.value.requires_grad else traits

    def wait(self) -> None:
        if self.device != HOST:
            device = self._plain.device
            getattr(torch, device.type).current_stream(device).synchronize()

    def _strides(self) -> Sequence[int]:
        return tuple(self._plain.stride())

    def _save(self, target: Bits) -> None:
        source = self._plain if self.device == HOST else self._pinned().copy_(self._plain)
        self._over(target).copy_(source)

    def _load(self, source: Bits) -> None:
        host = self._over(source)
        self._library.copy(host if self.device == HOST else self._pinned().copy_(host), self._plain)

    def _over(self, bits: Bits) -> Any:
        return torch.frombuffer(bits, dtype=self._plain.dtype).view(self.shape)

    def _pinned(self) -> Any:
        """torch caches these blocks, so a commit pins little more than its largest tensor, and only once."""
        return torch.empty(self.shape, dtype=self._plain.dtype, device=HOST, pin_memory=True)


class TorchDTensor(Sharded):
    library = "torch"

    def __init__(self, value: Any) -> None:
        self.dtype = dtype_named(str(value.dtype).removeprefix("torch."))
        sharding, piece = _sharding(tuple(value.shape), value.device_mesh, tuple(value.placements)), None
        for box in sharding.own_boxes:
            with torch.no_grad():
                local = value.to_local()
            piece = TorchTensor(local.wait() if hasattr(local, "wait") else local)
            if piece.shape != shape_of(box):
                raise ValueError(
                    f"its piece has shape {piece.shape}, but its placements give {shape_of(box)}"
                )
        super().__init__(value, sharding, piece)


def wrap(value: Any) -> Target:
    is_sharded = is_subclass(type(value), "torch.distributed.tensor", "DTensor")
    return TorchDTensor(value) if is_sharded else TorchTensor(value)


def blank(node: Node, examples: Examples) -> Target:
    shape, parameter = tuple(node["shape"]), examples.like
    if parameter and parameter.sharding and parameter.shape == shape and shape:
        return _blank_dtensor(node, parameter, parameter.value.placements)
    if not node["sharding"] or (parameter and not parameter.sharding):
        local = _empty(node, shape, examples.device("torch", node.get("device", HOST)))
        return TorchTensor(local.requires_grad_(node.get("grad", False)))
    names, placements = node["sharding"]["names"], node["sharding"]["placements"]
    like = [a for a in ([parameter] if parameter else examples.arrays) if isinstance(a, TorchDTensor)]
    like = [a for a in like if a.sharding and a.sharding.traits["names"] == names]
    if len({a.value.device_mesh for a in like}) != 1:
        raise LookupError
    return _blank_dtensor(node, like[0], [_placement(*placement) for placement in placements])


def _empty(node: Node, shape: Sequence[int], device: str) -> Any:
    size, axes = in_order(node, shape)
    dtype = getattr(torch, node["dtype"])
    tensor = torch.empty(size, dtype=dtype, device=device.replace("gpu", "cuda"))
    if device == HOST:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.permute(axes).detach()


def _blank_dtensor(node: Node, like: Array, placements: Sequence[Any]) -> Target:
    shape, mesh = torch.Size(node["shape"]), like.value.device_mesh
    boxes = _sharding(tuple(shape), mesh, tuple(placements)).own_boxes
    local = _empty({"dtype": node["dtype"]}, shape_of(boxes[0]) if boxes else (0,), like.device)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return TorchDTensor(
        torch.distributed.tensor.DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)
    )


@functools.lru_cache(maxsize=1024)
def _sharding(shape: tuple[int, ...], device_mesh: Any, placements: tuple[Any, ...]) -> Sharding:
    mesh = Mesh(device_mesh.mesh.tolist())
    cuts, boxes = _cuts(mesh, placements), {}
    for rank in mesh.ranks:
        box = list(whole(shape))
        for along, axis in cuts:
            box[axis] = _chunk(box[axis], coordinates_of(mesh, rank)[along], mesh.shape[along])
        boxes[rank] = [tuple(box)]
    traits = {
        "names": list(device_mesh.mesh_dim_names or [""] * len(mesh.shape)),
        "placements": [_described(placement) for placement in placements],
    }
    is_partial = any(placement.is_partial() for placement in placements)
    return Sharding(boxes, torch.distributed.get_rank(), shape, is_partial, traits)


def _cuts(mesh: Mesh, placements: tuple[Any, ...]) -> list[Cut]:
    """A strided shard, as FSDP makes over tensor parallelism, divides the pieces of later mesh axes."""
    cuts = [(along, p.dim) for along, p in enumerate(placements) if hasattr(p, "dim")]
    strided = [cut for cut in cuts if hasattr(placements[cut[0]], "split_factor")]
    for along, axis in strided:
        later = math.prod(mesh.shape[other] for other, cut in cuts if other > along and cut == axis)
        if placements[along].split_factor != later:
            raise ValueError(f"with placements {placements} a rank's piece is not one box; redistribute it")
    return [cut for cut in cuts if cut not in strided] + strided[::-1]


def _chunk(span: Span, index: int, parts: int) -> Span:
    """As torch.chunk divides: the last pieces are short, or empty."""
    start, stop = span
    length = -(-(stop - start) // parts)
    return min(stop, start + index * length), min(stop, start + (index + 1) * length)


def _described(placement: Any) -> list[Node]:
    if hasattr(placement, "split_factor"):
        return ["StridedShard"]
    if placement.is_partial():
        return ["Partial", placement.reduce_op]
    return ["Shard", placement.dim] if placement.is_shard() else ["Replicate"]


def _placement(name: str, *arguments: Any) -> Any:
    if name not in ("Shard", "Replicate", "Partial"):
        raise LookupError
    return getattr(torch.distributed.tensor, name)(*arguments)
