"""The functions of `dlaunch.device`."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

from dlaunch.collectives.device import frameworks, selection
from dlaunch.collectives.device.inventory import cpu_is_forced
from dlaunch.collectives.device.vendor import CPU, Device
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.errors import UsageError


def count() -> int:
    """How many accelerators are visible: 0 without any, or under DEVICE=cpu. Creates no context."""
    return 0 if cpu_is_forced(os.environ) else len(selection.inventory(_kind()).devices)


def current() -> Device:
    """The device that was set, else the one that goes with the local rank. Creates no context."""
    return selection.current()


def set(device: object) -> Device:
    """Use this device, here and in the loaded frameworks.

    It is a name such as "cpu", "gpu:1", "cuda:1" or "xpu:0"; "gpu" or "xpu", for the local rank's; an
    accelerator's index; or a torch.device.
    """
    if isinstance(device, int) and not isinstance(device, bool):
        found = selection.inventory(_kind())
        if found.vendor is None:
            raise UsageError(f"cannot use device {device}: {found.summary()}")
        return selection.select(Device(found.vendor.kind, device))
    kind = {"gpu": "gpu", "cuda": "gpu", "xpu": "xpu"}.get(str(device))
    return selection.select(selection.own(kind) if kind else Device(str(device)))


def synchronize() -> None:
    """Wait until the current device has done all the work that it was given."""
    if (device := current()) != CPU:
        frameworks.synchronize(selection.vendor_of(device), device)


def empty_cache() -> None:
    """Have the loaded frameworks give back the device memory that they hold but do not use."""
    if (device := current()) != CPU:
        for framework in _frameworks(device):
            framework.empty_cache()


def generator(seed: int | Sequence[int] | None) -> Any:
    """A seeded random generator: NumPy's on the CPU, and the loaded framework's on a device.

    A list of ints, such as [seed, rank, epoch], is mixed into one seed. None gives None, and so does, with
    a warning, a device that no loaded framework can use.
    """
    if seed is None:
        return None
    number = _one_seed(seed)
    if (device := current()) == CPU:
        import numpy as np

        return np.random.default_rng(number)
    if usable := _frameworks(device):
        return usable[0].generator(number)
    warnings.warn(
        f"no generator for {device}: first import a build of torch, Paddle or CuPy that can use it",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _one_seed(seed: Any) -> int:
    mixed = isinstance(seed, (list, tuple))
    try:
        parts = [operator.index(part) for part in (seed if mixed else [seed])]
    except TypeError:
        parts = []
    if not parts or not (mixed or 0 <= parts[0] < 2**64):
        raise UsageError(f"a seed is an int from 0 to 2**64 - 1, a list of ints or None, not {seed!r}")
    if not mixed:
        return parts[0]
    import hashlib

    # Not NumPy's SeedSequence, to which [7] and [7, 0] are the same. 63 bits suit every framework.
    return int.from_bytes(hashlib.sha256(",".join(map(hex, parts)).encode()).digest()[:8], "big") >> 1


def _kind() -> str | None:
    """On a node with two kinds of accelerator, the one that the job was given."""
    job = JobEnvironment.current()
    return job.device if job and job.device != "cpu" else None


def _frameworks(device: Device) -> list[frameworks.Framework]:
    return frameworks.loaded(selection.vendor_of(device), device)
