"""What each rank uses, together with its children: CPU, memory and GPU. Measured only on request."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import psutil

from dlaunch.collectives.device import amd, nvidia
from dlaunch.collectives.device.inventory import take_inventory
from dlaunch.collectives.device.vendor import Accelerator
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.sampling import search
from dlaunch.launcher.tasks import in_thread
from dlaunch.store.errors import DlaunchError

T = TypeVar("T")
Families = Mapping[int, Sequence[psutil.Process]]  # by the rank's pid
GpuUse = tuple[float | None, int | None]  # percent and bytes

_CPU_SAMPLE = 0.2
_PATIENCE = 2.0
_QUICK, _REST = 0.25, 10  # a measurement that takes longer is not repeated for this many times as long


class UsageMeter:
    def __init__(self, config: JobConfig) -> None:
        self._env = {**os.environ, **config.env}
        self._has_own_gpus = config.device == "gpu"
        self._may_use_gpus = self._has_own_gpus or config.leaves_devices
        self._memory, self._gpus = _Slow[int | None](), _Slow[GpuUse]()

    async def added_to(self, views: Sequence[RankView], first: int) -> list[RankView]:
        """`views` are of one world, whose ranks here begin with `first`."""
        local = {view.pid: view.rank - first for view in views if view.pid and view.status is None}
        before = await in_thread(lambda: search.families(local))
        cpu, memory, gpus = await asyncio.gather(
            in_thread(lambda: _cpu_percents(before)),
            self._memory.latest(lambda: {pid: _memory(family) for pid, family in before.items()}),
            self._gpus.latest(lambda: self._gpu_use(before, local) if self._may_use_gpus else {}),
        )

        def with_usage(view: RankView, pid: int) -> RankView:
            percent, held = gpus.get(pid, (None, None))
            return dataclasses.replace(
                view, cpu_percent=cpu.get(pid), memory=memory.get(pid), gpu_percent=percent, gpu_memory=held
            )

        return [with_usage(view, view.pid) if view.pid and view.pid in local else view for view in views]

    def _gpu_use(self, families: Families, local_ranks: Mapping[int, int]) -> dict[int, GpuUse]:
        """By the GPUs on which a rank's processes hold memory."""
        rank_of = {member.pid: pid for pid, family in families.items() for member in family}
        with contextlib.suppress(DlaunchError), _gpu_gauges(self._env) as gpus:
            held: dict[int, dict[int, int]] = {}
            for index, gpu in enumerate(gpus):
                for holder, nbytes in gpu.by_process().items():
                    if holder in rank_of:
                        by_gpu = held.setdefault(rank_of[holder], {})
                        by_gpu[index] = by_gpu.get(index, 0) + nbytes
            if not held and self._has_own_gpus:  # in a container the driver may know other pids than we do
                own = {pid: gpus[index] for pid, index in local_ranks.items() if index < len(gpus)}
                return {pid: (gpu.percent(), gpu.used()) for pid, gpu in own.items()}
            return {
                pid: (gpus[max(by_gpu, key=by_gpu.__getitem__)].percent(), sum(by_gpu.values()) or None)
                for pid, by_gpu in held.items()
            }
        return {}


class _Slow(Generic[T]):
    """A measurement that may take long or hang. One runs at a time; if it is late, the last stands in."""

    def __init__(self) -> None:
        self._last: dict[int, T] = {}
        self._running: asyncio.Task[None] | None = None
        self._due = self._given_up = 0.0

    async def latest(self, measure: Callable[[], dict[int, T]]) -> dict[int, T]:
        if (self._running is None or self._running.done()) and time.monotonic() >= self._due:
            self._running = asyncio.ensure_future(self._measure(measure))
            self._given_up = time.monotonic() + _PATIENCE
        if self._running and (left := self._given_up - time.monotonic()) > 0:
            for done in (await asyncio.wait([self._running], timeout=left))[0]:
                done.result()
        return self._last

    async def _measure(self, measure: Callable[[], dict[int, T]]) -> None:
        def timed() -> tuple[dict[int, T], float]:
            before = time.thread_time()
            return measure(), time.thread_time() - before

        self._last, cost = await in_thread(timed)
        self._due = time.monotonic() + (cost * _REST if cost > _QUICK else 0)


def _cpu_percents(families: Families) -> dict[int, float]:
    began, before = time.monotonic(), {pid: _cpu_seconds(family) for pid, family in families.items()}
    time.sleep(_CPU_SAMPLE)
    families = search.families(families)
    elapsed, after = time.monotonic() - began, {pid: _cpu_seconds(family) for pid, family in families.items()}
    return {pid: round(100 * max(0.0, used - before[pid]) / elapsed, 1) for pid, used in after.items()}


def _cpu_seconds(family: Sequence[psutil.Process]) -> float:
    """The time of a child that has ended is found at its parent, so workers may come and go."""
    total = 0.0
    for member in family:
        with contextlib.suppress(psutil.Error):
            times = member.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _memory(family: Sequence[psutil.Process]) -> int | None:
    """A page counts for each process that has it by an equal share (PSS), so the sum has it once."""
    total = 0
    for member in family:
        with contextlib.suppress(psutil.Error):
            try:
                info = member.memory_full_info()
                total += getattr(info, "pss", info.rss if member is family[0] else info.uss)
            except psutil.AccessDenied:
                total += member.memory_info().rss
    return total or None


class _NvidiaGauge:
    def __init__(self, nvml: Any, gpu: Accelerator) -> None:
        self._nvml, self._gpu = nvml, gpu

    def _ask(self, question: str) -> Any:
        return nvidia.ask(self._nvml, f"DeviceGet{question}", self._gpu.handle)

    def by_process(self) -> dict[int, int]:
        return {one.pid: one.usedGpuMemory or 0 for one in self._ask("ComputeRunningProcesses") or ()}

    def percent(self) -> float | None:
        return None if (rates := self._ask("UtilizationRates")) is None else float(rates.gpu)

    def used(self) -> int | None:
        return None if (memory := self._ask("MemoryInfo")) is None else int(memory.used)


class _AmdGauge:
    def __init__(self, gpu: Accelerator) -> None:
        self._gpu = gpu

    def by_process(self) -> dict[int, int]:
        return amd.memory_by_process(self._gpu)

    def percent(self) -> float | None:
        return None if (busy := amd.figure(self._gpu, "gpu_busy_percent")) is None else float(busy)

    def used(self) -> int | None:
        return amd.figure(self._gpu, "mem_info_vram_used")


@contextlib.contextmanager
def _gpu_gauges(env: Mapping[str, str]) -> Iterator[Sequence[_NvidiaGauge | _AmdGauge]]:
    """One for each visible GPU."""
    with contextlib.ExitStack() as driver:
        nvml = None
        with contextlib.suppress(DlaunchError):  # NVIDIA's library may be left over on a host of AMD's
            nvml = driver.enter_context(nvidia.management(env))
        found = take_inventory(env, "gpu")
        if found.vendor is amd.AMD:
            yield [_AmdGauge(gpu) for gpu in found.devices]
        else:
            yield [_NvidiaGauge(nvml, gpu) for gpu in found.devices if nvml]
