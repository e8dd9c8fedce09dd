"""What `dlaunch.init()` says where it leaves a rank on the CPU, and no launcher has said why."""

from __future__ import annotations

import os
import sys

from dlaunch.collectives.device import cpu_notice, frameworks, selection
from dlaunch.collectives.device.vendor import CPU, Device
from dlaunch.collectives.environment import CPU_EXPLAINED
from dlaunch.collectives.launcher_env import number_in


def notice(device: Device) -> str:
    """For a rank that has been bound to this device. Empty if there is nothing to say."""
    if selection.is_cpu_wanted() or CPU_EXPLAINED in os.environ:
        return ""
    reason = _without_device() if device == CPU else _without_framework(device)
    return reason.notice("DEVICE=cpu") if reason else ""


def _without_device() -> cpu_notice.Reason | None:
    found = selection.inventory()
    if found.vendor is None:
        return cpu_notice.none_visible(found, os.environ)
    ranks, of_step = selection.local_place()[1], number_in("SLURM_GPUS_ON_NODE") or 0
    is_bound = "SLURMD_TRES_BIND" in os.environ  # then a task sees only some of its step's
    most = max(of_step * is_bound, len(found.devices))
    reason = cpu_notice.too_few(found, ranks, os.environ, f"start at most {most} on each node")
    if most >= ranks:
        return reason._replace(fix="give srun --gpu-bind=single:1 or --gpu-bind=none")
    if len(found.devices) == 1 and found.masks and not is_bound and of_step != 1:
        call = f'dlaunch.device.set("{found.vendor.kind}")'
        return reason._replace(fix=f"{reason.fix}, or call {call} first if each has a mask of its own")
    return reason


def _without_framework(device: Device) -> cpu_notice.Reason | None:
    name = next((name for name in ("torch", "paddle") if sys.modules.get(name)), None)
    vendor = selection.vendor_of(device)
    if name is None or cpu_notice.OTHER_FRAMEWORKS & sys.modules.keys() or frameworks.loaded(vendor, device):
        return None
    reason = cpu_notice.wrong_build(name, getattr(sys.modules[name], "__version__", ""), vendor.name)
    return reason._replace(fix=f"{reason.fix}, and that suits the driver")
