"""What dlaunch needs to know of one make of accelerator."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlaunch.collectives.device import census
from dlaunch.store.errors import DlaunchError

CENSUS_SECONDS = 60


class DeviceError(DlaunchError, RuntimeError):
    """A vendor's driver is installed, but failed."""


@dataclass(frozen=True)
class Accelerator:
    """One visible device. Its place in its vendor's list is its index."""

    name: str
    uuid: str = ""
    handle: Any = field(default=None, compare=False)  # NVML's, good within `nvidia.management()`


class Vendor(ABC):
    name: str
    kind: str  # "gpu" or "xpu"
    library: str  # of collectives
    masks: tuple[str, ...]  # the variables that hide devices; the first that is set counts

    @abstractmethod
    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        """What a process with this environment can use. Creates no context, and is safe before a fork."""

    @abstractmethod
    def select(self, index: int) -> None:
        """Make the device this thread's, for the vendor's own libraries."""

    @abstractmethod
    def synchronize(self, index: int) -> None:
        """Wait for the device's work, as far as the vendor's runtime knows of it."""

    def mask(self, env: Mapping[str, str]) -> tuple[str, str] | None:
        return next(((name, env[name]) for name in self.masks if name in env), None)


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


def listed_apart(
    lister: Callable[[ctypes.CDLL], list[str]], runtime: str, env: Mapping[str, str]
) -> list[Accelerator]:
    """Run one of `census`'s functions in a process of its own."""
    import subprocess

    command = [sys.executable, "-I", "-S", census.__file__, lister.__name__, runtime]
    try:
        result = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=CENSUS_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{runtime} did not list its devices in {CENSUS_SECONDS}s") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"{runtime} cannot list its devices: {reason or 'it crashed'}")
    lines = result.stdout.decode(errors="replace").splitlines()
    return [Accelerator(line.removeprefix(census.MARK)) for line in lines if line.startswith(census.MARK)]
