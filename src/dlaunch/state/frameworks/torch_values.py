"""torch's modules, optimizers and generators, also behind Accelerate's wrappers and torch.compile."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from dlaunch.state.frameworks import torch_tensors
from dlaunch.state.frameworks.ddp import Replica
from dlaunch.state.frameworks.dense import is_subclass
from dlaunch.state.values import Array, Generator, Node, Schedule, Scope, Stateful, Wrapped

torch = importlib.import_module("torch")  # by name, so that type checking needs no torch
blank = torch_tensors.blank
_DDP = torch.nn.parallel.DistributedDataParallel


class Module(Stateful):
    def __init__(self, value: Any) -> None:
        self._replicas = [Replica(module) for module in value.modules() if isinstance(module, _DDP)]
        self._is_known: bool | None = None
        # Without the wrappers' prefixes, the paths are the same on one rank as on many, compiled or not.
        while (inner := value.module if isinstance(value, _DDP) else _uncompiled(value)) is not value:
            value = inner
        super().__init__(value)

    def replicated_addresses(self, world_size: int, *, is_named: bool) -> Iterable[int]:
        if is_named:
            return _addresses(self.value.parameters())
        return _addresses(p for replica in self._replicas for p in replica.replicated_parameters(world_size))

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        if self._is_known is None:  # only a message depends on it, and listing parameters is slow
            parameters = list(self.value.parameters())
            self._is_known = bool(parameters) and replicated.issuperset(_addresses(parameters))
        # Buffers such as batch norm's differ between the ranks, even under DDP.
        return Scope.INTERCHANGEABLE if self._is_known or outer is not Scope.OWN else Scope.OWN

    def extras(self) -> Node:
        return [replica.extras() for replica in self._replicas] or None

    def load_extras(self, extras: Node) -> None:
        for replica, own in zip(self._replicas, extras, strict=False):
            replica.load_extras(own)


class Optimizer(Stateful):
    is_optimizer = True

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        if outer is not Scope.OWN:
            return outer
        # Another's optimizer may divide its state among the ranks, as distributed Muon and Shampoo do.
        if not type(self.value).step.__module__.startswith("torch.optim."):
            return Scope.OWN
        parameters = self._parameters()
        addresses = _addresses(parameters)
        if not replicated.issuperset(addresses):
            return Scope.OWN
        return Scope.REPLICATED if len(addresses) == len(parameters) else Scope.INTERCHANGEABLE

    def parameters(self) -> dict[str, Array]:
        return {f"state/{index}": torch_tensors.wrap(p) for index, p in enumerate(self._parameters())}

    def _parameters(self) -> list[Any]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]


class ZeroOptimizer(Stateful):
    """ZeroRedundancyOptimizer, whose own state_dict needs everything gathered on one rank first."""

    def state_dict(self) -> Any:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self.value.param_groups]
        return {self._share: self.value.optim.state_dict(), "param_groups": groups}

    def load(self, state: Any) -> None:
        self.value.optim.load_state_dict(state[self._share])
        for group, committed in zip(self.value.param_groups, state["param_groups"], strict=True):
            group.update(committed)

    @property
    def _share(self) -> str:
        """As a key, so that the commit does not fit once the parameters are divided differently."""
        return f"share {self.value.rank} of {self.value.world_size}"


def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    if issubclass(kind, torch.Tensor):
        return torch_tensors.TorchTensor if kind in (torch.Tensor, torch.nn.Parameter) else torch_tensors.wrap
    if issubclass(kind, torch.nn.Module):
        return Module
    if issubclass(kind, torch.optim.Optimizer):
        return _optimizer
    if issubclass(kind, torch.Generator):
        return _generator
    is_schedule = issubclass(kind, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)
    return (
        Schedule if is_schedule or is_subclass(kind, "accelerate.scheduler", "AcceleratedScheduler") else None
    )


def global_generators(committed: Collection[str] = ()) -> dict[str, Generator]:
    generators = {"torch": _generator(torch.default_generator)}
    for name in ("cuda", "xpu"):
        module = getattr(torch, name)
        if f"torch.{name}+0" in committed and module.is_available():
            module.init()
        if module.is_initialized():  # asking must not make a context
            # Counted from the rank's own device, which may be another after a restart.
            each, own = module.default_generators, module.current_device()
            generators |= {f"torch.{name}+{n}": _generator(g) for n, g in enumerate(each[own:] + each[:own])}
    return generators


def new_generator(kind: str) -> Generator:
    return _generator(torch.Generator(kind.rpartition(".")[2]))


def _generator(value: Any) -> Generator:
    return Generator(f"torch.Generator.{value.device.type}", value, value.get_state, value.set_state)


def _optimizer(value: Any) -> Stateful:
    while is_subclass(type(value), "accelerate.optimizer", "AcceleratedOptimizer"):
        value = value.optimizer
    is_zero = is_subclass(type(value), "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return ZeroOptimizer(value) if is_zero else Optimizer(value)


def _uncompiled(module: Any) -> Any:
    is_compiled = is_subclass(type(module), "torch._dynamo.eval_frame", "OptimizedModule")
    return module._orig_mod if is_compiled else module


def _addresses(parameters: Iterable[Any]) -> list[int]:
    """Of those that are not sharded."""
    parameter, is_lazy = torch.nn.Parameter, torch.nn.parameter.is_lazy
    return [
        p.data_ptr()
        for p in parameters
        if type(p) is parameter or not (hasattr(p, "placements") or is_lazy(p))
    ]
