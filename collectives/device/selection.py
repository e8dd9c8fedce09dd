"""This process's device: the one that it set, else the one that its local rank gives it."""

from __future__ import annotations

import functools
import os

from dlaunch.collectives.device import frameworks, requested
from dlaunch.collectives.device.inventory import VENDORS, Inventory, cpu_is_forced, take_inventory
from dlaunch.collectives.device.vendor import CPU, Device, Vendor
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.launcher_env import PADDLE, SRUN, LauncherEnv, find_launcher, number_in

_chosen: Device | None = None


def bind_rank() -> Device:
    """Make `current()` the device of the vendor's runtime and of the loaded frameworks."""
    device = current()
    # A script that was given the CPU, and put Paddle on a device by itself, is left there.
    return device if device == CPU else select(device)


def current() -> Device:
    if _chosen:
        return _chosen
    if is_cpu_wanted():
        return CPU
    if job := _job():
        return own(job.device)
    found = inventory()
    if found.vendor is None:
        return CPU
    enough = len(found.devices) >= local_place()[1] or _assigned(found.vendor.kind) is not None
    return own(found.vendor.kind) if enough else CPU


def is_cpu_wanted() -> bool:
    """Whether the script or its user asked for it, or dlaunch's launcher has accounted for it."""
    job = _job()
    return _chosen == CPU or cpu_is_forced(os.environ) or bool(job and job.device == "cpu")


def local_place() -> tuple[int, int]:
    """The local rank and size, under any launcher."""
    env = _env()
    return (env and env.local) or (number_in("LOCAL_RANK") or 0, number_in("LOCAL_WORLD_SIZE") or 1)


def own(kind: str) -> Device:
    """The device of this kind that goes with the local rank."""
    index = _assigned(kind)
    if len(inventory(kind).devices) == 1:
        index = 0  # scripts and wrappers often narrow the mask to the rank's own device
    device = Device(kind, local_place()[0] if index is None else index)
    vendor_of(device)
    return device


def select(device: Device) -> Device:
    global _chosen
    if device == CPU:
        frameworks.select_cpu()
    elif cpu_is_forced(os.environ):
        raise UsageError(f"cannot use {device}: DEVICE=cpu forces the CPU; unset it")
    else:
        vendor = vendor_of(device)
        vendor.select(device.index)
        for framework in frameworks.loaded(vendor, device):
            framework.select()
    _chosen = device
    return device


def library(device: str) -> str | None:
    """The collective library for a device: "nccl", "rccl", "oneccl" or "bkcl", and None for the CPU."""
    return None if device == CPU else vendor_of(Device(device)).library


def vendor_of(device: Device) -> Vendor:
    found = inventory(device.kind)
    if found.vendor is None or device.index >= len(found.devices):
        raise UsageError(f"cannot use {device}: {found.summary(device.kind)}")
    return found.vendor


def inventory(kind: str | None = None) -> Inventory:
    return _inventory(kind, tuple(os.environ.get(name) for vendor in VENDORS for name in vendor.masks))


@functools.cache
def _inventory(kind: str | None, _masks: tuple[str | None, ...]) -> Inventory:
    return take_inventory(os.environ, kind, to_count=True)


def _env() -> LauncherEnv | None:
    try:
        return find_launcher()
    except UsageError:  # init() reports that; choosing a device needs no world
        return None


def _job() -> JobEnvironment | None:
    return None if _env() else JobEnvironment.current()


def _assigned(kind: str) -> int | None:
    """The device that another launcher chose for this rank, if it chose one."""
    env = _env()
    if env and env.launcher is PADDLE:
        first = os.environ.get(f"FLAGS_selected_{kind}s", "").partition(",")[0]
        return int(first) if first.isdecimal() else None
    if env and env.launcher is SRUN:
        found, tasks = inventory(kind), local_place()[1]
        if requested.are_tasks_own(len(found.devices), tasks, os.environ, is_masked=bool(found.masks)):
            return 0
    return None
