"""What a health check finds. The checks write it, and the displays only read it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, field
from typing import Literal

from dlaunch.launcher.agent import load
from dlaunch.launcher.frozen import dataclass

Status = Literal["ok", "warn", "fail", "skip"]
Fault = Literal[
    "unresolved", "no-route", "refused", "silent", "stranger", "stalled", "large-packets", "other"
]


@dataclass(frozen=True)
class Check:
    name: str
    host: str
    status: Status  # "skip" when it could not run, never "ok"
    detail: str
    fix: str | None = None  # every warning and failure has one


@dataclass(frozen=True)
class Link:
    """One direction between two hosts. A pair that was left out of the sample has none."""

    source: str
    target: str
    state: Literal["ok", "slow", "broken"]
    latency: float | None = None  # seconds for a round trip
    bandwidth: float | None = None  # bytes a second
    detail: str = ""
    fault: Fault | None = None  # why it is broken
    clock_offset: float | None = None  # seconds by which the target's clock is ahead of the source's
    clock_error: float | None = None  # the true offset is within this many seconds of that


@dataclass(frozen=True)
class Findings:
    hosts: list[str]  # distinct names, in the order to show them
    checks: list[Check]  # each bad or slow node and link has one too
    links: list[Link] = field(default_factory=list)
    bad_nodes: list[str] = field(default_factory=list)
    bad_links: list[list[str]] = field(default_factory=list)  # pairs of hosts
    slow_nodes: list[str] = field(default_factory=list)
    slow_links: list[list[str]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def overloaded(self) -> list[str]:
        """They are among the slow nodes."""
        return overloaded_hosts(self.checks)

    @property
    def status(self) -> Status:
        found = {check.status for check in self.checks}
        return "fail" if "fail" in found else "warn" if "warn" in found else "ok" if "ok" in found else "skip"


@dataclass(frozen=True)
class CheckProgress:
    stage: str  # such as "waiting for node3" or "links, round 2 of 3"
    done: int
    total: int


def overload_warning(host: str, share: float, consequence: str = "") -> Check:
    return Check(load.CHECK, host, "warn", load.describe(share, consequence), load.FIX)


def overloaded_hosts(checks: Iterable[Check]) -> list[str]:
    return [check.host for check in checks if check.name == load.CHECK]


def findings_json(findings: Findings) -> str:
    """`--json`. Fields may be added to version 1; none may change."""
    return json.dumps(
        {
            "version": 1,
            "status": findings.status,
            "bad_nodes": findings.bad_nodes,
            "bad_links": findings.bad_links,
            "slow_nodes": findings.slow_nodes,
            "slow_links": findings.slow_links,
            "checks": [asdict(check) for check in findings.checks],
            "hosts": findings.hosts,
            "links": [asdict(link) for link in findings.links],
            "seconds": round(findings.seconds, 3),
        }
    )
