"""Intel's GPUs, which are torch's `xpu`: listed by Level Zero, and filtered as SYCL filters them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.device.vendor import Accelerator, DeviceError, Vendor, find, list_in_subprocess

_MASK, _SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
_DEVICE = r"(?:[a-z]+|\*|[0-9]{1,9})(?:\.(?:\*|[0-9]{1,9})){0,2}"
_TERM = rf"(!?)(\w+|\*):({_DEVICE}(?:,{_DEVICE})*),?"


class Intel(Vendor):
    """Level Zero has no current device, and all work is in the framework's queues."""

    name, kind, library, masks = "Intel", "xpu", "oneccl", (_MASK, _SELECTOR)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        if (loader := find("libze_loader.so.1", env)) is None:
            return []
        # The driver applies its mask: what an entry means depends on how it is told to show tiles.
        found = list_in_subprocess(list_devices.level_zero, loader, env)
        if found and env.get(_SELECTOR):
            found = _selected(found, env[_SELECTOR])
        elif env.get(_MASK):
            entries = (entry.strip() for entry in env[_MASK].split(","))
            found = [replace(gpu, entry=next(entries, gpu.entry)) for gpu in found]
        return [gpu for gpu in found if not gpu.is_integrated] or found  # as torch numbers them

    def masks_in_force(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: env[name] for name in self.masks if name in env}

    def showing(self, devices: Sequence[Accelerator], env: Mapping[str, str]) -> dict[str, str]:
        entries = ",".join(device.entry for device in devices)
        if not devices:  # an empty mask hides nothing
            return {_SELECTOR: "!level_zero:*"}
        # A narrower mask would renumber the devices that the selector names.
        return {_SELECTOR: f"level_zero:{entries}"} if env.get(_SELECTOR) else {_MASK: entries}


def _selected(found: Sequence[Accelerator], selector: str) -> list[Accelerator]:
    """An entry is a path: 1 for the second GPU, and 1.0 for its first tile. torch uses only Level Zero."""
    terms = [re.fullmatch(_TERM, term) for term in selector.lower().split(";") if term]
    if not all(terms):
        raise DeviceError(f"{_SELECTOR} must read like level_zero:0,1 or level_zero:gpu;!level_zero:0")

    def is_named(gpu: Accelerator, sign: str) -> bool:
        ours = (term[3] for term in terms if term and term[1] == sign and term[2] in ("*", "level_zero"))
        return any(_names(device, gpu.entry) for devices in ours for device in devices.split(","))

    only_discards = all(term and term[1] for term in terms)
    accepted = (gpu for gpu in found if is_named(gpu, "") or (only_discards and "." not in gpu.entry))
    return [gpu for gpu in accepted if not is_named(gpu, "!")]


def _names(device: str, path: str) -> bool:
    wanted, parts = device.split("."), path.split(".")
    return len(wanted) == len(parts) and all(
        want in ("*", "gpu") or (want.isdecimal() and int(want) == int(part))
        for want, part in zip(wanted, parts, strict=True)
    )


INTEL = Intel()
