"""Adds to the probers' findings what only the launcher knows: who never came, was lost, or failed."""

from __future__ import annotations

import dataclasses

from dlaunch.launcher.health import peers
from dlaunch.launcher.health.findings import Check, Findings
from dlaunch.launcher.outcome import Failure, Outcome

_FROZEN = "Look on that host for a stopped or stuck process (state T or D in ps), a hung mount, or swapping."
_FIXES = {
    "node-lost": f"Check that its machine is up and reaches the store. {_FROZEN}",
    "stall": _FROZEN,
    "store-lost": "Check the store's host, and this host's link to it.",
}
_CRASHED = "Check that the ranks' Python can import dlaunch, and run `dlaunch health-check` on that host."
_NO_STORE = "Check --store, and give every node the same token (--token-file or DLAUNCH_TOKEN)."


def silent(host: str, stage: str) -> Check:
    return Check("node", host, "fail", f"it stopped answering during: {stage}", _FROZEN)


def with_casualties(findings: Findings, outcome: Outcome) -> Findings:
    """The probers list the hosts by rank. The launcher's word on a node replaces their guess."""
    seated = findings.hosts
    unseated = [failure for failure in outcome.casualties if not _is_seated(failure, seated)]
    hosts = peers.distinct([*(name.partition("#")[0] for name in seated), *(f.host or "?" for f in unseated)])
    added = [_check("join", host, f) for host, f in zip(hosts[len(seated) :], unseated, strict=True)]
    guessed = {check.host for check in findings.checks if check.name == "node"}
    for failure in outcome.casualties:
        if failure.rank is not None and _is_seated(failure, seated):
            host = seated[failure.rank]
            if failure.kind != "stall" or host not in guessed:
                added.append(_check("node", host, failure))
    known = {(check.name, check.host) for check in added}
    return dataclasses.replace(
        findings,
        hosts=hosts,
        checks=[*(check for check in findings.checks if (check.name, check.host) not in known), *added],
        bad_nodes=[host for host in hosts if host in {*findings.bad_nodes, *(check.host for check in added)}],
    )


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


def _is_seated(failure: Failure, seated: list[str]) -> bool:
    return failure.rank is not None and failure.rank < len(seated)


def _check(name: str, host: str, failure: Failure) -> Check:
    seated = failure.rank is not None
    fix = _FIXES.get(failure.kind, _CRASHED) if seated else failure.hint or "Mend that, and check again."
    return Check("node" if seated else name, host, "fail", _detail(failure), fix)


def _detail(failure: Failure) -> str:
    last_words = failure.detail.strip().splitlines()[-1:]
    return ": ".join([failure.message, *(line for line in last_words if line not in failure.message)])
