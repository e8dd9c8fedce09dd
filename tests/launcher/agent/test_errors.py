"""No error in the agent goes unseen, and none is misnamed."""

import asyncio
import signal

import pytest

from dlaunch.launcher import cgroups
from dlaunch.launcher.failure import classify
from dlaunch.launcher.failure.memory import OomWatch
from dlaunch.launcher.tasks import Tasks, in_thread


def test_what_a_task_or_its_thread_raises_reaches_the_owner():
    async def main():
        errors = asyncio.Queue()
        tasks = Tasks(errors.put_nowait)
        tasks.start(asyncio.sleep(600))
        tasks.cancel()
        tasks.start(in_thread(lambda: 1 / 0))
        return await errors.get(), errors.empty()

    error, is_alone = asyncio.run(main())
    assert isinstance(error, ZeroDivisionError) and is_alone


@pytest.mark.parametrize(
    ("events", "hint"), [("oom_kill 0\n", "something else sent it"), ("", "may have run out of memory")]
)
def test_a_kill_is_said_not_to_be_the_kernels_only_where_its_count_can_be_read(
    tmp_path, monkeypatch, events, hint
):
    (tmp_path / "memory.events").write_text(events)
    monkeypatch.setattr(cgroups, "folders", lambda _: [str(tmp_path)])
    killed = classify.from_status(-signal.SIGKILL, [], [])
    assert hint in classify.with_evidence(killed, OomWatch().evidence(), "").hint
