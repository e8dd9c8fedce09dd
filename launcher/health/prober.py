"""The program of a health check's job, with one rank on each node. It carries out the conductor's orders."""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
import time
from typing import Any

from dlaunch.collectives.environment import JobEnvironment
from dlaunch.launcher import codec
from dlaunch.launcher.health import peers, relay, sums
from dlaunch.launcher.health.brief import Brief
from dlaunch.launcher.health.conference import LAST, Attendant, Conductor, Order
from dlaunch.launcher.health.host import examine
from dlaunch.launcher.health.inquiry import Examined, Inquiry, Probed, Probes
from dlaunch.launcher.health.links.listener import Listener
from dlaunch.launcher.health.links.prober import probe_round
from dlaunch.launcher.health.links.schedule import Round
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, connect

# Where one command hears all probers, a few speak: enough that a frozen agent does not swallow the findings.
_SPEAKERS = 3


class Prober:
    def __init__(self, brief: Brief, nproc: int | None, job: JobEnvironment, store: Store) -> None:
        self._brief, self._me = brief, job.rank
        self._deadline = time.monotonic() + brief.time_limit
        self._keys = store.prefixed(job.key_prefix).prefixed("health")
        sealed = wire.job_keys(store, os.environ["TORCHELASTIC_RUN_ID"]).get(wire.STATE_KEY)
        plan = wire.decode(JobState, sealed)
        assert isinstance(plan, JobState), "the agent that started us runs this plan"
        self._plan = plan
        self._host = peers.distinct([seat.host for seat in plan.slots])[job.rank]
        setting, self._refusals = brief.setting(self._host, nproc, os.environ)
        self._setting = dataclasses.replace(
            setting, store=job.store_url, token=job.token, address=plan.slots[job.rank].address
        )
        self._secret = (self._keys.compare_set("secret", None, os.urandom(16)) or b"").hex()

    def run(self) -> None:
        with Listener(self._secret) as listener:
            attendant = Attendant(self._keys, self._me, self._brief.patience, self._conduct)
            for order, part in attendant.orders():
                if not self._brief.one_audience or self._me < _SPEAKERS or attendant.conducts:
                    relay.tell_progress(order.progress)
                    if order.task == LAST:
                        relay.tell_findings(self._me, order.findings)
                if part is not None:
                    attendant.answer(self._carry_out(order, part, listener.port))

    def _conduct(self) -> None:
        conductor = Conductor(self._keys, self._brief.patience, self._deadline)
        conductor.conclude(Inquiry(conductor, self._plan.slots, self._plan.run).findings())

    def _carry_out(self, order: Order, part: Any, port: int) -> object:
        if order.task == "examine":
            return self._examine(order.allowance, port)
        if order.task == "sum":
            return sums.take_part(codec.build(sums.Place, part), self._setting, order.allowance)
        probes = codec.build(Probes, part)
        listeners = {host: (address, probes.ports[host]) for host, address in probes.addresses.items()}
        round_ = Round([(self._host, target) for target in listeners], probes.bandwidth)
        return Probed(probe_round(round_, self._host, listeners, self._secret))

    def _examine(self, limit: float, port: int) -> Examined:
        setting = dataclasses.replace(self._setting, time_limit=limit)
        if self._brief.own_store:
            setting = dataclasses.replace(setting, store=None, token=None, address=None)
        report = examine(self._host, setting, quick=False)
        report = dataclasses.replace(report, checks=[*self._refusals, *report.checks])
        return Examined(report, port, setting.device)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that children are seen out
    brief, nproc = codec.loads(Brief, sys.argv[1].encode()), int(sys.argv[2]) or None
    job = JobEnvironment.current()
    assert job, "only `dlaunch health-check` runs this"
    Prober(brief, nproc, job, connect(job.store_url, token=job.token)).run()


if __name__ == "__main__":
    main()
