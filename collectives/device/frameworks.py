"""The device calls of torch, Paddle and CuPy. A framework is used only if the script has imported it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import Any

from dlaunch.collectives.device.amd import AMD
from dlaunch.collectives.device.intel import INTEL
from dlaunch.collectives.device.nvidia import NVIDIA
from dlaunch.collectives.device.vendor import Device, Vendor
from dlaunch.collectives.device.xpu import KUNLUNXIN


class Framework(ABC):
    """One framework's view of one device."""

    types: tuple[tuple[Vendor, str], ...] = ()  # its name for each vendor's devices

    def __init__(self, module: Any, vendor: Vendor, device: Device) -> None:
        self._module, self._vendor, self._device = module, vendor, device
        self._type = dict(self.types).get(vendor, "")

    @abstractmethod
    def supported(self) -> bool:
        """Whether this build can use the device. The other methods are called only if so."""

    @abstractmethod
    def select(self) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def empty_cache(self) -> None: ...

    @abstractmethod
    def generator(self, seed: int) -> Any: ...


class Torch(Framework):
    types = (NVIDIA, "cuda"), (AMD, "cuda"), (INTEL, "xpu")

    @property
    def _api(self) -> Any:
        return getattr(self._module, self._type, None)

    def supported(self) -> bool:
        if self._type == "cuda":  # as both makers' builds call their GPUs
            other = self._module.version.cuda if self._vendor is AMD else self._module.version.hip
            if other:
                return False
        return bool(self._api and self._api.is_available())

    def select(self) -> None:
        self._api.set_device(self._device.index)

    def synchronize(self) -> None:
        self._api.synchronize(self._device.index)

    def empty_cache(self) -> None:
        self._api.empty_cache()

    def generator(self, seed: int) -> Any:
        return self._module.Generator(device=f"{self._type}:{self._device.index}").manual_seed(seed)


class Paddle(Framework):
    types = (NVIDIA, "cuda"), (AMD, "cuda"), (KUNLUNXIN, "xpu")

    def supported(self) -> bool:
        if self._type == "cuda" and self._module.is_compiled_with_rocm() != (self._vendor is AMD):
            return False  # its ROCm build says that it has CUDA too
        return bool(self._type and getattr(self._module, f"is_compiled_with_{self._type}")())

    def select(self) -> None:
        self._module.set_device(str(self._device))

    def synchronize(self) -> None:
        self._module.device.synchronize(str(self._device))

    def empty_cache(self) -> None:
        getattr(self._module.device, self._type).empty_cache()

    def generator(self, seed: int) -> Any:
        # Paddle's operators draw only from the device's one generator.
        default = getattr(self._module.base.core, f"default_{self._type}_generator")
        return default(self._device.index).manual_seed(seed)


class CuPy(Framework):
    def supported(self) -> bool:
        return self._vendor is (AMD if self._module.cuda.runtime.is_hip else NVIDIA)

    def select(self) -> None:
        self._module.cuda.Device(self._device.index).use()

    def synchronize(self) -> None:
        self._module.cuda.Device(self._device.index).synchronize()

    def empty_cache(self) -> None:
        with self._module.cuda.Device(self._device.index):
            self._module.get_default_memory_pool().free_all_blocks()

    def generator(self, seed: int) -> Any:
        with self._module.cuda.Device(self._device.index):
            return self._module.random.default_rng(seed)


_FRAMEWORKS: dict[str, type[Framework]] = {"torch": Torch, "paddle": Paddle, "cupy": CuPy}


def loaded(vendor: Vendor, device: Device) -> list[Framework]:
    """The imported frameworks that can use the device."""
    present = ((kind, sys.modules.get(name)) for name, kind in _FRAMEWORKS.items())
    views = [kind(module, vendor, device) for kind, module in present if module]
    return [view for view in views if view.supported()]


def synchronize(vendor: Vendor, device: Device) -> None:
    for framework in loaded(vendor, device):
        framework.synchronize()
    vendor.synchronize(device.index)


def select_cpu() -> None:
    """Only Paddle puts new tensors on an accelerator without being asked."""
    if paddle := sys.modules.get("paddle"):
        paddle.set_device("cpu")
