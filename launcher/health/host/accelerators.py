"""The devices: how many there are and, where the driver tells, how they fare."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dlaunch.collectives.device import amd, nvidia
from dlaunch.collectives.device.inventory import take_inventory
from dlaunch.collectives.device.vendor import Accelerator, DeviceError
from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.checks import CheckResult, Setting

_UNCORRECTED, _SINCE_RESET = 1, 0
_HELD_SHARE, _HELD_BYTES = 0.1, 1 << 30  # the driver and a desktop take less
_DRIVER_FIX = (
    "if that names no fix, see what the vendor's tool (nvidia-smi, amd-smi, xpu-smi) and `dmesg -T` say; "
    "reload the driver, or reboot"
)


def accelerators(setting: Setting) -> CheckResult:
    kind = None if setting.device == "cpu" else setting.device
    found = take_inventory(os.environ, kind)
    if not found.devices and found.problems:
        # A laptop may have the driver's library and no use for it. A lost GPU is another matter.
        is_lost = any("is lost" in problem for problem in found.problems)
        return CheckResult("fail" if kind or is_lost else "warn", found.summary(kind), _DRIVER_FIX)
    if kind and len(found.devices) < setting.nproc:
        fix = f"use --nproc {len(found.devices)}" if found.devices else "use --device cpu"
        detail = f"{found.summary(kind)} for {formatting.count(setting.nproc, 'rank')}"
        return CheckResult("fail", detail, f"check the driver and the mask, or {fix}")
    if found.vendor is None:
        return CheckResult("skip", found.summary())
    names = Counter(device.name for device in found.devices)
    listing = ", ".join(f"{count} x {name}" for name, count in names.items())
    versions = {"accelerator": ", ".join(sorted(names))}
    count = setting.nproc if kind else None
    if found.vendor is amd.AMD:
        driver = read_kernel_file("/sys/module/amdgpu/version")  # the kernel's own has none
        return _inspect(found.devices[:count], _amd_findings, ("AMD", driver), listing, versions)
    if found.vendor is not nvidia.NVIDIA:
        return CheckResult(
            "ok", f"{listing}; their runtime tells nothing of errors or load", versions=versions
        )
    try:
        with nvidia.management() as nvml:
            return _inspect(
                nvidia.NVIDIA.visible(os.environ)[:count],
                lambda gpu: (*_errors(nvml, gpu), *_throttling(nvml, gpu), *_held_memory(nvml, gpu)),
                ("NVIDIA", nvidia.ask(nvml, "SystemGetDriverVersion")),
                listing,
                versions,
            )
    except DeviceError as error:
        return CheckResult("fail", str(error), _DRIVER_FIX, versions)


def _inspect(
    gpus: Sequence[Accelerator],
    findings: Callable[[Accelerator], Iterable[CheckResult]],
    driver: tuple[str, str | None],
    listing: str,
    versions: dict[str, str],
) -> CheckResult:
    maker, version = driver
    if version:
        versions, listing = {**versions, f"{maker} driver": version}, f"{listing}, driver {version}"
    results = [
        CheckResult(one.status, one.detail if one.status == "skip" else f"gpu:{index} {one.detail}", one.fix)
        for index, gpu in enumerate(gpus)
        for one in findings(gpu)
    ]
    troubles = sorted((one for one in results if one.fix), key=lambda one: one.status != "fail")
    if troubles:
        fix = "; ".join(dict.fromkeys(str(one.fix) for one in troubles))
        return CheckResult(troubles[0].status, "; ".join(one.detail for one in troubles), fix, versions)
    untold = ", ".join(dict.fromkeys(one.detail for one in results))
    return CheckResult(
        "ok", listing + (untold and f"; the driver does not report {untold}"), versions=versions
    )


def _errors(nvml: Any, gpu: Accelerator) -> Iterator[CheckResult]:
    reset = f"sudo nvidia-smi --gpu-reset -i {gpu.uuid}, and replace it if this comes back"
    errors = nvidia.ask(nvml, "DeviceGetTotalEccErrors", gpu.handle, _UNCORRECTED, _SINCE_RESET)
    if errors is None:
        yield CheckResult("skip", "ECC errors")
    elif errors:
        yield CheckResult("fail", f"has {formatting.count(errors, 'uncorrected ECC error')}", reset)
    *_, pending, failed = nvidia.ask(nvml, "DeviceGetRemappedRows", gpu.handle) or (False, False)
    if failed:
        yield CheckResult("fail", "has faulty memory that it cannot remap", f"replace {gpu.uuid}")
    elif pending:
        yield CheckResult("warn", "has faulty memory that a reset would remap", reset)


def _throttling(nvml: Any, gpu: Accelerator) -> Iterator[CheckResult]:
    reasons = nvidia.throttle_reasons(nvml, gpu.handle)
    if reasons is None:
        yield CheckResult("skip", "throttling")
    elif causes := [cause for bit, cause in nvidia.THROTTLES.items() if reasons & bit]:
        fix = f"check its cooling and power: nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER -i {gpu.uuid}"
        yield CheckResult("warn", f"is throttled by {' and '.join(causes)}", fix)


def _held_memory(nvml: Any, gpu: Accelerator) -> Iterator[CheckResult]:
    memory = nvidia.ask(nvml, "DeviceGetMemoryInfo", gpu.handle)
    if memory is None:
        yield CheckResult("skip", "memory in use")
    elif _is_held(memory.used, memory.total):
        holders = nvidia.ask(nvml, "DeviceGetComputeRunningProcesses", gpu.handle) or ()
        fix = "end them (nvidia-smi lists them), or choose other GPUs with CUDA_VISIBLE_DEVICES"
        yield CheckResult("warn", _holding(memory.used, memory.total, [one.pid for one in holders]), fix)


def _amd_findings(gpu: Accelerator) -> Iterator[CheckResult]:
    counts = re.search(
        r"^ue: ([0-9]+)", read_kernel_file(amd.PCI, gpu.pci_address, "ras/umc_err_count"), re.MULTILINE
    )
    if counts is None:
        yield CheckResult("skip", "ECC errors")
    elif errors := int(counts[1]):
        fix = f"sudo amd-smi reset --gpureset --gpu {gpu.pci_address}, and replace it if this comes back"
        yield CheckResult("fail", f"has {formatting.count(errors, 'uncorrected ECC error')}", fix)
    yield CheckResult("skip", "throttling")
    used, total = (amd.figure(gpu, f"mem_info_vram_{which}") for which in ("used", "total"))
    if used is None or total is None:
        yield CheckResult("skip", "memory in use")
    elif _is_held(used, total):
        fix = "end them (amd-smi process lists them), or choose other GPUs with HIP_VISIBLE_DEVICES"
        yield CheckResult("warn", _holding(used, total, list(amd.memory_by_process(gpu))), fix)


def _is_held(used: int, total: int) -> bool:
    return used > max(_HELD_SHARE * total, _HELD_BYTES)


def _holding(used: int, total: int, pids: Sequence[int]) -> str:
    """In a container `pids` may be empty, or hold the host's numbers."""
    detail = f"has {formatting.size(used)} of {formatting.size(total)} held by other processes"
    return detail + (f" (pid {formatting.some(list(map(str, pids)))})" if pids else "")
