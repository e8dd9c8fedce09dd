"""What is known of a job at one moment: from its agents if they answer, and otherwise from its record."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal

from dlaunch.launcher.control.client import ExpectedNode, JobClient, JobUnreachable, connect_to
from dlaunch.launcher.control.lookup import FoundJob
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.record.archive import Run
from dlaunch.launcher.record.entry import Entry
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.steps.figures import History, JobProgress

# "dead": it left no verdict and has stopped writing its record. "unknown": it may have died just now.
State = Literal["running", "ended", "dead", "unknown"]

_JSON_VERSION = 1
_RANK_FIELDS = (
    *("rank", "host", "pid", "state", "status", "cpu_percent", "memory"),
    *("collective", "waited", "collectives", "idle", "gpu_percent", "gpu_memory", "program"),
)
_PACE_FIELDS = ("step", "step_seconds", "waiting", "loading")


@dataclass(frozen=True)
class Snapshot:
    job_id: str
    state: State
    store: str = ""
    program: str = ""
    is_live: bool = False  # the agents have just answered
    age: float | None = None  # of the record, when that is the source
    elapsed: float | None = None
    problem: str = ""  # why the agents could not be asked
    nodes: list[NodeView] = field(default_factory=list)
    silent: list[ExpectedNode] = field(default_factory=list)
    output: dict[int, list[str]] = field(default_factory=dict)
    notes: list[tuple[float, str]] = field(default_factory=list)  # with their ages, oldest first
    exit_code: int | None = None
    verdict: str = ""
    histories: list[History] = field(default_factory=list)  # from the record, also of nodes that have left
    assigned_names: RankNames = field(default_factory=RankNames)  # with the roles of silent nodes

    @functools.cached_property
    def names(self) -> RankNames:
        return RankNames(tuple(sorted({*self.assigned_names.worlds, *RankNames.of(self.ranks).worlds})))

    @property
    def ranks(self) -> list[RankView]:
        ranks = {rank.rank: rank for node in self.nodes for rank in node.ranks}
        return [ranks[number] for number in sorted(ranks)]

    @property
    def attempt(self) -> int:
        return max((node.attempt for node in self.nodes), default=-1)

    @property
    def progress(self) -> JobProgress:
        """By the node that has seen most of the job."""
        attempt = self.attempt
        known = [node.progress for node in self.nodes if node.attempt == attempt]
        best = max(known, key=lambda p: (p.steps_redone or 0, p.steps), default=JobProgress())
        slow = {each.rank: each for progress in (*known, best) for each in progress.slow}
        return dataclasses.replace(
            best, slow=sorted(slow.values(), key=lambda each: (-each.excess, each.rank))
        )

    @property
    def is_over(self) -> bool:
        return self.state in ("ended", "dead")


def take(found: FoundJob, kind: Literal["status", "stacks"] = "status") -> Snapshot:
    try:
        with connect_to(found) as client:
            if snapshot := _ask(found, client, kind):
                return snapshot
        problem = (
            f"none of the nodes of job {client.job_id} answers at {client.address}; it has probably died"
        )
    except JobUnreachable as error:
        problem = str(error)
    if (found := found.reread()).run is None:
        raise JobUnreachable(problem)
    snapshot = of_record(found.run, found.now)
    if snapshot.state == "ended":
        return snapshot
    state = "unknown" if snapshot.state == "running" else snapshot.state
    return dataclasses.replace(snapshot, problem=problem, state=state)


def of_record(run: Run, now: float) -> Snapshot:
    entries = [node.entry for node in run.nodes]
    attempt = max(entry.view.attempt for entry in entries)
    current = [entry for entry in entries if entry.view.attempt == attempt]
    running = run.seems_alive(now)
    # A node that left early, or was turned away, does not speak for the job.
    ended = [] if running else [entry for entry in current if entry.exit_code is not None]
    if ended and run.last.entry.exit_code is None and _outlived_the_rest(run):
        ended = []
    notes = {note.text: now - node.began - note.elapsed for node in run.nodes for note in node.entry.notes}
    return Snapshot(
        run.job_id,
        "running" if running else "ended" if ended else "dead",
        run.store,
        run.last.entry.program,
        age=max(0.0, now - run.last.written),
        elapsed=(now if running else run.last.written) - run.began,
        nodes=_node_views(current),
        output={int(rank): lines for entry in current for rank, lines in entry.output.items() if lines},
        notes=sorted(((max(0.0, age), text) for text, age in notes.items()), reverse=True),
        exit_code=ended[-1].exit_code if ended else None,
        verdict=ended[-1].verdict if ended else "",
        histories=[entry.view.history for entry in entries if entry.view.history],
    )


def _node_views(entries: list[Entry]) -> list[NodeView]:
    """Each node's own. For a host that does not share this home, what its launcher heard of it."""
    views = [entry.view for entry in entries if not entry.is_launcher]
    known = {view.host for view in views}
    for heard in (entry.view for entry in entries if entry.is_launcher):
        by_host: dict[str, list[RankView]] = {}
        for rank in heard.ranks:
            by_host.setdefault(rank.host, []).append(rank)
        views += [dataclasses.replace(heard, host=h, ranks=r) for h, r in by_host.items() if h not in known]
    return views or [entry.view for entry in entries]


def _outlived_the_rest(run: Run) -> bool:
    ended = max(node.written for node in run.nodes if node.entry.exit_code is not None)
    return run.last.written - ended > run.last.entry.period


def _ask(found: FoundJob, client: JobClient, kind: Literal["status", "stacks"]) -> Snapshot | None:
    answers = {}
    if client.nodes:
        answers = client.ask(list(client.nodes), queries.Query(kind), client.timeout)
    if not answers:
        state = wire.read_state(client.store)
        if state and state.phase == "done" and state.outcome and found.run is None:
            return _of_outcome(client, state.outcome)
        return None
    recorded = Snapshot(client.job_id, "running")
    if found.run and any(node.entry.view.id in answers or node.entry.is_launcher for node in found.run.nodes):
        recorded = of_record(found.run, found.now)
    return Snapshot(
        client.job_id,
        "running",
        client.address,
        recorded.program,
        is_live=True,
        elapsed=recorded.elapsed,
        nodes=sorted(answers.values(), key=lambda view: view.attempt),
        silent=[node for node_id, node in client.nodes.items() if node_id not in answers],
        output=recorded.output,
        notes=recorded.notes,
        histories=[view.history for view in answers.values() if view.history] + recorded.histories,
        assigned_names=client.state.names if client.state else RankNames(),
    )


def _of_outcome(client: JobClient, outcome: Outcome) -> Snapshot:
    text = verdict.of_job(client.job_id, outcome)
    return Snapshot(client.job_id, "ended", client.address, exit_code=outcome.exit_code, verdict=text)


def as_json(job: Snapshot | None, others: Sequence[Snapshot]) -> dict[str, Any]:
    """For `dlaunch status --json`. Within a version, fields are only ever added."""
    return {
        "version": _JSON_VERSION,
        "job": job and _job_as_json(job),
        "others": [_job_as_json(other) for other in others],
    }


def _job_as_json(job: Snapshot) -> dict[str, Any]:
    nodes = [
        (node.host, job.is_live, node.activity, [rank.rank for rank in node.ranks]) for node in job.nodes
    ]
    nodes += [(node.host, False, "", list(node.ranks)) for node in job.silent]
    return {
        "job_id": job.job_id,
        "state": job.state,
        "live": job.is_live,
        "age": job.age,
        "elapsed": job.elapsed,
        "problem": job.problem,
        "store": job.store,
        "program": job.program,
        "attempts": job.attempt + 1 if job.nodes else None,
        "restarts": max(job.attempt, 0) if job.nodes else None,
        "exit_code": job.exit_code,
        "verdict": job.verdict,
        "nodes": [dict(zip(("host", "answered", "activity", "ranks"), node, strict=True)) for node in nodes],
        "ranks": list(map(_rank_as_json, job.ranks)),
        "output": {job.names.label(rank): lines for rank, lines in sorted(job.output.items())},
        "notes": [{"age": age, "text": text} for age, text in job.notes],
        **_progress_as_json(job.progress),
    }


def _rank_as_json(rank: RankView) -> dict[str, Any]:
    pace = {name: rank.pace and getattr(rank.pace, name) for name in _PACE_FIELDS}
    place = {"rank": rank.rank - rank.offset, "role": rank.role, "job_rank": rank.rank} if rank.role else {}
    return {name: getattr(rank, name) for name in _RANK_FIELDS} | pace | place


def _progress_as_json(progress: JobProgress) -> dict[str, Any]:
    counted = {name: getattr(progress, name) for name in ("steps", "rate", "steps_redone", "goodput")}
    return {
        **(counted if progress.source else dict.fromkeys(counted)),
        "step_source": progress.source,
        "host_time": progress.is_host_time,
        "slow": [each.as_json() for each in progress.slow],
    }
