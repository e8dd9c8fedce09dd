"""Samples ranks of a running job a second at a time, so that little is lost if it ends or Ctrl-C comes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dlaunch.launcher import formatting
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import JobClient, JobUnreachable, connect_to
from dlaunch.launcher.control.lookup import ControlError, FoundJob, NoSuchJob
from dlaunch.launcher.control.selection import Selection
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.views import Frame, NodeView, Profile
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.sampling.tally import coarsened
from dlaunch.store import StoreTimeout, StoreUnavailable

MOST_RANKS = 256
_SLICE = 1.0
_MOST_STACKS = 4000  # of one process
_VERDICT_PATIENCE, _POLL = 3.0, 0.1

Stacks = Counter[tuple[Frame, ...]]  # in microseconds


@dataclass
class Recording:
    job_id: str
    seconds: float = 0.0
    processes: dict[tuple[int, str], Stacks] = field(default_factory=dict)  # by rank and name
    caveats: dict[str, set[int]] = field(default_factory=dict)  # with the ranks that each is about
    cut_short: str = ""  # what ended it early
    names: RankNames = field(default_factory=RankNames)

    def add(self, profile: Profile) -> None:
        if profile.caveat:
            self.note(profile.caveat, [profile.rank])
        if profile.stacks and profile.seconds:
            key, each = (profile.rank, profile.process), 1e6 * profile.seconds / profile.rounds
            stacks = self.processes.get(key, Counter())
            for stack, count in profile.folded():
                stacks[tuple(stack)] += max(1, round(count * each))
            self.processes[key] = coarsened(stacks, _MOST_STACKS)

    def note(self, caveat: str, ranks: Sequence[int]) -> None:
        self.caveats.setdefault(caveat, set()).update(ranks)

    @property
    def title(self) -> str:
        ranks = self.names.describe(*(rank for rank, _ in self.processes))
        return f"job {self.job_id}, {ranks}, {formatting.duration(self.seconds)}"

    def in_order(self) -> list[tuple[int, str, Stacks]]:
        def order(key: tuple[int, str]) -> tuple[int, int, int]:
            kind, _, number = key[1].partition(" ")
            return key[0], {"main": 0, "threads": 1, "worker": 2}.get(kind, 3), len(number)

        return [(*key, self.processes[key]) for key in sorted(sorted(self.processes), key=order)]


def record(
    found: FoundJob,
    recording: Recording,
    ranks: Selection | None,
    seconds: float,
    say: Callable[[str], None],
) -> None:
    """Fills `recording`, which is of use at any moment. `ranks` is None for all."""
    if found.run and (job := snapshot.of_record(found.run, found.now)).is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")
    with connect_to(found) as client:
        recording.job_id = client.job_id
        wanted = _by_node(client, ranks)
        recording.names = client.state.names if client.state else RankNames()
        names = recording.names.describe(*(rank for own in wanted.values() for rank in own))
        say(f"sampling {names} of job {client.job_id} for {formatting.duration(seconds)}")
        try:
            while wanted and (left := seconds - recording.seconds) > 1e-6:
                _take_slice(client, recording, wanted, min(left, _SLICE))
            if not wanted:
                recording.cut_short = _what_became_of(client)
        except (StoreUnavailable, StoreTimeout) as error:
            has_gone = getattr(error, "reason", "") in ("gone", "refused") and client.address.startswith(
                "tcp:"
            )
            recording.cut_short = "the job ended" if has_gone else f"the store was lost ({error})"


def _by_node(client: JobClient, ranks: Selection | None) -> dict[str, list[int]]:
    world = [rank for node in client.nodes.values() for rank in node.ranks]
    if client.state is None or client.state.phase != "run" or not world:
        raise NoSuchJob(f"job {client.job_id} has no ranks running now; see: dlaunch status {client.job_id}")
    chosen = set(world if ranks is None else ranks.among(world, client.state.names, client.job_id))
    if len(chosen) > MOST_RANKS:
        raise RequestError(
            f"job {client.job_id} has {len(world)} ranks; choose up to {MOST_RANKS} with --ranks"
        )
    by_node = {node_id: sorted(chosen.intersection(node.ranks)) for node_id, node in client.nodes.items()}
    return {node_id: own for node_id, own in by_node.items() if own}


def _take_slice(
    client: JobClient, recording: Recording, wanted: dict[str, list[int]], seconds: float
) -> None:
    """Takes from `wanted` the nodes that have no more to give."""
    assert client.state
    began, ranks = time.monotonic(), tuple(rank for own in wanted.values() for rank in own)
    answers = client.ask(
        list(wanted), Query("profile", ranks=ranks, seconds=seconds), seconds + client.timeout
    )
    refusals = [view.refusal for view in answers.values() if view.refusal]
    if len(refusals) == len(wanted) and not recording.processes:
        raise ControlError(f"job {client.job_id} gives no profile: {refusals[0]}")
    if not answers and not recording.processes and not _has_moved_on(client):
        raise JobUnreachable(f"cannot profile job {client.job_id}: the nodes of these ranks do not answer")
    taken = 0.0
    for node_id, own in list(wanted.items()):
        view = answers.get(node_id)
        if view is None or view.refusal:
            recording.note(view.refusal if view else f"no answer from {client.nodes[node_id].host}", own)
        elif view.attempt <= client.state.attempt:
            for profile in view.profiles if view.attempt == client.state.attempt else ():
                recording.add(profile)
                taken = max(taken, profile.seconds)
            if not _is_done(view, own, client.state.attempt):
                continue
        del wanted[node_id]
    if wanted:  # ranks that are yet to start answer at once
        time.sleep(max(0.0, began + seconds - time.monotonic()))
    recording.seconds += seconds if wanted else taken


def _is_done(view: NodeView, ranks: Sequence[int], attempt: int) -> bool:
    exited = {rank.rank for rank in view.ranks if rank.state == "exited"}
    return view.attempt == attempt and exited.issuperset(ranks)


def _has_moved_on(client: JobClient) -> str:
    before, state = client.state, wire.read_state(client.store)
    if before is None or state is None or state.phase == "done" or state.run != before.run:
        return "the job ended"
    return "the job restarted" if state.attempt != before.attempt else ""


def _what_became_of(client: JobClient) -> str:
    deadline = time.monotonic() + _VERDICT_PATIENCE
    while not (change := _has_moved_on(client)) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return change or "the ranks ended, or could no longer be asked"
