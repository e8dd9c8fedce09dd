"""`--device` and `--nproc auto`: what this node's ranks run on, and how many there are."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from dlaunch.collectives.device import cpu_notice
from dlaunch.collectives.device.inventory import Inventory, cpu_is_forced, take_inventory
from dlaunch.launcher import formatting
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class Placement:
    nproc: int
    device: str = "cpu"
    library: str = ""  # the devices' collective library
    reason: cpu_notice.Reason | None = None  # why the ranks are on the CPU, where that may surprise
    leaves_devices: bool = False  # they are, but may reach devices by themselves

    @property
    def notice(self) -> str:
        return self.reason.notice("--device cpu") if self.reason else ""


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
    reason = _too_few(found, nproc, env) if found.devices else cpu_notice.none_visible(found, env, kind)
    if kind:
        fix = reason.fix if reason else "check the driver and the mask"
        raise RequestError(
            f"--device {kind} needs a device for each rank, but {_shortage(nproc, found, kind)}; "
            f"{fix}, or use --device cpu"
        )
    return Placement(nproc, reason=reason, leaves_devices=bool(found.devices or found.problems))


def _too_few(found: Inventory, nproc: int, env: Mapping[str, str]) -> cpu_notice.Reason:
    reason = cpu_notice.too_few(found, nproc, env, f"use --nproc {len(found.devices)}")
    of_job, of_step = (env.get(f"SLURM_{whose}_GPUS", "").count(",") + 1 for whose in ("JOB", "STEP"))
    if "SLURM_STEP_GPUS" in env and of_step < nproc <= of_job:
        return reason._replace(fix=f"give srun --gpus-per-node={nproc}, as its step lacks some of the job's")
    return reason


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
