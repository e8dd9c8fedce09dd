"""NVIDIA's GPUs: listed by NVML, which needs no context, and driven by the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.device.vendor import (
    Accelerator,
    DeviceError,
    Vendor,
    apply_mask,
    find,
    list_in_subprocess,
    load,
    unique_match,
)

# NVML's reasons for slow clocks. Idling and the power cap are left out: a healthy GPU has those.
THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "overheating", 0x80: "the power brake"}
_MASK, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_SEVERAL_INSTANCES, _MOST_INSTANCES = 570, 64  # the first driver that gives a process more than one

Divided = Mapping[Accelerator, list[Accelerator]]  # the GPUs in MIG mode, and their compute instances
_cuda_answers: dict[tuple[str | None, ...], list[str]] = {}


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
    name, kind, library, masks = "NVIDIA", "gpu", "nccl", (_MASK,)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        return _visible(env, in_order=True)

    def counted(self, env: Mapping[str, str]) -> list[Accelerator]:
        return _visible(env, in_order=False)

    def select(self, index: int) -> None:
        # CUDA's runtime adopts a current primary context, so NCCL and a framework loaded later follow.
        call_driver("cuCtxSetCurrent", _primary_context(index))

    def synchronize(self, index: int) -> None:
        call_driver("cuCtxPushCurrent_v2", _primary_context(index))
        try:
            call_driver("cuCtxSynchronize")
        finally:
            call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _visible(env: Mapping[str, str], *, in_order: bool) -> list[Accelerator]:
    if (mask := env.get(_MASK)) == "":
        return []
    with management(env) as nvml:
        if nvml is None:
            return []
        gpus = _gpus(nvml)
        divided = {gpu: _instances(nvml, gpu) for gpu in gpus if _is_divided(nvml, gpu)}
        several = bool(divided) and _driver_branch(nvml) >= _SEVERAL_INSTANCES
        shown = _by_the_rules(nvml, gpus, divided, mask, several)
    usable = [one for gpu in gpus for one in divided.get(gpu, [gpu])]
    # Only CUDA knows which GPU it takes for the fastest, and how it numbers instances among GPUs.
    is_mixed = len({gpu.name for gpu in gpus}) > 1 and env.get(_ORDER) != "PCI_BUS_ID"
    by_uuid = (mask or "").lstrip().startswith(("GPU-", "MIG-"))
    if (several or (in_order and is_mixed and not divided)) and len(usable) > 1 and not by_uuid:
        with contextlib.suppress(DeviceError):  # a rank will say what is wrong with CUDA
            shown = _by_cuda(usable, env)
    if divided and (mask is None or not _is_of_whole_gpus(mask, gpus, divided)):
        return [replace(one, entry=one.uuid) for one in shown]
    entries = map(str, range(len(shown))) if mask is None else mask.split(",")
    return [replace(one, entry=entry.strip()) for one, entry in zip(shown, entries, strict=False)]


def _gpus(nvml: Any) -> list[Accelerator]:
    """In the order of the bus, in which CUDA numbers GPUs of one model."""
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # A cgroup, such as Slurm's, may deny us a GPU. CUDA does not number those.
        with contextlib.suppress(nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append(_describe(nvml, handle, _pci_address(nvml, handle)))
    return sorted(gpus, key=lambda gpu: gpu.pci_address)


def _by_the_rules(
    nvml: Any, gpus: list[Accelerator], divided: Divided, mask: str | None, several: bool
) -> list[Accelerator]:
    """What CUDA's manuals say that a mask shows."""
    if mask and (mask.lstrip().startswith("MIG-") or (several and mask.lstrip().startswith("GPU-"))):
        entries = mask.split(",")[: None if several else 1]
        named = _up_to_invalid([_named(nvml, gpus, divided, entry.strip()) for entry in entries])
    else:
        named = [gpus[position] for position in apply_mask(mask, [gpu.uuid for gpu in gpus])]
    shown = [one for gpu in named for one in divided.get(gpu, [gpu])]
    instances = [one for one in shown if one not in gpus]
    if not several:  # one instance at most, and then no whole GPU beside it
        return instances[:1] or shown
    firsts: dict[tuple[str, int], Accelerator] = {}  # one compute instance of each GPU instance
    for one in instances:
        firsts.setdefault((one.pci_address, nvml.nvmlDeviceGetGpuInstanceId(one.handle)), one)
    return [one for one in shown if one in gpus or one in list(firsts.values())[:_MOST_INSTANCES]]


def _named(nvml: Any, gpus: list[Accelerator], divided: Divided, entry: str) -> Accelerator | None:
    instances = [(gpu, one) for gpu in divided for one in divided[gpu]]
    if path := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]+)/([0-9]+)", entry):  # the form before driver 470
        matches = (
            one
            for gpu, one in instances
            if gpu.uuid.startswith(path[1])
            and nvml.nvmlDeviceGetGpuInstanceId(one.handle) == int(path[2])
            and nvml.nvmlDeviceGetComputeInstanceId(one.handle) == int(path[3])
        )
        return next(matches, None)
    known = [*gpus, *(one for _, one in instances)]
    position = unique_match(entry, [one.uuid for one in known])
    return None if position is None else known[position]


def _up_to_invalid(named: list[Accelerator | None]) -> list[Accelerator]:
    valid = list(filter(None, itertools.takewhile(bool, named)))
    return valid if len(set(valid)) == len(valid) else []


def _is_of_whole_gpus(mask: str, gpus: list[Accelerator], divided: Divided) -> bool:
    named = [gpus[position] for position in apply_mask(mask, [gpu.uuid for gpu in gpus])]
    return bool(named) and "MIG-" not in mask and divided.keys().isdisjoint(named)


def _by_cuda(usable: list[Accelerator], env: Mapping[str, str]) -> list[Accelerator]:
    question = (env.get(_MASK), env.get(_ORDER), *(one.uuid for one in usable))
    if question not in _cuda_answers:
        driver = find("libcuda.so.1", env) or "libcuda.so.1"
        _cuda_answers[question] = [one.uuid for one in list_in_subprocess(list_devices.cuda, driver, env)]
    known = {one.uuid.partition("-")[2].replace("-", ""): one for one in usable}
    if not known.keys() >= set(_cuda_answers[question]):
        raise DeviceError("CUDA lists a GPU that NVML does not")
    return [known[uuid] for uuid in _cuda_answers[question]]


def _driver_branch(nvml: Any) -> int:
    branch = (ask(nvml, "SystemGetDriverVersion") or "").partition(".")[0]
    return int(branch) if branch.isdecimal() else 0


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
