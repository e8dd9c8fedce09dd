"""Adds to the probers' findings what only the launcher knows: who never came, was lost, or failed."""

from __future__ import annotations

import dataclasses

from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.health import peers
from dlaunch.launcher.health.findings import Check, Findings

FROZEN = "Look on that host for a stopped or stuck process (state T or D in ps), a hung mount, or swapping."
_FIXES = {
    "node-lost": f"Check that its machine is up and reaches the store. {FROZEN}",
    "stall": FROZEN,
}
_CRASHED = "Check that the ranks' Python can import dlaunch, and run `dlaunch health-check` on that host."
_NO_STORE = "Check --store, and give every node the same token (--token-file or DLAUNCH_TOKEN)."


def silent(host: str, stage: str) -> Check:
    return Check("node", host, "fail", f"it stopped answering during: {stage}", FROZEN)


def with_casualties(findings: Findings, outcome: Outcome, *, by_rank: bool) -> Findings:
    """`by_rank` says that the findings are the probers', which list every seated host in order."""
    known, added = findings.hosts, []
    absent = [failure for failure in outcome.casualties if failure.rank is None]
    names = peers.distinct([*(name.partition("#")[0] for name in known), *(f.host or "?" for f in absent)])
    for failure in outcome.casualties:
        if failure.rank is not None:
            added.append(_check(known[failure.rank] if by_rank else failure.host or "?", failure))
    # The probers know better what a frozen one was doing, and the launcher why one ended.
    guesses = {check.host: check for check in findings.checks if check.name == "node"}
    added = [guesses.get(check.host, check) if check.fix == FROZEN else check for check in added]
    added += [_check(host, failure) for host, failure in zip(names[len(known) :], absent, strict=True)]
    blamed = {check.host for check in added}
    kept = [check for check in findings.checks if check.name != "node" or check.host not in blamed]
    hosts = list(dict.fromkeys([*known, *(check.host for check in added)]))
    bad_nodes = [host for host in hosts if host in blamed or host in findings.bad_nodes]
    return dataclasses.replace(findings, hosts=hosts, checks=[*kept, *added], bad_nodes=bad_nodes)


def unfinished(here: str, outcome: Outcome) -> Check | None:
    """Why no findings came, unless the casualties say so."""
    cause = outcome.cause
    if cause is None:
        if any(failure.rank is not None for failure in outcome.casualties):
            return None
        fix = "Start all nodes within --join-timeout, and count every one of them in --nnodes."
        return Check("join", here, "fail", "the check went ahead without this node", fix)
    name = "store" if cause.kind == "store-lost" else "join" if not outcome.attempts else "node"
    return Check(name, cause.host or here, "fail", _detail(cause), cause.hint or _NO_STORE)


def _check(host: str, failure: Failure) -> Check:
    if failure.rank is not None:
        return Check("node", host, "fail", _detail(failure), _FIXES.get(failure.kind, _CRASHED))
    name = "join" if failure.kind == "startup" else "node"
    return Check(name, host, "fail", _detail(failure), failure.hint or _FIXES["node-lost"])


def _detail(failure: Failure) -> str:
    last_words = failure.detail.strip().splitlines()[-1:]
    return ": ".join([failure.message, *(line for line in last_words if line not in failure.message)])
