"""Intel's GPUs, which are torch's `xpu`: listed by Level Zero."""

from __future__ import annotations

from collections.abc import Mapping

from dlaunch.collectives.device import list_devices
from dlaunch.collectives.device.vendor import Accelerator, Vendor, find, list_in_subprocess


class Intel(Vendor):
    """Level Zero has no current device, and all work is in the framework's queues."""

    name, kind, library, masks = "Intel", "xpu", "oneccl", ("ZE_AFFINITY_MASK",)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        # The driver applies the mask: what an entry means depends on how it is told to show tiles.
        loader = find("libze_loader.so.1", env)
        return list_in_subprocess(list_devices.level_zero, loader, env) if loader else []


INTEL = Intel()
