"""Several tasks of the agent ask one rank's probe, for which the test answers."""

import asyncio
import contextlib
import os
import socket

from dlaunch.launcher.agent.ranks.rank_monitor import RankMonitor
from dlaunch.launcher.child import channel

IN_BARRIER = {"event": "sample", "stack": [], "moved": True, "wait": {"name": "barrier", "is_counted": True}}


@contextlib.contextmanager
def monitored():
    (ours, probe), (dumps, dumper) = socket.socketpair(), os.pipe()
    with probe, open(dumper), contextlib.closing(RankMonitor(ours, dumps, print, print)) as monitor:
        probe.settimeout(5)
        monitor.pid = os.getpid()
        yield monitor, probe


async def others_turns():
    for _ in range(10):
        await asyncio.sleep(0)


def answer(monitor, probe):
    """Returns the question, and gives no other task a turn."""
    question = probe.recv(16)
    channel.send(probe, IN_BARRIER)
    monitor.drain()
    return question


def test_an_answer_counts_although_the_next_question_is_already_open():
    async def main():
        with monitored() as (monitor, probe):
            sampling = asyncio.create_task(monitor.sample(30))
            await others_turns()
            answer(monitor, probe)
            monitor.ask()
            assert await sampling

    asyncio.run(main())


def test_a_question_for_more_is_put_once_the_others_are_answered():
    async def main():
        with monitored() as (monitor, probe):
            monitor.ask()
            sampling = asyncio.create_task(monitor.sample(30, channel.WITH_CALL))
            await others_turns()
            answer(monitor, probe)
            monitor.ask()
            await others_turns()
            answer(monitor, probe)
            await others_turns()
            assert answer(monitor, probe) == channel.WITH_CALL and await sampling

    asyncio.run(main())


def test_a_stack_from_outside_does_not_replace_an_answer_that_came_meanwhile(monkeypatch):
    monkeypatch.setattr("dlaunch.launcher.child.system.DUMP_SIGNALS", frozenset())
    monkeypatch.setattr("dlaunch.launcher.failure.frames.from_py_spy", lambda pid: [])

    async def main():
        with monitored() as (monitor, probe):
            monitor.ask()
            forcing = asyncio.create_task(monitor.force_stack())
            await asyncio.sleep(0)
            answer(monitor, probe)
            monitor.ask()
            await forcing
            assert (monitor.state(), monitor.collective) == ("waiting", "barrier")

    asyncio.run(main())
