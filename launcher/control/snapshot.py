"""What is known of a job at one moment: from its agents if they answer, and otherwise from its record."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from dlaunch.launcher.control.client import Contact, Expected, reach
from dlaunch.launcher.control.errors import OutOfReach
from dlaunch.launcher.control.lookup import Target
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.record.archive import Run
from dlaunch.launcher.rendezvous import queries

# "dead": it left no verdict and has stopped writing its record. "unknown": it may have died just now.
State = Literal["running", "ended", "dead", "unknown"]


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
    silent: list[Expected] = field(default_factory=list)
    output: dict[int, list[str]] = field(default_factory=dict)
    notes: list[tuple[float, str]] = field(default_factory=list)  # with their ages, oldest first
    exit_code: int | None = None
    verdict: str = ""

    @property
    def ranks(self) -> list[RankView]:
        ranks = {rank.rank: rank for node in self.nodes for rank in node.ranks}
        return [ranks[number] for number in sorted(ranks)]

    @property
    def attempt(self) -> int:
        return max((node.attempt for node in self.nodes), default=-1)

    @property
    def is_over(self) -> bool:
        return self.state in ("ended", "dead")


def take(target: Target, kind: Literal["status", "stacks"] = "status") -> Snapshot:
    try:
        with reach(target) as contact:
            if snapshot := _ask(target, contact, kind):
                return snapshot
        problem = (
            f"none of the nodes of job {contact.job_id} answers at {contact.store}; it has probably died"
        )
    except OutOfReach as error:
        problem = str(error)
    if (target := target.reread()).run is None:
        raise OutOfReach(problem)
    snapshot = of_record(target.run, target.now)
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
        run.last.entry.store,
        run.last.entry.program,
        age=max(0.0, now - run.last.written),
        elapsed=(now if running else run.last.written) - run.began,
        nodes=[entry.view for entry in current],
        output={int(rank): lines for entry in current for rank, lines in entry.output.items() if lines},
        notes=sorted(((max(0.0, age), text) for text, age in notes.items()), reverse=True),
        exit_code=ended[-1].exit_code if ended else None,
        verdict=ended[-1].verdict if ended else "",
    )


def _outlived_the_rest(run: Run) -> bool:
    ended = max(node.written for node in run.nodes if node.entry.exit_code is not None)
    return run.last.written - ended > run.last.entry.period


def _ask(target: Target, contact: Contact, kind: Literal["status", "stacks"]) -> Snapshot | None:
    answers = {}
    if contact.nodes:
        answers = contact.ask(list(contact.nodes), queries.Query(kind), contact.patience)
    if not answers:
        plan = queries.read_state(contact.keys)
        if plan and plan.phase == "done" and plan.outcome and target.run is None:
            return _of_outcome(contact, plan.outcome)
        return None
    recorded = Snapshot(contact.job_id, "running")
    if target.run and any(node.entry.view.id in answers for node in target.run.nodes):
        recorded = of_record(target.run, target.now)
    return Snapshot(
        contact.job_id,
        "running",
        contact.store,
        recorded.program,
        is_live=True,
        elapsed=recorded.elapsed,
        nodes=sorted(answers.values(), key=lambda view: view.attempt),
        silent=[node for node_id, node in contact.nodes.items() if node_id not in answers],
        output=recorded.output,
        notes=recorded.notes,
    )


def _of_outcome(contact: Contact, outcome: Outcome) -> Snapshot:
    text = verdict.describe(outcome, outcome.cause, f"job {contact.job_id}") if outcome.cause else ""
    return Snapshot(contact.job_id, "ended", contact.store, exit_code=outcome.exit_code, verdict=text)
