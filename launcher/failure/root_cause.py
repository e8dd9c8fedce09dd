"""Which of several failures is to blame. Every such choice is made here. No I/O.

Hosts share no clock, so failures count in the order of their arrival, with two exceptions. Both exist
because an MPI may crash when a peer vanishes, which looks like a failure of its own and is often reported
first: a lost node counts from its last heartbeat, and a SIGKILL comes before any crash.
"""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Collection, Mapping, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure import firewalls, timeouts
from dlaunch.launcher.failure.outcome import Failure, Outcome

_CRASHES = (128 + signal.SIGSEGV, 128 + signal.SIGABRT)
_KILLED = 128 + signal.SIGKILL


class FailureLog:
    """An attempt's failures, from all nodes."""

    def __init__(self, lost: Mapping[str, Failure], now: float) -> None:
        self._found: dict[tuple[str, int | None, str], tuple[float, Failure]] = {}
        self._cut_short: set[int] = set()
        self._firewall = ""  # what to say of one, if a node has found it
        self.failed = False  # suspects alone are no failure
        self.timed_out = False  # the ranks must be found where they are now, so no cause is waited for
        for node_id, failure in lost.items():
            self.add(node_id, failure, now)

    def add(self, node_id: str, failure: Failure, when: float) -> None:
        if failure.blame == "cut-short":
            self._cut_short.update(failure.ranks)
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
        killed = any(each.kind in ("signal", "oom") and each.exit_code == _KILLED for each in failures)
        return sorted(failures, key=_is_crash) if killed else failures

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
        stopped = max(0, living_ranks - len(failed - {None}))
        return self.with_cut_short(Outcome(cause, attempts, _ranges(victims), stopped))

    def with_cut_short(self, outcome: Outcome) -> Outcome:
        return dataclasses.replace(outcome, cut_short=_ranges(self._cut_short))


def find_cause(failures: Sequence[Failure]) -> Failure:
    """The first real failure or timeout, which nothing later can explain. Without one: a rank that closed its
    groups amid an exception, or that left, while a library still needed it; then the first victim."""
    peer_gone = any(failure.blame == "peer-gone" for failure in failures)

    def doubt(failure: Failure) -> int:
        if failure.has_failed:
            return 0 if failure.blame in ("cause", "timed-out") else 3
        if failure.blame == "suspect" and peer_gone:
            return 1 if failure.kind == "exception" else 2
        return 4

    return min(failures, key=doubt)


def after_stop(failure: Failure) -> Failure:
    """Of a rank that had been told to stop."""
    return dataclasses.replace(failure, blame="victim")


def own_cause(own: Sequence[Failure], otherwise: Failure) -> Failure:
    """For a node that leaves without the coordinator's verdict. What it knows first-hand comes first,
    unless that is a crash, which the loss of the other ranks would explain."""
    return next((each for each in own if each.blame == "cause" and not _is_crash(each)), otherwise)


def own_cut_short(own: Sequence[Failure]) -> str:
    return _ranges([rank for each in own if each.blame == "cut-short" for rank in each.ranks])


def with_restarts_left(outcome: Outcome, left: int) -> Outcome:
    """Of a job that ends now. Before its first attempt, or when it is stopped, nobody expects a restart."""
    has_failed = outcome.cause is not None and outcome.cause.kind != "stopped" and outcome.attempts > 0
    return dataclasses.replace(outcome, cancelled_restarts=left) if has_failed else outcome


def job_outcome(of_nodes: Sequence[Outcome]) -> Outcome:
    """The coordinator's verdict. Where no node heard one, what the node that lasted longest knew."""
    return max(
        of_nodes,
        key=lambda each: (each.whole_job, each.attempts, not each.cause or each.cause.kind != "store-lost"),
    )


def _ranges(ranks: Collection[int]) -> str:
    return formatting.ranks(ranks) if ranks else ""


def _is_crash(failure: Failure) -> bool:
    return failure.kind == "signal" and failure.exit_code in _CRASHES
