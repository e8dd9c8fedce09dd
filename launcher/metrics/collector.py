"""Makes metrics of the job's events, and of what the node knows at the moment of a scrape. No I/O.

Dashboards and alerts rely on these names and labels: add to them, and change none.
"""

from __future__ import annotations

import typing
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import field

from prometheus_client import Metric

from dlaunch.launcher import events, formatting
from dlaunch.launcher.commits.service import StableCommits
from dlaunch.launcher.failure.outcome import Kind
from dlaunch.launcher.failure.views import NodeView, State
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.member_driver import StoreTraffic
from dlaunch.store.tcp.server import ServerUsage

_PLANNED = "planned"  # by `dlaunch restart`, or since nodes have come or gone
_LONGEST_LABEL = 128


@dataclass(frozen=True)
class NodeReading:
    now: float  # by time.monotonic(), as are the times below
    view: NodeView  # with its history
    commits: StableCommits = field(default_factory=StableCommits)
    traffic: StoreTraffic = field(default_factory=StoreTraffic)
    server: ServerUsage | None = None  # if this node serves the store


class NodeMetrics:
    """A subscriber to the event stream."""

    def __init__(self, job_id: str, program: str) -> None:
        self._job_id, self._program = job_id, program
        # Every cause is there from the start, since Prometheus sees no increase in a series that appears.
        self._restarts = dict.fromkeys([*typing.get_args(Kind), _PLANNED], 0)
        self._end_is_uncounted = False  # of the attempt that was joined last
        self._nodes = self._world_size = self._stalls = self._rank_restarts = 0
        self._is_running = False
        self._finished: Counter[int] = Counter()  # steps, by attempt
        self._forgotten = self._redone = 0  # the first are of attempts that have left the history

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.AttemptFailed(outcome):
                self._restarts[outcome.cause.kind if outcome.cause else _PLANNED] += 1
                self._end_is_uncounted = self._is_running = False
            case events.RankRestarted():
                self._rank_restarts += 1
            case events.Joined():
                self._restarts[_PLANNED] += self._end_is_uncounted
                self._end_is_uncounted = True
            case events.AttemptStarted():
                self._nodes, self._world_size, self._is_running = event.nnodes, event.world_size, True
            case events.Waiting() | events.JobEnded():
                self._is_running = False
            case events.Stalled():
                self._stalls += 1
            case events.Sampled(view):
                self._count_steps(view)

    def _count_steps(self, view: NodeView) -> None:
        """The job's own figures go back with a restart, or become unknown. Counters must not."""
        self._redone = max(self._redone, view.progress.steps_redone or 0)
        if attempts := view.history and view.history.attempts:
            self._finished |= Counter({each.attempt: each.last_step - each.first_step for each in attempts})
            for attempt in [number for number in self._finished if number < attempts[0].attempt]:
                self._forgotten += self._finished.pop(attempt)

    def collect(self, reading: NodeReading) -> list[Metric]:
        view = reading.view
        found = [*self._job(view), *self._steps(view), *self._ranks(view), *self._commits(reading)]
        return [metric for metric in (*found, *self._store(reading)) if metric.samples]

    def _job(self, view: NodeView) -> Iterator[Metric]:
        info = self._metric("node_info", "The node's host, and the job's script.")
        yield self._add(info, 1, host=view.host, program=self._program)
        yield self._metric("running", "Whether this node is running an attempt.", self._is_running)
        yield self._metric("attempt", "The latest attempt that this node ran, from 1.", view.attempt + 1)
        yield self._metric("nodes", "Nodes in that attempt.", self._nodes)
        yield self._metric("world_size", "Ranks in that attempt.", self._world_size)
        yield self._metric_by("cause", "restarts_total", "Attempts that another followed.", self._restarts)
        restarted = self._rank_restarts if any(rank.role for rank in view.ranks) else None
        yield self._metric("rank_restarts_total", "This node's ranks that were restarted alone.", restarted)
        yield self._metric("stalls_total", "Reports of a stall.", self._stalls)

    def _steps(self, view: NodeView) -> Iterator[Metric]:
        self._count_steps(view)
        progress, finished = view.progress, self._forgotten + self._finished.total()
        yield self._metric("steps_total", "Steps finished with this node, redone ones too.", finished)
        yield self._metric("steps_redone_total", "Steps that restarts have lost.", self._redone)
        if progress.source:
            yield self._metric("step", "The step that the job has reached.", progress.steps)
            step_time = 1 / progress.rate if progress.rate and self._is_running else None
            yield self._metric("step_seconds", "The mean time of the latest steps.", step_time)
            yield self._metric("goodput_ratio", "The share of time spent on kept steps.", progress.goodput)

    def _ranks(self, view: NodeView) -> Iterator[Metric]:
        states = dict.fromkeys(typing.get_args(State), 0)
        for rank in view.ranks:
            states[rank.state] += 1
        yield self._metric_by("state", "ranks", "This node's ranks.", states)
        paces = {rank.rank: rank.pace for rank in view.ranks if rank.pace and rank.state != "exited"}
        labels = {
            rank.rank: {"rank": str(rank.rank - rank.offset), **({"role": rank.role} if rank.role else {})}
            for rank in view.ranks
        }
        waiting = self._metric("rank_waiting_ratio", "Time spent waiting for other ranks.")
        loading = self._metric("rank_loading_ratio", "Time spent waiting for data.")
        for number, pace in paces.items():
            self._add(waiting, pace.waiting, **labels[number])
            self._add(loading, None if pace.waiting is None else pace.loading, **labels[number])
        yield from (waiting, loading)
        excess = self._metric("rank_excess_ratio", "A slow rank's extra work, over a usual rank's.")
        for slow in view.progress.slow:
            if slow.rank in paces:  # every node knows all, and speaks for its own
                self._add(excess, slow.excess, **labels[slow.rank], cause=slow.cause or "unknown")
        yield excess

    def _commits(self, reading: NodeReading) -> Iterator[Metric]:
        commits = reading.commits
        yield self._metric("commits_total", "Commits that have become stable.", commits.count)
        if commits.count:
            yield self._metric("commit_step", "The step of the latest stable commit.", commits.step)
            yield self._metric("commit_age_seconds", "The time since then.", reading.now - commits.at)

    def _store(self, reading: NodeReading) -> Iterator[Metric]:
        traffic, server = reading.traffic, reading.server
        yield self._metric("store_heartbeats_total", "Statuses that the store has taken.", traffic.stored)
        yield self._metric("store_heartbeat_seconds_total", "The time that those took.", traffic.seconds)
        yield self._metric("store_errors_total", "Failed tries to reach the store.", traffic.errors)
        silence = reading.now - traffic.stored_at if traffic.stored else None
        yield self._metric("store_silence_seconds", "The time since the store last took a status.", silence)
        if server:
            yield self._metric(
                "store_clients", "Connections to the store that is served here.", server.clients
            )
            yield self._metric("store_keys", "Keys in it.", server.keys)
            yield self._metric("store_used_bytes", "Its memory.", server.memory)
            yield self._metric("store_limit_bytes", "The most that it may use.", server.memory_limit)

    def _metric(self, name: str, about: str, value: float | None = None) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        return self._add(Metric(f"dlaunch_{name.removesuffix('_total')}", about, kind), value)

    def _metric_by(self, label: str, name: str, about: str, values: Mapping[str, float | None]) -> Metric:
        metric = self._metric(name, about)
        for key, value in values.items():
            self._add(metric, value, **{label: key})
        return metric

    def _add(self, metric: Metric, value: float | None, **labels: str) -> Metric:
        """What is not known has no sample."""
        if value is not None:
            labels = {"job_id": self._job_id, **labels}
            labels = {name: formatting.printable(text)[:_LONGEST_LABEL] for name, text in labels.items()}
            metric.add_sample(metric.name + "_total" * (metric.type == "counter"), labels, float(value))
        return metric
