"""Why ranks are on the CPU where accelerators were asked for or are present, and what to do about it."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Mapping
from typing import NamedTuple

from dlaunch.collectives.device import requested
from dlaunch.collectives.device.amd import AMD, PCI
from dlaunch.collectives.device.inventory import VENDORS, Inventory, take_inventory
from dlaunch.collectives.environment import read_kernel_file

# With one of these, a torch or Paddle that is built for the CPU may be there only to load the data.
OTHER_FRAMEWORKS = {"jax", "cupy", "tensorflow"}

# By PCI vendor: the maker, and the classes of its accelerators. AMD's 0x0300 may be a processor's graphics.
_MAKERS = {"0x10de": ("NVIDIA", ("0x0300", "0x0302")), "0x1002": ("AMD", ("0x0380", "0x1200"))}
_DEVICE_FILES = {"NVIDIA": "/dev/nvidia[0-9]*", "Kunlunxin": "/dev/xpu[0-9]*"}
_ASK_SLURM = "ask Slurm for GPUs, as with --gpus-per-node"
_INSTALL = "check that the driver and its libraries are installed, and that a container is given the devices"


class Reason(NamedTuple):
    cause: str
    fix: str

    def notice(self, silencer: str) -> str:
        fix = self.fix[:1].upper() + self.fix[1:]
        return f"running on the CPU: {self.cause}. {fix}; {silencer} silences this."


def too_few(found: Inventory, ranks: int, env: Mapping[str, str], fix: str) -> Reason:
    """`fix` says how to start fewer ranks."""
    if (request := requested.request(env)) and request.scheduler == "Slurm":
        fix += ", or ask Slurm for a GPU for each rank"
    return Reason(f"{os.uname().nodename} has {ranks} ranks and {found.summary()}", fix)


def none_visible(found: Inventory, env: Mapping[str, str], kind: str | None = None) -> Reason | None:
    """None on a machine without accelerators, if none were asked for."""
    host, request = os.uname().nodename, requested.request(env)
    in_slurm = "SLURM_JOB_ID" in env
    cause = f"{found.summary(kind)} on {host}"
    if request:
        cause = f"the {request.scheduler} job has GPUs ({request.evidence}), but {cause}"
    if found.problems:
        # A cluster's CPU nodes often boot the image of its GPU nodes, with the driver's libraries.
        return None if in_slurm and not request and not _installed_maker(env) else Reason(cause, "mend that")
    if request and request.scheduler == "Slurm" and (fix := _outside_slurms_gpus(env)):
        return Reason(cause, fix)
    if found.masks and (hidden := take_inventory(_unmasked(env), kind, to_count=True)).vendor:
        names = " and ".join(hidden.vendor.masks_in_force(env))
        fix = _ASK_SLURM if in_slurm and not request else f"correct or unset {names}"
        return Reason(f"{cause}, though it has {len(hidden.devices)}", fix)
    if maker := _installed_maker(env):
        fix = _ASK_SLURM if in_slurm and not request else _INSTALL
        return Reason(f"{cause}, though it has some of {maker}'s", fix)
    return Reason(cause, _INSTALL) if request else None


def wrong_build(framework: str, version: str, maker: str) -> Reason:
    return Reason(f"{framework} {version} cannot use {maker}'s devices", "install a build of it that can")


def _outside_slurms_gpus(env: Mapping[str, str]) -> str:
    if "SLURMD_NODENAME" not in env:
        return "start it on the job's nodes, with srun"
    if "SLURM_STEP_NODELIST" in env and "SLURM_STEP_GPUS" not in env and "SLURM_JOB_GPUS" in env:
        return "ask Slurm for them with --gpus-per-node, since this step was given none"
    return ""


def _unmasked(env: Mapping[str, str]) -> dict[str, str]:
    masks = {name for vendor in VENDORS for name in vendor.masks}
    return {name: value for name, value in env.items() if name not in masks}


def _installed_maker(env: Mapping[str, str]) -> str | None:
    """The kernel knows of hardware that has no driver, or that a container or control group withholds."""
    with contextlib.suppress(OSError):
        for address in os.listdir(PCI):
            maker, classes = _MAKERS.get(read_kernel_file(PCI, address, "vendor"), ("", ()))
            if maker and read_kernel_file(PCI, address, "class").startswith(classes):
                return maker
    if AMD.comes_first(env):  # ROCm is meant, so a Radeon counts too
        return AMD.name
    return next((maker for maker, pattern in _DEVICE_FILES.items() if glob.glob(pattern)), None)
