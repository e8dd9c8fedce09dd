"""`--device` and `--nproc auto`: what this node's ranks run on, and how many there are."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from dlaunch.collectives.device.inventory import Inventory, cpu_is_forced, take_inventory
from dlaunch.launcher import formatting
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class Placement:
    nproc: int
    device: str = "cpu"
    library: str = ""  # the devices' collective library
    notice: str = ""  # why the ranks are on the CPU, where that may surprise


def place(nproc: int | None, device: str, env: Mapping[str, str]) -> Placement:
    """`nproc` is None for auto, and `env` is the ranks' environment."""
    kind = None if device == "auto" else device
    if kind in ("gpu", "xpu") and cpu_is_forced(env):
        raise RequestError(f"--device {kind} contradicts DEVICE=cpu, which forces the CPU; drop one of them")
    if kind == "cpu" or cpu_is_forced(env):
        return Placement(nproc or 1)
    found = take_inventory(env, kind)
    nproc = nproc or len(found.devices) or 1
    if found.vendor and len(found.devices) >= nproc:
        return Placement(nproc, found.vendor.kind, found.vendor.library)
    if kind:
        fix = f"use --nproc {len(found.devices)}" if found.devices else "check the driver and the mask"
        raise RequestError(
            f"--device {kind} needs a device for each rank, but {_shortage(nproc, found, kind)}; "
            f"{fix}, or use --device cpu"
        )
    if not found.devices and not found.problems:
        return Placement(nproc)
    fix = f"--nproc {len(found.devices)} gives each rank a device; " if found.devices else ""
    notice = f"running on the CPU: {_shortage(nproc, found)}. {fix}--device cpu silences this."
    return Placement(nproc, notice=notice)


def mask_for(devices: Sequence[int], kind: str, env: Mapping[str, str]) -> dict[str, str]:
    """The mask that shows the ranks these devices and no others. Empty on a host without accelerators."""
    found = take_inventory(env, kind or None)
    if kind and not found.vendor:
        found = take_inventory(env)
    if not found.vendor:
        return {}
    # The numbers are the host's, as in the mask. A mask of UUIDs leaves only their places to go by.
    choices = {
        int(one.entry) if one.entry.isdecimal() else place: one for place, one in enumerate(found.devices)
    }
    if missing := [number for number in devices if number not in choices]:
        raise RequestError(
            f"there is no device {missing[0]} here: {found.summary()}; "
            f"choose from {','.join(map(str, choices))}"
        )
    return found.vendor.showing([choices[number] for number in devices], env)


def _shortage(nproc: int, found: Inventory, kind: str | None = None) -> str:
    return f"{os.uname().nodename} has {formatting.count(nproc, 'rank')} and {found.summary(kind)}"
