"""Paddle's tensors, layers, optimizers and generators."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from dlaunch.collectives.arrays.buffer import DTYPES, HOST, address_of
from dlaunch.collectives.arrays.library import library_named
from dlaunch.state.frameworks.dense import Dense
from dlaunch.state.parts import Bits
from dlaunch.state.values import Examples, Generator, Node, Schedule, Scope, Stateful, Target, Wrapped

paddle = importlib.import_module("paddle")  # by name, so that type checking needs no Paddle


class PaddleTensor(Dense):
    library = "paddle"

    def traits(self) -> dict[str, Node]:
        return super().traits() if self.value.stop_gradient else {**super().traits(), "grad": True}

    def wait(self) -> None:
        if ":" in self.device:  # the host's memory has no stream, pinned or not
            paddle.device.current_stream(self.device).synchronize()

    def _save(self, target: Bits) -> None:
        host = self._library.packed(self._plain)
        if self.device != HOST:
            host = host.pin_memory() if host.place.is_gpu_place() else host.cpu()
        ctypes.memmove(address_of(target), host.data_ptr(), target.nbytes)

    def _load(self, source: Bits) -> None:
        host = self._library.empty(self.shape, self.dtype, HOST)
        ctypes.memmove(host.data_ptr(), address_of(source), source.nbytes)
        self._library.copy(
            host if self.device == HOST else host._copy_to(self._plain.place, True), self._plain
        )


class Layer(Stateful):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        layers = value.sublayers(include_self=True)
        self._replicas = [layer for layer in layers if isinstance(layer, paddle.DataParallel)]

    def replicated_addresses(self, world_size: int, *, is_named: bool) -> Iterable[int]:
        if is_named:
            return _addresses(self.value.parameters())
        return _addresses(
            parameter
            for replica in self._replicas
            if (replica.group.nranks if replica.group else paddle.distributed.get_world_size()) == world_size
            for parameter in replica.parameters()
            if not getattr(parameter, "no_sync", False) and not parameter.is_distributed
        )

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        addresses = _addresses(self.value.parameters())
        is_known = outer is not Scope.OWN or (addresses and replicated.issuperset(addresses))
        return Scope.INTERCHANGEABLE if is_known else Scope.OWN


class Optimizer(Stateful):
    is_optimizer = True

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        # Another's optimizer may divide its state among the ranks.
        if outer is not Scope.OWN or not type(self.value).step.__module__.startswith("paddle.optimizer."):
            return outer
        groups = self.value._parameter_list or ()
        parameters = [
            p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])
        ]
        return Scope.REPLICATED if parameters and replicated.issuperset(_addresses(parameters)) else Scope.OWN


def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    if issubclass(kind, paddle.Tensor):
        return PaddleTensor
    if issubclass(kind, paddle.nn.Layer):
        return Layer
    if issubclass(kind, paddle.optimizer.Optimizer):
        return Optimizer
    return Schedule if issubclass(kind, (paddle.optimizer.lr.LRScheduler, paddle.amp.AmpScaler)) else None


def blank(node: Node, examples: Examples) -> Target:
    device = examples.device("paddle", node.get("device", HOST))
    tensor = library_named("paddle").empty(tuple(node["shape"]), DTYPES[node["dtype"]], device)
    tensor.stop_gradient = not node.get("grad", False)
    return PaddleTensor(tensor)


def global_generators(committed: Collection[str] = ()) -> dict[str, Generator]:
    core = paddle.base.core
    generators = {"paddle": _generator(core.default_cpu_generator())}
    kind, _, index = paddle.get_device().partition(":")
    if kind in ("gpu", "xpu"):
        default = core.default_cuda_generator if kind == "gpu" else core.default_xpu_generator
        generators[f"paddle.{kind}"] = _generator(default(int(index)))
    return generators


def _generator(value: Any) -> Generator:
    def get() -> Any:
        _, seed, offset, engine = value.get_state().__getstate__()
        return {"seed": seed, "offset": offset, "engine": np.frombuffer(bytes(engine), np.uint8)}

    def set_(state: Any) -> None:
        present = value.get_state()
        kind: Any = type(present)
        restored = kind.__new__(kind)
        device = present.__getstate__()[0]
        restored.__setstate__((device, state["seed"], state["offset"], state["engine"].tolist()))
        value.set_state(restored)

    return Generator("paddle.Generator", value, get, set_)


def _addresses(parameters: Iterable[Any]) -> list[int]:
    """Of those that are trained. Batch norm's statistics, which differ between ranks, are parameters too."""
    return [p.data_ptr() for p in parameters if not p.stop_gradient and 0 not in p.shape]
