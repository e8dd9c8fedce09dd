"""How much each of this node's ranks is held down: by the CPU quota of its control group, or by its GPU."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
from typing import Any

from dlaunch.collectives.device import nvidia
from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import cgroups
from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.steps.work import GpuClock
from dlaunch.launcher.tasks import in_thread

_STOPPED = re.compile(r"^throttled_(time|usec) (\d+)$", re.MULTILINE)  # of version 1 and of version 2
_PER_SECOND = {"time": 1e9, "usec": 1e6}
_POWER_CAP, _SM_CLOCK = 0x04, 1
_PATIENCE = 0.5


class Throttling:
    def __init__(self, config: JobConfig) -> None:
        self._env, self._has_gpus = {**os.environ, **config.env}, config.device_library == "nccl"
        self._folders: dict[str, list[str]] = {}  # by what /proc says of a process's groups
        self._stopped: dict[str, float] = {}  # the same
        self._read_at = 0.0
        self._driver = contextlib.ExitStack()  # it stays open, since opening takes long
        self._nvml: Any = None
        self._handles: list[Any] = []
        self._reading: asyncio.Future[dict[int, GpuClock]] | None = None

    def of_cpus(self, attempt: Attempt) -> dict[int, tuple[float, str]]:
        """By rank: for what share of the time since the last call its group was stopped, and the group."""
        groups, folders = dict[int, str](), dict[str, list[str]]()
        for rank in attempt.ranks.values():
            group = groups[rank.number] = read_kernel_file(proc := f"/proc/{rank.pid}", "cgroup")
            known = folders.get(group, self._folders.get(group))
            folders[group] = list(cgroups.folders("cpu", proc)) if known is None else known
        stopped, now = (
            {group: sum(map(_stopped_for, paths)) for group, paths in folders.items()},
            time.monotonic(),
        )
        shares = {
            group: max(0.0, seconds - self._stopped.get(group, seconds)) / (now - self._read_at)
            for group, seconds in stopped.items()
        }
        self._folders, self._stopped, self._read_at = folders, stopped, now
        return {rank: (shares[group], group) for rank, group in groups.items()}

    async def of_gpus(self, ranks: list[int]) -> dict[int, GpuClock]:
        """A driver that hangs is not asked again meanwhile, and one that fails never again."""
        if not self._has_gpus or (self._reading and not self._reading.done()):
            return {}
        self._reading = asyncio.ensure_future(in_thread(lambda: self._read_gpus(ranks)))
        await asyncio.wait([self._reading], timeout=_PATIENCE)
        return self._reading.result() if self._reading.done() else {}

    def _read_gpus(self, ranks: list[int]) -> dict[int, GpuClock]:
        try:
            if self._nvml is None:
                self._nvml = self._driver.enter_context(nvidia.management(self._env))
                self._handles = [gpu.handle for gpu in nvidia.NVIDIA.visible(self._env)]
            clocks = (self._clock(rank, gpu) for rank, gpu in zip(ranks, self._handles, strict=False))
            return {clock.rank: clock for clock in clocks if clock}
        except Exception:  # the binding's own errors. A lost GPU is for its rank to report.
            self._has_gpus = False
            return {}

    def _clock(self, rank: int, gpu: Any) -> GpuClock | None:
        now, highest = (
            nvidia.ask(self._nvml, f"DeviceGet{which}ClockInfo", gpu, _SM_CLOCK) for which in ("", "Max")
        )
        if not now or not highest:
            return None
        reasons = nvidia.throttle_reasons(self._nvml, gpu) or 0
        # Most busy GPUs are at their power cap. It counts only because the clock is compared with others'.
        named = {**nvidia.THROTTLES, _POWER_CAP: "its power cap"}
        return GpuClock(
            rank, now / highest, " and ".join(name for bit, name in named.items() if reasons & bit)
        )


def _stopped_for(folder: str) -> float:
    found = _STOPPED.search(read_kernel_file(folder, "cpu.stat"))
    return int(found[2]) / _PER_SECOND[found[1]] if found else 0.0
