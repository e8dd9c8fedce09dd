"""What each rank uses, together with its children: CPU, memory and GPU. Measured only on request."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import psutil

from dlaunch.collectives.device import nvidia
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
        self._may_use_gpus = self._has_own_gpus or bool(config.device_notice)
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
        with contextlib.suppress(DlaunchError), nvidia.management(self._env) as nvml:
            handles = [gpu.handle for gpu in nvidia.NVIDIA.visible(self._env)] if nvml else []
            rank_of = {member.pid: pid for pid, family in families.items() for member in family}
            held: dict[int, dict[int, int]] = {}
            for index, handle in enumerate(handles):
                for process in nvidia.ask(nvml, "DeviceGetComputeRunningProcesses", handle) or ():
                    if process.pid in rank_of:
                        by_gpu = held.setdefault(rank_of[process.pid], {})
                        by_gpu[index] = by_gpu.get(index, 0) + (process.usedGpuMemory or 0)
            if not held and self._has_own_gpus:  # in a container the driver may know other pids than we do
                own = {pid: handles[index] for pid, index in local_ranks.items() if index < len(handles)}
                return {pid: (_percent(nvml, gpu), _used(nvml, gpu)) for pid, gpu in own.items()}
            return {
                pid: (
                    _percent(nvml, handles[max(by_gpu, key=by_gpu.__getitem__)]),
                    sum(by_gpu.values()) or None,
                )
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


def _percent(nvml: Any, gpu: object) -> float | None:
    rates = nvidia.ask(nvml, "DeviceGetUtilizationRates", gpu)
    return None if rates is None else float(rates.gpu)


def _used(nvml: Any, gpu: object) -> int | None:
    memory = nvidia.ask(nvml, "DeviceGetMemoryInfo", gpu)
    return None if memory is None else int(memory.used)
