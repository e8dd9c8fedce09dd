"""The program of a health check's job, with one rank on each node."""

from __future__ import annotations

import dataclasses
import os
import shutil
import signal
import sys
from collections.abc import Collection

from dlaunch.collectives.environment import JobEnvironment
from dlaunch.launcher import codec
from dlaunch.launcher.health import all_reduce_check, node_faults, peers
from dlaunch.launcher.health.all_reduce_check import GroupMember
from dlaunch.launcher.health.check_config import CheckConfig, ProberReport
from dlaunch.launcher.health.cluster_check import ClusterCheck, HostAnswer, LinkAnswer, LinkTargets
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.findings import CheckProgress, Findings
from dlaunch.launcher.health.host import examine
from dlaunch.launcher.health.links.listener import Listener
from dlaunch.launcher.health.links.prober import probe_round
from dlaunch.launcher.health.links.schedule import Round
from dlaunch.launcher.health.lockstep import Lockstep
from dlaunch.launcher.rank_client import RankClient
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.state import JobState, NodeSlot

# Where one command hears all probers, a few report: enough that a frozen one does not swallow the findings.
_REPORTERS = 3


class Prober:
    def __init__(self, config: CheckConfig, job: JobEnvironment) -> None:
        self._config, self._me, self._client = config, job.rank, RankClient(job)
        self._state = self._current_state()
        self._slots = self._state.slots
        self._nodes = self._all_nodes()
        names = dict(zip(self._nodes, peers.distinct([n.host for n in self._nodes.values()]), strict=True))
        self._hosts = [names.pop(slot.id) for slot in self._slots]
        self._lost_hosts = list(names.values())
        self._host = self._hosts[job.rank]
        setting, self._refusals = config.setting(self._host, os.environ)
        self._setting = dataclasses.replace(
            setting,
            store=job.store_url,
            token=job.token,
            address=self._slots[job.rank].address,
            python=config.python and (shutil.which(config.python) or config.python),
        )
        store = self._client.job_store.prefixed(f"{self._state.key_prefix}/health")
        self._secret = (store.compare_set("secret", None, os.urandom(16)) or b"").hex()
        self._lockstep = Lockstep(store, self._me, config.patience, config.time_limit, self._find_frozen)
        self._listener = Listener(self._secret)

    def run(self) -> None:
        with self._listener:
            addresses = dict(zip(self._hosts, (slot.address for slot in self._slots), strict=True))
            name = self._state.key_prefix.replace("/", ".")
            findings = ClusterCheck(self._lockstep, self, addresses, name).findings()
            findings = node_faults.with_failures(findings, map(node_faults.lost, self._lost_hosts))
            everyone = dict.fromkeys(range(len(self._slots)), findings)
            self._lockstep.step(
                "the report", everyone, self._report_findings, CheckProgress, queries.PATIENCE
            )
        if self._lockstep.silent and self._current_state():  # a frozen prober would never exit
            self._client.stop_job("the health check")

    def _current_state(self) -> JobState:
        """A prober whose agent is frozen outlives its attempt, and must then keep out of the next."""
        state, client = wire.read_state(self._client.job_store), self._client
        if state is None or state.key_prefix != f"{client.run}/{client.attempt}":
            sys.exit("the job has gone on without this prober")
        return state

    def _all_nodes(self) -> dict[str, NodeSlot]:
        """Those of the first attempt too, which may have been lost since."""
        first = self._client.job_store.compare_set(
            f"{self._state.run}/health", None, codec.dumps(self._state)
        )
        return {slot.id: slot for slot in (*codec.loads(JobState, first or b"").slots, *self._slots)}

    def _find_frozen(self, probers: Collection[int]) -> list[int]:
        """An agent that does not answer is for the rendezvous, which starts the check again without it."""
        node_ids = [self._slots[who].id for who in probers]
        views = queries.ask(
            self._client.job_store, node_ids, queries.Query("progress"), self._config.patience
        )
        return [rank.rank for view in views.values() for rank in view.ranks if rank.state == "stopped"]

    # This host's part in each step

    def report(self, progress: CheckProgress, findings: Findings | None = None) -> None:
        silent, attempt = self._lockstep.silent, self._state.attempt
        if self._config.one_reader and sum(who not in silent for who in range(self._me)) >= _REPORTERS:
            return
        claimed = [slot.claimed_rank for slot in self._nodes.values()] if findings else []
        text = codec.dumps(ProberReport(attempt, progress, findings, claimed)).decode()
        self._client.publish(text, [self._slots[who].id for who in silent] if findings else ())

    def _report_findings(self, findings: Findings) -> CheckProgress:
        self.report(done := CheckProgress("done", 1, 1), findings)
        return done

    def examine(self, limit: float) -> HostAnswer:
        setting = dataclasses.replace(self._setting, time_limit=limit)
        if self._config.own_store:
            setting = dataclasses.replace(setting, store=None, token=None, address=None)
        report = examine(self._host, setting, quick=False)
        report = dataclasses.replace(report, checks=[*self._refusals, *report.checks])
        return HostAnswer(report, self._listener.port, setting.device)

    def probe(self, targets: LinkTargets) -> LinkAnswer:
        round_ = Round([(self._host, target) for target in targets.listeners], targets.bandwidth)
        return LinkAnswer(probe_round(round_, self._host, targets.listeners, self._secret))

    def all_reduce(self, member: GroupMember, limit: float) -> Trial:
        return all_reduce_check.take_part(member, self._setting, limit)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that children are seen out
    job = JobEnvironment.current()
    assert job, "only `dlaunch health-check` runs this"
    Prober(codec.loads(CheckConfig, sys.argv[1].encode()), job).run()


if __name__ == "__main__":
    main()
