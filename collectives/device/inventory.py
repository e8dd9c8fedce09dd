"""Which accelerators a process can use, whoever made them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dlaunch.collectives.device.amd import AMD
from dlaunch.collectives.device.intel import INTEL
from dlaunch.collectives.device.nvidia import NVIDIA
from dlaunch.collectives.device.vendor import LISTING_SECONDS, Accelerator, DeviceError, Vendor
from dlaunch.collectives.device.xpu import KUNLUNXIN
from dlaunch.store.retry import BlockingCall

# In order of preference. The last two build their graphics into so many hosts of other cards.
VENDORS: tuple[Vendor, ...] = (NVIDIA, KUNLUNXIN, AMD, INTEL)
_stuck: set[str] = set()  # vendors whose driver never answered, and is not asked again


@dataclass(frozen=True)
class Inventory:
    vendor: Vendor | None  # None when there is no device
    devices: tuple[Accelerator, ...]
    problems: tuple[str, ...]  # of drivers that are installed but failed
    masks: tuple[str, ...]  # NAME=VALUE, of those in force

    def summary(self, kind: str | None = None) -> str:
        """Such as `2 GPUs are visible (CUDA_VISIBLE_DEVICES=0,1)`."""
        kind = self.vendor.kind if self.vendor else kind
        noun, count = kind.upper() if kind else "accelerator", len(self.devices)
        text = f"{count} {noun}s are visible" if count > 1 else f"{count or 'no'} {noun} is visible"
        reasons = "; ".join((*self.masks, *self.problems))
        return f"{text} ({reasons})" if reasons else text


def take_inventory(env: Mapping[str, str], kind: str | None = None, *, to_count: bool = False) -> Inventory:
    """The devices of the first vendor that has any, of this kind if one is given. Creates no context.

    `to_count` spares a host of mixed GPUs the process that finds out which of them has which index.
    """
    vendors = [vendor for vendor in VENDORS if kind in (None, vendor.kind)]
    vendors.sort(key=lambda vendor: not vendor.comes_first(env))
    problems: list[str] = []
    for vendor in vendors:
        try:
            if devices := _visible_in_time(vendor, env, to_count):
                return Inventory(vendor, tuple(devices), tuple(problems), _masks([vendor], env))
        except DeviceError as error:
            problems.append(str(error))
    return Inventory(None, (), tuple(problems), _masks(vendors, env))


def cpu_is_forced(env: Mapping[str, str]) -> bool:
    """Any other value of so common a name is meant for the user's own script."""
    return env.get("DEVICE", "").strip().lower() == "cpu"


def _visible_in_time(vendor: Vendor, env: Mapping[str, str], to_count: bool) -> list[Accelerator]:
    if vendor.name not in _stuck:
        call = BlockingCall(lambda: vendor.counted(env) if to_count else vendor.visible(env))
        if call.wait(LISTING_SECONDS + 1):  # a vendor's own deadline comes first
            return call.result()
    _stuck.add(vendor.name)
    raise DeviceError(f"{vendor.name}'s driver did not list its devices in {LISTING_SECONDS}s")


def _masks(vendors: list[Vendor], env: Mapping[str, str]) -> tuple[str, ...]:
    masks = (mask for vendor in vendors for mask in vendor.masks_in_force(env).items())
    return tuple(dict.fromkeys(map("=".join, masks)))
