"""Paddle's --devices, as the mask that shows the ranks those devices and no others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dlaunch.collectives.device.inventory import take_inventory
from dlaunch.launcher.errors import UsageError

# Of Kunlunxin's three masks, the one that its runtime reads.
_USUAL_MASKS = {"bkcl": "XPU_VISIBLE_DEVICES"}


def mask_for(devices: Sequence[int], kind: str, env: Mapping[str, str]) -> dict[str, str]:
    """Empty on a host without accelerators, where Paddle too runs a rank on the CPU for each."""
    found = take_inventory(env, kind or None)
    if kind and not found.vendor:  # to Paddle the flags are all one
        found = take_inventory(env)
    if not found.vendor:
        return {}
    usual = _USUAL_MASKS.get(found.vendor.library, found.vendor.masks[0])
    name, mask = found.vendor.mask(env) or (usual, ",".join(map(str, range(len(found.devices)))))
    entries = [entry.strip() for entry in mask.split(",")][: len(found.devices)]
    # The numbers are the host's, as in the mask. A mask of UUIDs leaves only their places to go by.
    choices = {int(entry) if entry.isdecimal() else place: entry for place, entry in enumerate(entries)}
    if missing := [number for number in devices if number not in choices]:
        raise UsageError(
            f"there is no device {missing[0]} here: {found.summary()}; "
            f"choose from {','.join(map(str, choices))}"
        )
    return {name: ",".join(choices[number] for number in devices)}
