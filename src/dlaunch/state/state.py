"""The loop's side of a State: its steps, and when they are committed."""

from __future__ import annotations

import contextlib
import gc
import operator
import os
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.launcher_env import find_launcher
from dlaunch.launcher.child.steps.step_counter import counter
from dlaunch.launcher.commits.client import CommitClient, StateError
from dlaunch.state.batches import Batches, Start
from dlaunch.state.commit_reader import CommitReader
from dlaunch.state.contents import Contents
from dlaunch.state.host_memory import keep_freed_memory
from dlaunch.state.interval import IntervalEstimate

_made: weakref.ref[State] | None = None


class State(MutableMapping[str, Any]):
    """A loop's values, which outlive its ranks. Making it restores them, if the job has a commit.

    A value is the rank's own, unless it is named in `replicated`, or known to be replicated or sharded.
    `every` is the number of steps between commits; "auto" commits as often as costs at most 2% of the time.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        replicated: Iterable[str] = (),
        every: int | Literal["auto"] = "auto",
    ) -> None:
        global _made
        if not isinstance(values, Mapping):
            raise StateError(f"State takes a dict, such as {{'model': model}}, not a {type(values).__name__}")
        self._every = None if every == "auto" else _integer(every, 'every, unless it is "auto",', least=1)
        self._job = job = JobEnvironment.current()
        _refuse_a_second(job)
        rank, size = self._place()
        self._contents = Contents(dict(values), _names(replicated), rank, size)
        self._client = CommitClient(job) if job else None
        self._step = 0
        self._running: int | None = None  # the step that the loop's body is in
        self._has_begun = self._has_finished_a_step = self._is_reading = False
        if self._client:
            self._resume(self._client, rank, size)
        else:
            self._contents.resume(None)
            if rank == 0 and _made is None:
                _say("this process was not started by dlaunch, so its State keeps nothing")
        interval = self._client.interval if self._client else 1
        self._estimate = IntervalEstimate(interval)
        self._due = self._step + interval
        self._committing = 0.0  # seconds, within the running step
        _made = weakref.ref(self)

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._step

    def steps(self, count: int) -> Iterator[int]:
        """From the first unfinished step up to `count`. A step is finished once the next is asked for."""
        return self._steps(_integer(count, "the number of steps", least=0))

    def batches(self, length: int, batch_size: int, seed: int = 0, shuffle: bool = True) -> Batches:
        """Endless: this rank's indices in each step's global batch, for a dataset of that length."""
        length, batch_size = (
            _integer(length, "the dataset's length", 1),
            _integer(batch_size, "batch_size", 1),
        )
        seed = _integer(seed, "seed", least=0)
        return Batches(
            length, batch_size, seed if shuffle else None, lambda: Start(self._step, *self._place())
        )

    def commit(self) -> None:
        """Commit now. All ranks call this. Within a step, it says that this step's work is done."""
        if self._running is not None:
            self._finish_step(self._running)
        self._commit()

    def __getitem__(self, key: str) -> Any:
        return self._contents.get(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._contents.set(key, value)

    def __delitem__(self, key: str) -> None:
        self._contents.delete(key)

    def __contains__(self, key: object) -> bool:
        return key in self._contents.keys()  # noqa: SIM118 (not a dict)

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.keys())

    def __len__(self) -> int:
        return len(self._contents.keys())

    def __repr__(self) -> str:
        return f"<State of {self._contents.keys()} after {self._step} steps>"

    def _resume(self, client: CommitClient, rank: int, size: int) -> None:
        if not (point := client.resume):
            return self._contents.resume(None)
        keep_freed_memory()
        commit = CommitReader(client, point, rank, size)
        self._contents.resume(commit)
        self._step, self._is_reading = point.step, True
        if not self._contents.needs_commit:
            self._finish_reading()
        if commit.is_resized and commit.own_paths and rank == 0:
            _say(
                f"the job went from {point.world_size} to {size} ranks, so what is each rank's own cannot "
                f"carry over exactly: {', '.join(commit.own_paths)}. Rank r has the values of old rank "
                f"r mod {point.world_size}. If they are the same on all ranks, name them in replicated="
            )
        return None

    def _finish_reading(self) -> None:
        if self._client and self._is_reading:
            self._contents.finish_reading()
            self._client.restored()
            self._is_reading = False

    def _steps(self, count: int) -> Iterator[int]:
        # A loop that ended before the commit is passed over: the generators belong to a later one.
        if not self._has_begun and count >= self._step:
            self._finish_reading()
            self._contents.begin()
            self._has_begun = True
            counter.begin("state", self._step)
        while (step := self._step) < count:
            self._running, self._committing, began = step, 0.0, time.perf_counter()
            try:
                yield step
            finally:
                self._running = None
            self._finish_step(step)
            self._estimate.add_time(time.perf_counter() - began - self._committing, steps=1)
            if not self._has_finished_a_step:
                self._contents.check_replicated()
                self._has_finished_a_step = True
            # A step that called `commit` may have done more afterwards.
            if self._step == count or self._committing or self._is_due():
                self._commit()

    def _finish_step(self, step: int) -> None:
        if self._step == step:
            self._step = step + 1
            counter.finished("state")

    def _is_due(self) -> bool:
        return self._step % self._every == 0 if self._every else self._step >= self._due

    def _commit(self) -> None:
        if not self._client or not self._job:
            return
        self._finish_reading()
        # The many small objects of a commit die with it, and would only set off collections.
        is_collecting = gc.isenabled()
        gc.disable()
        try:
            self._write(self._client, self._job)
        finally:
            if is_collecting:
                gc.enable()

    def _write(self, client: CommitClient, job: JobEnvironment) -> None:
        began = time.perf_counter()
        parts, arrays = self._contents.parts(job.local_rank, job.local_size)
        prepared = time.perf_counter()
        for array in arrays:
            array.wait()
        computed = time.perf_counter()
        self._estimate.add_time(
            computed - prepared, steps=0
        )  # a device that runs behind is still at the steps
        if (buffers := client.begin(parts[0].size, parts[1].size)) is None:
            self._client = None
            return
        admitted = time.perf_counter()
        for part, buffer in zip(parts, buffers, strict=True):
            part.write(buffer)
        copied = time.perf_counter()
        proposal = self._estimate.propose(
            preparing=prepared - began, waiting=admitted - computed, copying=copied - admitted
        )
        self._due = self._step + client.interval
        self._committing += copied - began
        client.finish(self._step, 1 if self._every else proposal)

    def _place(self) -> tuple[int, int]:
        """This process's rank, and the world's size."""
        if self._job:
            return self._job.rank, self._job.size
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        with contextlib.suppress(UsageError):  # a launcher's variables are incomplete
            if launcher := find_launcher():
                return launcher.rank, launcher.size
        return 0, 1


def _refuse_a_second(job: JobEnvironment | None) -> None:
    if _made is None:
        return
    if not job and _made() is not None:
        gc.collect()  # where nothing is kept, one that is no longer in use does no harm
    if job or _made() is not None:
        raise StateError(
            "a process has only one State; put all the values in it, or add one as state[key] = value"
        )


def _integer(value: Any, what: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise StateError(f"{what} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def _names(replicated: object) -> frozenset[str]:
    names: list[Any] = (
        list(replicated) if isinstance(replicated, Iterable) and not isinstance(replicated, str) else [None]
    )
    if not all(isinstance(name, str) for name in names):
        raise StateError(
            f"replicated takes a list of the values' names, such as ['weights'], not {replicated!r:.60}"
        )
    return frozenset(names)


def _say(text: str) -> None:
    print(f"dlaunch: {text}", file=sys.stderr)
