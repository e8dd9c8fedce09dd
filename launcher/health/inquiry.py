"""The course of a check across hosts: what the conductor orders, and what it makes of the answers.

It must follow from the answers alone, since a successor replays it: see conference.py.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dlaunch.launcher.health import casualties, fault_isolation, peers
from dlaunch.launcher.health.brief import HOST_SECONDS
from dlaunch.launcher.health.conference import Conductor, OutOfTime
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings, Link
from dlaunch.launcher.health.host import HostReport
from dlaunch.launcher.health.links.diagnosis import diagnose
from dlaunch.launcher.health.links.schedule import LinkSchedule
from dlaunch.launcher.health.sums import Place
from dlaunch.launcher.rendezvous.state import NodeSlot

_ROUND_SECONDS = 15.0
_SUMS_SECONDS = 30.0
_STAGES = 2  # besides the rounds of links


@dataclass(frozen=True)
class Examined:
    report: HostReport
    port: int  # of its listener
    device: str


@dataclass(frozen=True)
class Probes:
    """One host's part in a round of links."""

    addresses: dict[str, str]  # of its targets
    ports: dict[str, int]
    bandwidth: bool


@dataclass(frozen=True)
class Probed:
    links: list[Link]


class Inquiry:
    def __init__(self, conductor: Conductor, seats: Sequence[NodeSlot], run: str) -> None:
        self._conductor, self._run = conductor, run
        self._hosts = peers.distinct([seat.host for seat in seats])
        self._addresses = {host: seat.address for host, seat in zip(self._hosts, seats, strict=True)}
        self._number = {host: number for number, host in enumerate(self._hosts)}
        self._examined: dict[str, Examined] = {}
        self._survey = LinkSchedule(self._hosts)
        self._sums = 0

    def findings(self) -> Findings:
        sums: list[Check] = []
        unfinished = ["host", "links", fault_isolation.NAME] if len(self._hosts) > 1 else ["host"]
        try:
            self._examine()
            del unfinished[:1]
            self._measure_links()
            del unfinished[:1]
            sums = self._check_sums()
            unfinished = []
        except OutOfTime:
            pass
        links = diagnose(self._survey.hosts, self._survey.links) if self._survey.links else Findings([], [])
        reports = {host: examined.report for host, examined in self._examined.items()}
        silent = [
            casualties.silent(self._hosts[who], at) for who, at in sorted(self._conductor.silent.items())
        ]
        own = [*silent, *(check for report in reports.values() for check in report.checks), *sums]
        bad = {*links.bad_nodes, *(check.host for check in own if check.status == "fail")}
        speed = peers.compare_compute({host: report.compute for host, report in reports.items()})
        slow = {*links.slow_nodes, *(check.host for check in speed if check.status == "warn")}
        versions = {host: report.versions for host, report in reports.items() if report.versions}
        return dataclasses.replace(
            links,
            hosts=self._hosts,
            checks=[*own, *peers.compare_versions(versions), *speed, *links.checks, *self._late(unfinished)],
            bad_nodes=[host for host in self._hosts if host in bad],
            slow_nodes=[host for host in self._hosts if host in slow],
        )

    def _late(self, unfinished: list[str]) -> list[Check]:
        if not unfinished:
            return []
        why = "the time limit came first"
        judged = {"links"} if self._survey.links else set()
        skipped = [
            Check(name, host, "skip", why)
            for name in unfinished
            if name not in judged
            for host in self._living()
        ]
        detail = f"the time limit cut the check short; not finished: {', '.join(unfinished)}"
        return [*skipped, Check("time-limit", self._hosts[0], "warn", detail, "Raise --time-limit.")]

    def _living(self) -> list[str]:
        return [host for host in self._hosts if self._number[host] not in self._conductor.silent]

    def _progress(self, stage: str) -> CheckProgress:
        done = bool(self._examined) + self._survey.rounds_done
        return CheckProgress(stage, done, _STAGES + self._survey.rounds_expected)

    def _examine(self) -> None:
        parts = {number: host for host, number in self._number.items()}
        answers = self._conductor.ask("examine", parts, Examined, self._progress("each host"), HOST_SECONDS)
        self._examined = {self._hosts[who]: examined for who, examined in answers.items()}

    def _measure_links(self) -> None:
        self._drop_silent()
        for round_ in self._survey:
            parts: dict[int, Probes] = {}
            for source, target in round_.probes:
                part = parts.setdefault(self._number[source], Probes({}, {}, round_.bandwidth))
                part.addresses[target], part.ports[target] = (
                    self._addresses[target],
                    self._examined[target].port,
                )
            # A target answers too, so that a frozen one is found before its links are blamed.
            for _, target in round_.probes:
                parts.setdefault(self._number[target], Probes({}, {}, round_.bandwidth))
            stage = f"links, round {self._survey.rounds_done + 1} of {self._survey.rounds_expected}"
            answers = self._conductor.ask("probe", parts, Probed, self._progress(stage), _ROUND_SECONDS)
            self._survey.record(link for probed in answers.values() for link in probed.links)
            self._drop_silent()

    def _drop_silent(self) -> None:
        for host in set(self._survey.hosts) - set(self._living()):
            self._survey.drop(host)

    def _check_sums(self) -> list[Check]:
        living = self._living()
        if len(self._hosts) < 2:
            return []
        out = {host: "its own all-reduce did not work" for host in living if not self._sums_alone(host)}
        devices = [self._examined[host].device for host in living]
        usual = max(devices, key=devices.count, default="")
        odd = {host: device for host, device in zip(living, devices, strict=True) if device != usual}
        out |= dict.fromkeys(odd, "its ranks would run on another kind of device")
        broken = [(link.source, link.target) for link in self._survey.links if link.state == "broken"]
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
                parts[self._number[host]] = Place(f"sums.{self._run}.{self._sums}", len(group), node_rank)
        progress = self._progress("all-reduce across hosts")
        answers = self._conductor.ask("sum", parts, Trial, progress, _SUMS_SECONDS)
        if self._conductor.was_cut_short and any(trial.state == "error" for trial in answers.values()):
            raise OutOfTime  # which is no host's fault
        return {self._hosts[who]: trial for who, trial in answers.items()}


def _odd_devices(odd: Iterable[tuple[str, str]], usual: str) -> list[Check]:
    fix = f"Run the check with --device {usual} to see what this host lacks, or use --device cpu everywhere."
    return [
        Check("placement", host, "fail", f"its ranks would run on the {device}, others' on the {usual}", fix)
        for host, device in odd
    ]
