"""NVIDIA's GPUs: listed by NVML, which needs no context, and driven by the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dlaunch.collectives.device.vendor import (
    Accelerator,
    DeviceError,
    Vendor,
    apply_mask,
    find,
    load,
    unique_match,
)

# NVML's reasons for slow clocks. Idling and the power cap are left out: a healthy GPU has those.
THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "overheating", 0x80: "the power brake"}


@contextlib.contextmanager
def management(env: Mapping[str, str] = os.environ) -> Iterator[Any]:
    """The initialised `pynvml` module, or None without a driver. Its errors become DeviceError.

    The handles of the devices that are listed within this block are good until it ends.
    """
    if (library := find("libnvidia-ml.so.1", env)) is None:
        yield None
        return
    load(library)  # pynvml asks for it by name, and then gets this one
    try:
        import pynvml
    except ImportError:
        raise DeviceError("NVIDIA's GPUs cannot be counted: pip install nvidia-ml-py") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVIDIA's driver answers: {error}; see what nvidia-smi says") from None


def ask(nvml: Any, question: str, *arguments: object) -> Any:
    """None if this GPU, driver or binding cannot tell."""
    try:
        return getattr(nvml, f"nvml{question}")(*arguments)
    except (
        AttributeError,
        getattr(nvml, "NVMLLibraryMismatchError", AttributeError),  # the binding is newer than the driver
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_NoPermission,
        nvml.NVMLError_InvalidArgument,  # what a MIG instance says to a question for a whole GPU
    ):
        return None


def throttle_reasons(nvml: Any, handle: object) -> int | None:
    reasons: int | None = ask(nvml, "DeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:  # its name before driver 535
        reasons = ask(nvml, "DeviceGetCurrentClocksThrottleReasons", handle)
    return reasons


class Nvidia(Vendor):
    name, kind, library, masks = "NVIDIA", "gpu", "nccl", ("CUDA_VISIBLE_DEVICES",)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        mask = env.get(self.masks[0])
        if mask == "":
            return []
        with management(env) as nvml:
            return _visible(nvml, mask) if nvml else []

    def select(self, index: int) -> None:
        # CUDA's runtime adopts a current primary context, so NCCL and a framework loaded later follow.
        call_driver("cuCtxSetCurrent", _primary_context(index))

    def synchronize(self, index: int) -> None:
        call_driver("cuCtxPushCurrent_v2", _primary_context(index))
        try:
            call_driver("cuCtxSynchronize")
        finally:
            call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _visible(nvml: Any, mask: str | None) -> list[Accelerator]:
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # A cgroup, such as Slurm's, may deny us a GPU. CUDA does not number those.
        with contextlib.suppress(nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append(_describe(nvml, handle, _pci_address(nvml, handle)))
    if mask and mask.lstrip().startswith("MIG-"):
        return _named_instance(nvml, gpus, mask.split(",")[0].strip())
    shown = [gpus[position] for position in apply_mask(mask, [gpu.uuid for gpu in gpus])]
    divided = [gpu for gpu in shown if _is_divided(nvml, gpu)]
    # CUDA gives a process one MIG instance at most, and then no whole GPU beside it.
    instances = [instance for gpu in divided for instance in _instances(nvml, gpu)]
    return instances[:1] or [gpu for gpu in shown if gpu not in divided]


def _named_instance(nvml: Any, gpus: list[Accelerator], entry: str) -> list[Accelerator]:
    instances = [(gpu, one) for gpu in gpus if _is_divided(nvml, gpu) for one in _instances(nvml, gpu)]
    if path := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]+)/([0-9]+)", entry):  # the form before driver 470
        return [
            one
            for gpu, one in instances
            if gpu.uuid.startswith(path[1])
            and nvml.nvmlDeviceGetGpuInstanceId(one.handle) == int(path[2])
            and nvml.nvmlDeviceGetComputeInstanceId(one.handle) == int(path[3])
        ][:1]
    position = unique_match(entry, [one.uuid for _, one in instances])
    return [] if position is None else [instances[position][1]]


def _is_divided(nvml: Any, gpu: Accelerator) -> bool:
    try:
        return bool(nvml.nvmlDeviceGetMigMode(gpu.handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return False


def _instances(nvml: Any, gpu: Accelerator) -> list[Accelerator]:
    found = []
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu.handle)):
        with contextlib.suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, slot)
            found.append(_describe(nvml, handle, gpu.pci_address))
    return found


def _describe(nvml: Any, handle: Any, pci_address: str) -> Accelerator:
    return Accelerator(nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle), pci_address, handle)


def _pci_address(nvml: Any, handle: Any) -> str:
    if (pci := ask(nvml, "DeviceGetPciInfo", handle)) is None:
        return ""
    return f"{pci.domain:04x}:{os.fsdecode(pci.busId).partition(':')[2].lower()}"  # NVML's domain is longer


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that every library in the process shares. It is held until the process ends."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call_driver("cuInit", 0)
    call_driver("cuDeviceGet", ctypes.byref(device), index)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def call_driver(function: str, *arguments: object) -> None:
    driver = load("libcuda.so.1")
    if driver is None:
        raise DeviceError(
            "there is a GPU, but libcuda.so.1 cannot be loaded; put the driver's folder on LD_LIBRARY_PATH, "
            "or set DEVICE=cpu"
        )
    if code := getattr(driver, function)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(code, ctypes.byref(text))
        raise DeviceError(f"CUDA's {function} failed: {(text.value or b'unknown error').decode()} ({code})")


NVIDIA = Nvidia()
