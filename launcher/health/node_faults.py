"""Findings about nodes that never joined, were lost, froze or failed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.health.findings import Check, Findings

FROZEN = "Look on that host for a stopped or stuck process (state T or D in ps), a hung mount, or swapping."
_LOST = f"Check that its machine is up and reaches the store. {FROZEN}"
_CRASHED = "Check that the ranks' Python can import dlaunch, and run `dlaunch health-check` on that host."
_NO_STORE = "Check --store, and give every node the same token (--token-file or DLAUNCH_TOKEN)."
_LATE = (
    "Start it with the same --store, --job-id and token, check that it reaches the store, "
    "or raise --join-timeout."
)


def silent(host: str, stage: str) -> Check:
    return Check("node", host, "fail", f"it stopped answering during: {stage}", FROZEN)


def lost(host: str) -> Check:
    return Check("node", host, "fail", "it was lost during the check, which began again without it", _LOST)


def absent(
    claimed_ranks: Sequence[int | None], nnodes: tuple[int, int], names: Sequence[str], waited: float
) -> list[Check]:
    """The nodes that the check went without, each under the best name that is known."""
    missing, known = max(0, nnodes[0] - len(claimed_ranks)), dict(enumerate(names))
    if None in claimed_ranks:
        hosts = [f"missing node {number + 1}" for number in range(missing)]
    else:
        hosts = [known.get(n, f"node rank {n}") for n in range(nnodes[1]) if n not in claimed_ranks]
    detail = f"it did not join within {formatting.duration(waited)}"
    return [Check("join", host, "fail", detail, _LATE) for host in hosts[:missing]]


def of_failure(failure: Failure) -> Check:
    """A host that could not be started or was lost, or a prober that crashed."""
    name = "join" if failure.kind == "startup" and failure.rank is None else "node"
    fix = _CRASHED if failure.rank is not None else failure.hint or _LOST
    return Check(name, failure.host or "?", "fail", _detail(failure), fix)


def unfinished(here: str, outcome: Outcome) -> Check:
    """Why no findings came."""
    if (cause := outcome.cause) is None:
        fix = "Start all nodes within --join-timeout, and count every one of them in --nnodes."
        return Check("join", here, "fail", "the check went ahead without this node", fix)
    if cause.rank is not None:
        return of_failure(cause)
    name = "store" if cause.kind == "store-lost" else "join" if not outcome.attempts else "node"
    return Check(name, cause.host or here, "fail", _detail(cause), cause.hint or _NO_STORE)


def with_failures(findings: Findings, failures: Iterable[Check]) -> Findings:
    """Each takes the place of any finding with its name and host."""
    added = {(check.name, check.host): check for check in failures}
    hosts = list(dict.fromkeys([*findings.hosts, *(host for _, host in added)]))
    # A store that is lost, or a limit that is reached, is not the fault of the node that says so.
    blamed = {*findings.bad_nodes, *(host for name, host in added if name not in ("store", "time-limit"))}
    kept = [check for check in findings.checks if (check.name, check.host) not in added]
    bad_nodes = [host for host in hosts if host in blamed]
    return dataclasses.replace(findings, hosts=hosts, checks=[*kept, *added.values()], bad_nodes=bad_nodes)


def _detail(failure: Failure) -> str:
    last_line = failure.detail.strip().splitlines()[-1:]
    return ": ".join([failure.message, *(line for line in last_line if line not in failure.message)])
