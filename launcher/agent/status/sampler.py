"""Samples the Python stacks of this node's ranks and of their workers. It runs only on request."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Collection, Mapping

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.ranks.rank_monitor import RankMonitor
from dlaunch.launcher.failure.views import Frame, Profile, WorkerStack
from dlaunch.launcher.sampling import cpython, search, tally
from dlaunch.launcher.sampling.cpython import StackReader
from dlaunch.launcher.sampling.offers import Offer
from dlaunch.launcher.sampling.tally import Tally
from dlaunch.launcher.tasks import in_thread

LONGEST = 30.0
_PERIOD, _PROBE_PERIOD, _SEARCH_PERIOD = 0.01, 0.03, 0.1
_BUSIEST = 0.25  # the share of a core that sampling takes at most: many processes are sampled less often
_BUSIEST_SEARCH = 0.05
_STACKS_PER_NODE = 4000
_PATIENCE = 2.0  # a read waits for a process that is stuck in a page fault, as on a dead mount

_NO_PYTHON = f"not sampled while it ran no {cpython.VERSIONS}, on Linux"
_DENIED = (
    "not sampled: Python behind another program needs ptrace rights here; give dlaunch the script itself"
)
_PROBED = "its memory cannot be read, so only its main thread is sampled, when it gives up the GIL"


async def sample_stacks(attempt: Attempt, ranks: Collection[int], seconds: float) -> list[Profile]:
    """Of those of `ranks` that run on this node. It ends early if they do."""
    seconds = min(seconds, LONGEST)
    tallies = {rank: Tally(rank.number) for rank in _running(attempt) if rank.number in ranks}
    probed = {rank: monitor for rank in tallies if (monitor := _only_way_in(rank))}
    readable = {rank: one for rank, one in tallies.items() if rank not in probed}
    await asyncio.gather(
        in_thread(lambda: _sample_memory(readable, seconds)),
        *(_sample_by_probe(rank, monitor, tallies[rank], seconds) for rank, monitor in probed.items()),
    )
    for rank, one in readable.items():
        if one.is_empty and rank.is_running and (rank.monitor is None or rank.monitor.has_started):
            one.caveat = _DENIED if rank.offers.was_denied else _NO_PYTHON
    most = _STACKS_PER_NODE // max(1, len(tallies))
    return await in_thread(lambda: [profile for one in tallies.values() for profile in one.profiles(most)])


async def worker_stacks(attempt: Attempt) -> dict[int, list[WorkerStack]]:
    """Where the Python children of each rank are now."""
    found: dict[int, list[WorkerStack]] = {}
    ranks = _running(attempt)

    def read(rank: Rank) -> None:
        stacks = {place: StackReader(offer).main_thread() for place, offer in _offers(rank).items() if place}
        found[rank.number] = tally.of_children(stacks)

    for works in ([lambda: _search(ranks)], [functools.partial(read, rank) for rank in ranks]):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(in_thread, works)), _PATIENCE)
    return dict(found)


async def main_stack(rank: Rank) -> list[Frame]:
    """Of the outermost Python in a rank that is another program. Empty if there is none to read."""

    def read() -> list[Frame]:
        _search([rank])
        offer = _offers(rank).get(0)
        return tally.readable(StackReader(offer).main_thread()) if offer else []

    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(in_thread(read), _PATIENCE)
    return []


def _running(attempt: Attempt) -> list[Rank]:
    return [rank for rank in attempt.ranks.values() if rank.is_running]


def _search(ranks: Collection[Rank]) -> None:
    search.complete({rank.pid: rank.offers for rank in ranks})


def _offers(rank: Rank) -> dict[int, Offer]:
    return {place: offer for place, offer in rank.offers.by_place.items() if cpython.can_read(offer)}


def _only_way_in(rank: Rank) -> RankMonitor | None:
    """The probe of a Python rank that has started without an offer that we can read."""
    return rank.monitor if rank.monitor and rank.monitor.has_started and 0 not in _offers(rank) else None


async def _sample_by_probe(rank: Rank, monitor: RankMonitor, counts: Tally, seconds: float) -> None:
    began, counts.caveat = time.monotonic(), _PROBED
    while rank.is_running and time.monotonic() - began < seconds:
        if await monitor.sample():
            counts.add(0, tally.as_raw(monitor.stack))
        await asyncio.sleep(_PROBE_PERIOD)
        counts.rounds, counts.seconds = counts.rounds + 1, time.monotonic() - began


def _sample_memory(tallies: Mapping[Rank, Tally], seconds: float) -> None:
    readers: dict[Offer, StackReader] = {}
    began = due = next_search = time.monotonic()
    while running := [rank for rank in tallies if rank.is_running]:
        if due >= next_search:
            cpu_before = time.thread_time()
            _search(running)
            rest = max(_SEARCH_PERIOD, (time.thread_time() - cpu_before) / _BUSIEST_SEARCH)
            # The workers of a Python rank offer themselves as they start.
            next_search = due + (LONGEST if all(rank.monitor for rank in running) else rest)
        cpu_before, earlier, readers = time.thread_time(), readers, {}
        for rank in running:
            counts = tallies[rank]
            for place, offer in _offers(rank).items():
                reader = readers[offer] = earlier.get(offer) or StackReader(offer)
                counts.add(place, reader.main_thread())
                for stack in () if place else reader.other_threads():
                    counts.add(tally.THREADS, stack)
            counts.rounds += 1
        # At uneven times, so as not to keep in step with a loop.
        period = max(_PERIOD, (time.thread_time() - cpu_before) / _BUSIEST) * random.uniform(0.5, 1.5)
        due = min(max(due + period, time.monotonic()), began + seconds)
        time.sleep(max(0.0, due - time.monotonic()))
        for rank in running:
            tallies[rank].seconds = due - began
        if due >= began + seconds:
            return
