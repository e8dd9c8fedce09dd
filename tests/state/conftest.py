"""Attempts of a job within the test's process: a stand-in for the agent keeps the parts in bytearrays."""

import dataclasses

import pytest

from dlaunch.collectives.environment import JobEnvironment
from dlaunch.launcher.commits.client import ResumePoint
from dlaunch.state import state as state_module


class Agent:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.parts, self.point = {}, None  # of the last commit
        self.resumed_parts, self.resumed_point = {}, None
        self.size, self.local_size = 1, 1
        self.steps, self.reads, self.is_restored = [], [], False
        monkeypatch.setattr(state_module, "CommitClient", lambda job: Client(self, job))

    def restart(self, size=1, local_size=None):
        self.resumed_parts, self.resumed_point = self.parts, self.point
        self.parts, self.size, self.local_size = dict(self.parts), size, local_size or size
        self.steps = []

    def state(self, *arguments, rank=0, **options):
        """The State of that rank's new process."""
        fields = dict.fromkeys((field.name for field in dataclasses.fields(JobEnvironment)), "")
        place = {"rank": rank, "size": self.size, "local_rank": rank % self.local_size}
        job = JobEnvironment(**fields | place | {"local_size": self.local_size})
        self._monkeypatch.setattr(JobEnvironment, "current", lambda: job)
        self._monkeypatch.setattr(state_module, "_made", None)
        self.reads, self.is_restored = [], False
        return state_module.State(*arguments, **options)

    def resumed(self, committed, given, **options):
        """A State of `given`, in the attempt after one that committed those values."""
        self.state(committed, **options).commit()
        self.restart()
        return self.state(given, **options)


class Client:
    def __init__(self, agent, job):
        self._agent, self._job = agent, job
        self.resume, self.interval, self._proposed = agent.resumed_point, 1, 1
        self._lent = []

    def read_own(self, rank):
        return self._read(f"rank-{rank}")

    def read_shared(self, index):
        return self._read(f"shared-{index}")

    def _read(self, name):
        assert not self._agent.is_restored
        self._agent.reads.append(name)
        self._lent.append(bytearray(self._agent.resumed_parts[name]))
        return memoryview(self._lent[-1])

    def restored(self):
        self._agent.is_restored = True
        for part in self._lent:  # the real memory is used again
            part[:] = b"\xa5" * len(part)

    def begin(self, *sizes):
        self.interval, self._buffers = self._proposed, [bytearray(b"\xa5" * size) for size in sizes]
        return tuple(map(memoryview, self._buffers))

    def finish(self, step, proposed_interval):
        agent, job, self._proposed = self._agent, self._job, proposed_interval
        agent.parts[f"rank-{job.rank}"], agent.parts[f"shared-{job.local_rank}"] = self._buffers
        agent.point = ResumePoint(step, job.size, job.local_size)
        agent.steps.append(step)


@pytest.fixture
def agent(monkeypatch):
    return Agent(monkeypatch)


@pytest.fixture
def no_launcher(monkeypatch):
    monkeypatch.setattr(state_module, "_made", None)
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
