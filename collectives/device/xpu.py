"""The two makes of `xpu`: Paddle's is Kunlunxin's, by libxpurt, and torch's is Intel's, by Level Zero."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Mapping

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.device.vendor import (
    LISTING_SECONDS,
    Accelerator,
    DeviceError,
    Vendor,
    apply_mask,
    find,
    load,
)

_RUNTIME = "libxpurt.so"


class Kunlunxin(Vendor):
    name, kind, library = "Kunlunxin", "xpu", "bkcl"
    masks = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        if (library := _find_runtime(env)) is None:
            return []
        unmasked = {name: value for name, value in env.items() if name not in self.masks}
        found, mask = _list_in_subprocess(list_devices.xpurt, library, unmasked), self.mask(env)
        return [found[place] for place in apply_mask(mask[1] if mask else None, [""] * len(found))]

    def select(self, index: int) -> None:
        call_runtime("xpu_set_device", index)

    def synchronize(self, index: int) -> None:
        self.select(index)
        call_runtime("xpu_wait", None)


def _find_runtime(env: Mapping[str, str]) -> str | None:
    """From Paddle's wheel, so that the process has only one, else from the loader's path."""
    return find(_RUNTIME, env, [os.path.join(folder, "paddle", "libs") for folder in sys.path])


def runtime() -> ctypes.CDLL | None:
    return load(_find_runtime(os.environ) or _RUNTIME)


def call_runtime(function: str, *arguments: object) -> None:
    if (library := runtime()) is None:
        raise DeviceError(f"cannot load {_RUNTIME}; put it and what it needs on LD_LIBRARY_PATH")
    if code := getattr(library, function)(*arguments):
        raise DeviceError(f"Kunlunxin's {function} failed with code {code}")


KUNLUNXIN = Kunlunxin()


class Intel(Vendor):
    """Level Zero has no current device, and all work is in the framework's queues."""

    name, kind, library, masks = "Intel", "xpu", "oneccl", ("ZE_AFFINITY_MASK",)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        # The driver applies the mask: what an entry means depends on how it is told to show tiles.
        loader = find("libze_loader.so.1", env)
        return _list_in_subprocess(list_devices.level_zero, loader, env) if loader else []


INTEL = Intel()


def _list_in_subprocess(
    lister: Callable[[ctypes.CDLL], list[str]], runtime: str, env: Mapping[str, str]
) -> list[Accelerator]:
    """Run one of `list_devices`'s functions in a process of its own."""
    import subprocess

    command = [sys.executable, "-I", "-S", list_devices.__file__, lister.__name__, runtime]
    try:
        result = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=LISTING_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{runtime} did not list its devices in {LISTING_SECONDS}s") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"{runtime} cannot list its devices: {reason or 'it crashed'}")
    lines = result.stdout.decode(errors="replace").splitlines()
    return [
        Accelerator(line.removeprefix(list_devices.MARK))
        for line in lines
        if line.startswith(list_devices.MARK)
    ]
