"""Intel's GPUs, which torch calls `xpu`: listed by Level Zero."""

from __future__ import annotations

from collections.abc import Mapping

from dlaunch.collectives.device import census
from dlaunch.collectives.device.vendor import Accelerator, Vendor, find, listed_apart


class Intel(Vendor):
    name, kind, library, masks = "Intel", "xpu", "oneccl", ("ZE_AFFINITY_MASK",)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        # The driver applies the mask: what an entry means depends on how it is told to show tiles.
        loader = find("libze_loader.so.1", env)
        return listed_apart(census.level_zero, loader, env) if loader else []

    def select(self, index: int) -> None:
        """Level Zero has no current device; the framework's queue names one."""

    def synchronize(self, index: int) -> None:
        """All work is in the framework's queues."""


INTEL = Intel()
