"""Kunlunxin's XPUs, which are Paddle's `xpu`: listed and driven by libxpurt."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Mapping

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.device.vendor import (
    Accelerator,
    DeviceError,
    Vendor,
    apply_mask,
    find,
    list_in_subprocess,
    load,
)

_RUNTIME = "libxpurt.so"
_RUNTIME_NAMES = (f"{_RUNTIME}.2", f"{_RUNTIME}.1", _RUNTIME)  # the first two are the sonames in XRE 5 and 4


class Kunlunxin(Vendor):
    name, kind, library = "Kunlunxin", "xpu", "bkcl"
    masks = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    usual_mask = "XPU_VISIBLE_DEVICES"  # the one that its runtime reads

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        if (library := _find_runtime(env)) is None:
            return []
        unmasked = {name: value for name, value in env.items() if name not in self.masks}
        found, mask = list_in_subprocess(list_devices.xpurt, library, unmasked), self.mask(env)
        return [found[place] for place in apply_mask(mask[1] if mask else None, [""] * len(found))]

    def select(self, index: int) -> None:
        call_runtime("xpu_set_device", index)

    def synchronize(self, index: int) -> None:
        self.select(index)
        call_runtime("xpu_wait", None)


def _find_runtime(env: Mapping[str, str]) -> str | None:
    """From Paddle's wheel, else from the loader's path."""
    in_wheel = (
        os.path.join(folder, "paddle", "libs", name) for folder in sys.path for name in _RUNTIME_NAMES
    )
    on_path = (find(name, env) for name in _RUNTIME_NAMES)
    return next(filter(os.path.isfile, in_wheel), None) or next(filter(None, on_path), None)


@functools.cache
def runtime() -> ctypes.CDLL | None:
    """The one that Paddle and BKCL use, since each copy has a current device of its own.

    Paddle's wheel has a copy under each name. Whichever is loaded first serves all who ask by soname.
    """
    for name in _RUNTIME_NAMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return load(_find_runtime(os.environ) or _RUNTIME)


def call_runtime(function: str, *arguments: object) -> None:
    if (library := runtime()) is None:
        raise DeviceError(f"cannot load {_RUNTIME}; put it and what it needs on LD_LIBRARY_PATH")
    if code := getattr(library, function)(*arguments):
        raise DeviceError(f"Kunlunxin's {function} failed with code {code}")


KUNLUNXIN = Kunlunxin()
