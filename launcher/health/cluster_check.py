"""The course of a check across hosts: its steps, and what their answers come to.

Every prober runs it, so it must follow from the answers alone: see lockstep.py.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Protocol

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health import fault_isolation, node_faults, peers
from dlaunch.launcher.health.all_reduce_check import GroupMember
from dlaunch.launcher.health.check_config import HOST_SECONDS
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings, Link, overloaded_hosts
from dlaunch.launcher.health.host import HostReport
from dlaunch.launcher.health.links.diagnosis import diagnose
from dlaunch.launcher.health.links.schedule import LinkSchedule
from dlaunch.launcher.health.lockstep import Lockstep, OutOfTime

_ROUND_SECONDS = 15.0
_SUMS_SECONDS = 30.0
_STAGES = 2  # besides the rounds of links


@dataclass(frozen=True)
class HostAnswer:
    report: HostReport
    port: int  # of its listener
    device: str


@dataclass(frozen=True)
class LinkTargets:
    """One host's part in a round of links."""

    listeners: dict[str, tuple[str, int]]
    bandwidth: bool


@dataclass(frozen=True)
class LinkAnswer:
    links: list[Link]


class LocalHost(Protocol):
    def report(self, progress: CheckProgress) -> None: ...

    def examine(self, limit: float) -> HostAnswer: ...

    def probe(self, targets: LinkTargets) -> LinkAnswer: ...

    def all_reduce(self, member: GroupMember, limit: float) -> Trial: ...


class _HeldUpByLoad(Exception):
    """An all-reduce in which an overloaded host took part did not end in time."""


class ClusterCheck:
    """`addresses` has the hosts in the order of their ranks. `name` is this check's alone."""

    def __init__(self, lockstep: Lockstep, here: LocalHost, addresses: dict[str, str], name: str) -> None:
        self._lockstep, self._here, self._addresses, self._name = lockstep, here, addresses, name
        self._hosts = list(addresses)
        self._number = {host: number for number, host in enumerate(self._hosts)}
        self._examined: dict[str, HostAnswer] = {}
        self._schedule = LinkSchedule(self._hosts)
        self._overloaded: list[str] = []
        self._sums = 0

    def findings(self) -> Findings:
        sums: list[Check] = []
        unfinished = ["host", "links", fault_isolation.NAME] if len(self._hosts) > 1 else ["host"]
        try:
            self._examine()
            del unfinished[:1]
            self._measure_links()
            del unfinished[:1]
            try:
                sums = self._check_sums([])
            except _HeldUpByLoad:
                sums = self._check_sums(self._overloaded)
            unfinished = []
        except OutOfTime:
            pass
        measured = [link for link in self._schedule.links if not self._is_held_up(link)]
        links = diagnose(self._schedule.hosts, measured) if measured else Findings([], [])
        reports = {host: examined.report for host, examined in self._examined.items()}
        silent = [
            node_faults.silent(self._hosts[who], at) for who, at in sorted(self._lockstep.silent.items())
        ]
        own = [*silent, *(check for report in reports.values() for check in report.checks), *sums]
        bad = {*links.bad_nodes, *(check.host for check in own if check.status == "fail")}
        speed = peers.compare_compute({host: report.compute for host, report in reports.items()})
        slow = {
            *self._overloaded,
            *links.slow_nodes,
            *(check.host for check in speed if check.status == "warn"),
        }
        versions = {host: report.versions for host, report in reports.items() if report.versions}
        return dataclasses.replace(
            links,
            hosts=self._hosts,
            checks=[*own, *peers.compare_versions(versions), *speed, *links.checks, *self._late(unfinished)],
            bad_nodes=[host for host in self._hosts if host in bad],
            slow_nodes=[host for host in self._hosts if host in slow],
        )

    def _is_held_up(self, link: Link) -> bool:
        """The kernel took the connection, and then a process that waits for a core had to answer."""
        return link.fault == "stalled" and not {link.source, link.target}.isdisjoint(self._overloaded)

    def _late(self, unfinished: list[str]) -> list[Check]:
        if not unfinished:
            return []
        why = "the time limit came first"
        judged = {"links"} if self._schedule.links else set()
        skipped = [
            Check(name, host, "skip", why)
            for name in unfinished
            if name not in judged
            for host in self._living()
        ]
        detail = f"the time limit cut the check short; not finished: {', '.join(unfinished)}"
        return [*skipped, Check("time-limit", self._hosts[0], "warn", detail, "Raise --time-limit.")]

    def _living(self) -> list[str]:
        return [host for host in self._hosts if self._number[host] not in self._lockstep.silent]

    def _begin(self, stage: str, seconds: float) -> float:
        """Returns how long the stage may take."""
        allowed, done = self._lockstep.allow(seconds), bool(self._examined) + self._schedule.rounds_done
        self._here.report(CheckProgress(stage, done, _STAGES + self._schedule.rounds_expected))
        return allowed

    def _examine(self) -> None:
        limit = self._begin(stage := "each host", HOST_SECONDS)
        parts = dict.fromkeys(self._number.values(), limit)
        answers = self._lockstep.step(stage, parts, self._here.examine, HostAnswer, limit)
        self._examined = {self._hosts[who]: examined for who, examined in answers.items()}
        self._overloaded = overloaded_hosts(
            check for each in answers.values() for check in each.report.checks
        )

    def _measure_links(self) -> None:
        self._drop_silent()
        for round_ in self._schedule:
            # A target answers too, so that a frozen one is found before its links are blamed.
            hosts = {host for pair in round_.probes for host in pair}
            parts = {self._number[host]: LinkTargets({}, round_.bandwidth) for host in hosts}
            for source, target in round_.probes:
                listener = self._addresses[target], self._examined[target].port
                parts[self._number[source]].listeners[target] = listener
            stage = f"links, round {self._schedule.rounds_done + 1} of {self._schedule.rounds_expected}"
            limit = self._begin(stage, _ROUND_SECONDS)
            answers = self._lockstep.step(stage, parts, self._here.probe, LinkAnswer, limit)
            self._schedule.record(link for probed in answers.values() for link in probed.links)
            self._drop_silent()

    def _drop_silent(self) -> None:
        for host in sorted(set(self._schedule.hosts) - set(self._living())):
            self._schedule.drop(host)

    def _check_sums(self, overloaded: list[str]) -> list[Check]:
        living = self._living()
        if len(self._hosts) < 2:
            return []
        out = {host: "its own all-reduce did not work" for host in living if not self._sums_alone(host)}
        out |= dict.fromkeys(overloaded, "it is overloaded, and the all-reduce did not end in time")
        devices = [self._examined[host].device for host in living]
        usual = max(devices, key=devices.count, default="")
        odd = {host: device for host, device in zip(living, devices, strict=True) if device != usual}
        out |= dict.fromkeys(odd, "its ranks would run on another kind of device")
        broken = [(link.source, link.target) for link in self._schedule.links if link.state == "broken"]
        group = fault_isolation.well_connected([host for host in living if host not in out], broken)
        if len(group) < 2:
            out |= dict.fromkeys(group, "no sound host is within its reach")
            group = []
        checks = [
            Check(fault_isolation.NAME, host, "skip", out.get(host, "left out because of a broken link"))
            for host in living
            if host not in group
        ]
        return [
            *_odd_devices(odd.items(), usual),
            *checks,
            *(fault_isolation.check_sums(group, self._sum) if group else []),
        ]

    def _sums_alone(self, host: str) -> bool:
        checks = self._examined[host].report.checks
        return not any(check.name == "all-reduce" and check.status == "fail" for check in checks)

    def _sum(self, groups: list[list[str]]) -> dict[str, Trial]:
        parts = {}
        for group in groups:
            self._sums += 1
            for node_rank, host in enumerate(group):
                parts[self._number[host]] = GroupMember(
                    f"sums.{self._name}.{self._sums}", len(group), node_rank
                )
        limit = self._begin(stage := "all-reduce across hosts", _SUMS_SECONDS)
        answers = self._lockstep.step(
            stage, parts, lambda part: self._here.all_reduce(part, limit), Trial, limit
        )
        if self._lockstep.was_cut_short and any(trial.state == "error" for trial in answers.values()):
            raise OutOfTime  # which is no host's fault
        trials = {self._hosts[who]: trial for who, trial in answers.items()}
        if all(trial.state != "wrong" for trial in trials.values()) and any(
            trials[host].is_late for host in self._overloaded if host in trials
        ):
            raise _HeldUpByLoad
        return trials


def _odd_devices(odd: Iterable[tuple[str, str]], usual: str) -> list[Check]:
    fix = f"Run the check with --device {usual} to see what this host lacks, or use --device cpu everywhere."
    return [
        Check("placement", host, "fail", f"its ranks would run on the {device}, others' on the {usual}", fix)
        for host, device in odd
    ]
