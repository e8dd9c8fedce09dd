"""Samples the Python stacks of this node's ranks and of their workers. It runs only on request."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Collection, Mapping

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.child import system
from dlaunch.launcher.failure.views import Profile, WorkerStack
from dlaunch.launcher.sampling import cpython, py_spy, tally
from dlaunch.launcher.sampling.cpython import StackReader
from dlaunch.launcher.sampling.offers import Offer
from dlaunch.launcher.sampling.tally import Tally
from dlaunch.launcher.tasks import in_thread

LONGEST = 30.0
_PERIOD, _PROBE_PERIOD = 0.01, 0.03
_BUSIEST = 0.25  # the share of a core that sampling takes at most: many processes are sampled less often
_STACKS_PER_NODE = 4000
_PATIENCE = 3.0  # a read waits for a process that is stuck in a page fault, as on a dead mount


async def sample_stacks(attempt: Attempt, ranks: Collection[int], seconds: float) -> list[Profile]:
    """Of those of `ranks` that run on this node. It ends early if they do."""
    seconds = min(seconds, LONGEST)
    tallies = {rank: Tally(rank.number) for rank in _running(attempt) if rank.number in ranks}
    readable = await in_thread(lambda: {rank: one for rank, one in tallies.items() if _is_readable(rank)})
    await asyncio.gather(
        in_thread(lambda: _sample_memory(readable, seconds)),
        *(_sample_otherwise(rank, one, seconds) for rank, one in tallies.items() if rank not in readable),
    )
    most = _STACKS_PER_NODE // max(1, len(tallies))
    return await in_thread(lambda: [profile for one in tallies.values() for profile in one.profiles(most)])


async def worker_stacks(attempt: Attempt) -> dict[int, list[WorkerStack]]:
    """Where the Python children of each rank are now."""
    found: dict[int, list[WorkerStack]] = {}

    def read(rank: Rank) -> None:
        if _is_readable(rank):
            stacks = {
                place: StackReader(offer).main_thread() for place, offer in _offers(rank).items() if place
            }
        else:
            stacks = py_spy.children(rank.pid)
        found[rank.number] = tally.of_children(stacks)

    reads = asyncio.gather(*(in_thread(functools.partial(read, rank)) for rank in _running(attempt)))
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(reads, _PATIENCE)
    return dict(found)


def _running(attempt: Attempt) -> list[Rank]:
    return [rank for rank in attempt.ranks.values() if rank.is_running]


def _is_readable(rank: Rank) -> bool:
    """Also if it is yet to make its offer, or past its script. Not if it has become another program."""
    if offer := _offers(rank).get(0):
        return StackReader(offer).is_there()
    return system.IS_LINUX and rank.monitor is not None and not rank.monitor.has_started


async def _sample_otherwise(rank: Rank, counts: Tally, seconds: float) -> None:
    began = time.monotonic()
    if await in_thread(lambda: py_spy.sample(rank.pid, seconds, counts)) or not rank.is_running:
        return
    if rank.monitor is None:
        counts.caveat = "not sampled while it ran no Python that py-spy may read, which needs ptrace rights"
        return
    counts.caveat = "its memory cannot be read, so only its main thread is sampled, when it gives up the GIL"
    while rank.is_running and time.monotonic() - began < seconds:
        if await rank.monitor.sample():
            counts.add(0, tally.as_raw(rank.monitor.stack))
        await asyncio.sleep(_PROBE_PERIOD)
        counts.rounds, counts.seconds = counts.rounds + 1, time.monotonic() - began


def _offers(rank: Rank) -> dict[int, Offer]:
    offers = rank.offers.by_place if rank.offers else {}
    return {place: offer for place, offer in offers.items() if cpython.can_read(offer)}


def _sample_memory(tallies: Mapping[Rank, Tally], seconds: float) -> None:
    readers: dict[Offer, StackReader] = {}
    began = due = time.monotonic()
    while running := [rank for rank in tallies if rank.is_running]:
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
