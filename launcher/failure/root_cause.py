"""Which of several failures is to blame. Every such choice is made here. No I/O.

Hosts share no clock, so failures count in the order of their arrival, with two exceptions. Both exist
because an MPI may crash when a peer vanishes, which looks like a failure of its own and is often reported
first: a lost node counts from its last heartbeat, and a SIGKILL comes before any crash. It also comes
before the failures of other worlds.
"""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Mapping, Sequence

from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure import firewalls, timeouts
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rank_names import RankNames, is_spawned, origin

_CRASHES = (128 + signal.SIGSEGV, 128 + signal.SIGABRT)
_KILLED = 128 + signal.SIGKILL


class FailureLog:
    """An attempt's failures, from all nodes."""

    def __init__(self, lost: Mapping[str, Failure], now: float) -> None:
        self._found: dict[tuple[str, int | None, str], tuple[float, Failure]] = {}
        self._cut_short: dict[tuple[str, int], Failure] = {}
        self._firewall = ""  # what to say of one, if a node has found it
        self.failed = False  # suspects alone are no failure
        self.timed_out = False  # the ranks must be found where they are now, so no cause is waited for
        for node_id, failure in lost.items():
            self.add(node_id, failure, now)

    def add(self, node_id: str, failure: Failure, when: float) -> None:
        if failure.blame == "cut-short":
            self._cut_short[node_id, failure.offset] = failure
            return
        if failure.blame == "blocked":
            self._firewall = self._firewall or failure.hint
            return
        key = node_id, *failure.key
        self._found[key] = self._found.get(key, (when,))[0], failure
        self.failed = self.failed or failure.has_failed
        self.timed_out = self.timed_out or failure.blame == "timed-out"

    @property
    def has_cause(self) -> bool:
        return any(failure.blame == "cause" for _, failure in self._found.values())

    def in_order(self) -> list[Failure]:
        failures = [failure for _, failure in sorted(self._found.values(), key=lambda found: found[0])]
        # No peer's failure brings a SIGKILL about.
        killed = {each.role for each in failures if _was_killed(each)}

        def may_follow(failure: Failure) -> bool:
            return _is_crash(failure) or (failure.rank is not None and failure.role not in killed)

        return sorted(failures, key=may_follow) if killed else failures

    def judge(self, attempts: int, living_ranks: int) -> Outcome:
        """`living_ranks` counts those of the nodes that were not lost."""
        failures = self.in_order()
        cause = find_cause(failures)
        lacks_peer = firewalls.may_explain(cause)
        if cause.blame == "timed-out":
            cause = timeouts.explain(cause, failures)
        if lacks_peer and self._firewall:
            cause = dataclasses.replace(cause, hint=f"{self._firewall}\n{cause.hint}".rstrip())
        failed = {cause.rank, *(each.rank for each in failures if each.has_failed)}
        victims = [rank for rank in failed if rank is not None and rank != cause.rank]
        spawned = {each.rank for each in failures if is_spawned(each)}  # which `living_ranks` leaves out
        stopped = max(0, living_ranks - len(failed - spawned - {None}))
        return self.with_cut_short(
            Outcome(cause, attempts, RankNames.of(failures).describe(*victims), stopped)
        )

    def with_cut_short(self, outcome: Outcome) -> Outcome:
        return dataclasses.replace(outcome, cut_short=own_cut_short(list(self._cut_short.values())))


def find_cause(failures: Sequence[Failure]) -> Failure:
    """The first real failure or timeout, which nothing later can explain. Without one: a rank that lost a
    connection, closed its groups amid an exception, or left, while a library still needed it; then any that
    lost a connection; then the first victim."""
    peer_gone = {origin(failure) for failure in failures if failure.blame == "peer-gone"}  # in these worlds

    def doubt(failure: Failure) -> int:
        if failure.blame == "disconnected":
            return 1 if origin(failure) in peer_gone else 4
        if failure.has_failed:
            return 0 if failure.blame in ("cause", "timed-out") else 5
        if failure.blame == "suspect" and origin(failure) in peer_gone:
            return 2 if failure.kind == "exception" else 3
        return 6

    return min(failures, key=doubt)


def after_stop(failure: Failure) -> Failure:
    """Of a rank that had been told to stop."""
    return dataclasses.replace(failure, blame="victim")


def own_cause(own: Sequence[Failure], otherwise: Failure) -> Failure:
    """For a node that leaves without the coordinator's verdict. What it knows first-hand comes first,
    unless that is a crash, which the loss of the other ranks would explain."""
    return next((each for each in own if each.blame == "cause" and not _is_crash(each)), otherwise)


def own_cut_short(own: Sequence[Failure]) -> str:
    records = [each for each in own if each.blame == "cut-short"]
    return RankNames.of(records).describe(*(rank for each in records for rank in each.ranks))


def with_restarts_left(outcome: Outcome, left: int) -> Outcome:
    """Of a job that ends now. Before its first attempt, or when it is stopped, nobody expects a restart."""
    has_failed = outcome.cause is not None and outcome.cause.kind != "stopped" and outcome.attempts > 0
    return dataclasses.replace(outcome, cancelled_restarts=left) if has_failed else outcome


def job_outcome(of_nodes: Sequence[Outcome]) -> Outcome:
    """The coordinator's verdict. Where no node heard one, what the node that lasted longest knew."""
    # A node may have failed after the verdict, in its last write of the state.
    if failed := [each for each in of_nodes if each.whole_job and each.exit_code == EXIT_LAUNCHER]:
        return failed[0]
    return max(
        of_nodes,
        key=lambda each: (each.whole_job, each.attempts, not each.cause or each.cause.kind != "store-lost"),
    )


def _was_killed(failure: Failure) -> bool:
    return failure.kind in ("signal", "oom") and failure.exit_code == _KILLED


def _is_crash(failure: Failure) -> bool:
    return failure.kind == "signal" and failure.exit_code in _CRASHES
