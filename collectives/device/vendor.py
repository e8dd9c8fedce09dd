"""A device's name, and what dlaunch needs to know of one make of accelerator."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.errors import UsageError
from dlaunch.store.errors import DlaunchError

LISTING_SECONDS = 60


class Device(str):
    """`cpu`, `gpu:1` or `xpu:0`. It is that string, so it goes wherever a framework takes one."""

    kind: str
    index: int  # type: ignore[assignment]  # among the visible devices; 0 for the CPU

    def __new__(cls, name: str, index: int | None = None) -> Device:
        """`Device("gpu:1")` or `Device("gpu", 1)`. torch's `cuda:1` is `gpu:1`."""
        text = str(name) if index is None or name == "cpu" else f"{name}:{index}"
        match = re.fullmatch(r"cpu|(gpu|cuda|xpu):([0-9]{1,9})", text)
        if not match:
            raise UsageError(f"expected a device such as 'cpu', 'gpu:1' or 'xpu:0', not {text!r}")
        kind, number = (match[1] or "cpu").replace("cuda", "gpu"), int(match[2] or 0)
        device = super().__new__(cls, kind if kind == "cpu" else f"{kind}:{number}")
        device.kind, device.index = kind, number
        return device


CPU = Device("cpu")


class DeviceError(DlaunchError, RuntimeError):
    """A vendor's driver is installed, but failed."""


@dataclass(frozen=True)
class Accelerator:
    """One visible device. Its place in its vendor's list is its index."""

    name: str
    uuid: str = ""
    pci_address: str = ""  # as under /sys/bus/pci/devices, such as 0000:3b:00.0; empty if unknown
    # NVML's, good within `nvidia.management()`; AMD's render node
    handle: Any = field(default=None, compare=False)
    number: int = 0  # the same under any mask. It tells apart devices without a UUID of their own.
    is_integrated: bool = False
    entry: str = field(default="", compare=False)  # what stands for it in a narrower mask


class Vendor(ABC):
    name: str
    kind: str  # "gpu" or "xpu"
    library: str  # of collectives
    masks: tuple[str, ...]  # the variables that hide devices
    usual_mask = ""  # the one to set where none is, if that is not the first

    @abstractmethod
    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        """What a process with this environment can use. Creates no context, and is safe before a fork."""

    def counted(self, env: Mapping[str, str]) -> list[Accelerator]:
        """As many as are visible, though maybe not the same ones, where that is quicker."""
        return self.visible(env)

    def comes_first(self, env: Mapping[str, str]) -> bool:
        """Whether the ranks' framework is known to be built for this vendor."""
        return False

    def select(self, index: int) -> None:  # noqa: B027 (optional)
        """Make the device this thread's, for the vendor's own libraries."""

    def synchronize(self, index: int) -> None:  # noqa: B027 (optional)
        """Wait for the device's work, as far as the vendor's runtime knows of it."""

    def mask(self, env: Mapping[str, str]) -> tuple[str, str] | None:
        return next(((name, env[name]) for name in self.masks if name in env), None)

    def masks_in_force(self, env: Mapping[str, str]) -> dict[str, str]:
        """For most vendors, the first that is set."""
        return dict([mask]) if (mask := self.mask(env)) else {}

    def showing(self, devices: Sequence[Accelerator], env: Mapping[str, str]) -> dict[str, str]:
        """The variables that leave only these of the devices that are visible in `env`."""
        name = next(iter(self.masks_in_force(env)), self.usual_mask or self.masks[0])
        return {name: ",".join(device.entry for device in devices)}


@functools.cache
def load(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None


def find(name: str, env: Mapping[str, str], first: Sequence[str] = ()) -> str | None:
    """A library as a process with this environment would find it, after the folders `first`.

    Our own loader read its path when we started: before --env, or the variables that came over ssh.
    """
    folders = [*first, *filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))]
    paths = (os.path.join(folder, name) for folder in folders)
    return next(filter(os.path.isfile, paths), None) or (name if load(name) else None)


def list_in_subprocess(
    lister: Callable[[ctypes.CDLL], list[list_devices.Found]], runtime: str, env: Mapping[str, str]
) -> list[Accelerator]:
    """Run one of `list_devices`'s functions in a process of its own."""
    import json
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
        Accelerator(**json.loads(line.removeprefix(list_devices.MARK)))
        for line in lines
        if line.startswith(list_devices.MARK)
    ]


def apply_mask(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """The indices in `uuids` of the devices that a mask such as CUDA_VISIBLE_DEVICES shows, in its order.

    An entry is an index, or a UUID or a prefix of just one. The list ends before an entry that names no
    device, or is of another form than the first. Naming a device twice hides them all.
    """
    if mask is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in mask.split(",")]
    by_uuid = entries[0].startswith("GPU-")
    shown: list[int] = []
    for entry in entries:
        position = unique_match(entry, uuids) if by_uuid else _index(entry, len(uuids))
        if position is None:
            break
        if position in shown:
            return []
        shown.append(position)
    return shown


def unique_match(prefix: str, uuids: Sequence[str]) -> int | None:
    matches = [position for position, uuid in enumerate(uuids) if uuid.lower().startswith(prefix.lower())]
    return matches[0] if len(matches) == 1 and prefix.partition("-")[2] else None


def _index(entry: str, count: int) -> int | None:
    digits = re.match(r"\+?[0-9]{1,9}", entry)  # as strtoul, which passes over what follows the number
    return int(digits[0]) if digits and int(digits[0]) < count else None
