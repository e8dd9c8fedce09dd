"""Samples the Python stacks of this node's ranks and of their workers. It runs only on request."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections.abc import Collection, Mapping

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.failure.views import Profile, WorkerStack
from dlaunch.launcher.sampling import cpython, tally
from dlaunch.launcher.sampling.cpython import StackReader
from dlaunch.launcher.sampling.offers import Offer
from dlaunch.launcher.sampling.tally import Tally
from dlaunch.launcher.tasks import in_thread

LONGEST = 30.0
_PERIOD = 0.01
_BUSIEST = 0.25  # the share of a core that sampling takes at most: many processes are sampled less often
_STACKS_PER_NODE = 4000
_PATIENCE = 1.0  # a read waits for a process that is stuck in a page fault, as on a dead mount


async def sample_stacks(attempt: Attempt, ranks: Collection[int], seconds: float) -> list[Profile]:
    """Of those of `ranks` that run on this node. It ends early if they do."""
    seconds = min(seconds, LONGEST)
    tallies = {
        rank: Tally(number) for number, rank in attempt.ranks.items() if number in ranks and rank.is_running
    }
    readable = {rank: counts for rank, counts in tallies.items() if _offers(rank)}
    await in_thread(lambda: _sample_memory(readable, seconds))
    most = _STACKS_PER_NODE // max(1, len(tallies))
    return await in_thread(lambda: [profile for one in tallies.values() for profile in one.profiles(most)])


async def worker_stacks(rank: Rank) -> list[WorkerStack]:
    """Where each of its Python children is now."""

    def read() -> list[WorkerStack]:
        raw = {place: StackReader(offer).main_thread() for place, offer in _offers(rank).items() if place}
        own = {place: tally.own_part(stack) for place, stack in raw.items() if stack}
        names = tally.child_names({place: tally.is_loader(stack) for place, stack in own.items()})
        return [WorkerStack(name, tally.readable(own[place])) for place, name in names.items()]

    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(in_thread(read), _PATIENCE)
    return []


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
