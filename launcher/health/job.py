"""Runs a health check as an ordinary elastic job, and has findings however that ends.

It begins with the nodes that have come by the join timeout, and begins again without any that is lost.
"""

from __future__ import annotations

import asyncio
import math
import os
import signal
from collections.abc import Callable
from dataclasses import replace

from dlaunch.launcher import codec, events, formatting, launch, schedulers
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.output import SILENT
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import EXIT_USAGE, RequestError
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.health import node_faults
from dlaunch.launcher.health.check_config import CheckConfig, ProberReport
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings, overloaded_hosts
from dlaunch.launcher.health.host import examine

_PROBER = "dlaunch.launcher.health.prober"
_GRACE = 4.0
_RESTARTS = 4
# The probers keep the time limit themselves. For when none can, this many node timeouts are added to it.
_OVERTIME = 3


class Stopped(Exception):
    """A signal ended the check."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


def find_nodes(request: LaunchRequest) -> LaunchRequest:
    """Under Slurm this may run srun, and exit."""
    found = schedulers.resolve(request)
    if isinstance(found, schedulers.SrunStep):
        # The others end without a frozen agent, which only srun can then remove.
        replace(found, words=(*found.words, f"--wait={math.ceil(request.join_timeout)}")).execute()
    # Never the id of a real job, which the check would join.
    job_id = f"{found.job_id}.health-check" if found.job_id else "health-check"
    if found.lists_hosts and not request.job_id:
        job_id += f".{os.urandom(3).hex()}"
    if found.nproc_is_slots:  # cores, which say nothing of the devices that a host should have
        found = replace(found, nproc=None)
    return replace(found, job_id=job_id, command=(_PROBER,), module=True, preload="none")


class HealthCheck:
    """Of what `request` would launch. The caller holds back the job's signals."""

    def __init__(
        self, request: LaunchRequest, time_limit: float, on_progress: Callable[[CheckProgress], None]
    ) -> None:
        self._request, self._on_progress, self._here = request, on_progress, os.uname().nodename
        listed, python = request.lists_hosts, request.python or ""
        own_store = not (listed or request.store)
        self._config = CheckConfig(
            request.nproc, request.device, python, time_limit, request.node_timeout, own_store, listed
        )
        self._nnodes, self._expected_hosts = request.nnodes or (1, 1), list(request.expected_hosts)
        self._attempt = -1
        self._report: ProberReport | None = None
        self._failures: list[Failure] = []
        self._longest = time_limit + _OVERTIME * request.node_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._is_overdue = False

    def run(self) -> Findings:
        request = self._request
        self._refuse_bad_usage()
        if not (request.lists_hosts or request.store):
            return self._check_here()
        outcome = self._run_job()
        cause, failures = outcome.cause, list(map(node_faults.of_failure, self._failures))
        if (report := self._report) and report.findings:
            waited = request.join_timeout
            absent = node_faults.absent(report.claimed_ranks, self._nnodes, self._expected_hosts, waited)
            return node_faults.with_failures(report.findings, [*absent, *failures])
        if self._is_overdue:
            detail = f"the check was still running after {formatting.duration(self._longest)}"
            reason = Check("time-limit", self._here, "fail", detail, node_faults.FROZEN)
        elif cause and cause.exit_code == EXIT_USAGE and not outcome.attempts:
            raise RequestError(f"{cause.message}. {cause.hint}" if cause.hint else cause.message)
        elif cause and cause.kind == "stopped" and (request.lists_hosts or cause.host == self._here):
            raise Stopped(cause.exit_code)
        else:
            reason = node_faults.unfinished(self._here, outcome)
        own = Findings([], []) if request.lists_hosts or self._is_overdue else self._check_here()
        own = replace(own, checks=[check for check in own.checks if check.name != "store"])
        return node_faults.with_failures(own, [*failures, reason])

    def _refuse_bad_usage(self) -> None:
        """What a job would refuse on this machine. Too few devices are a finding."""
        request = self._request
        if not request.lists_hosts:
            configure.configure(replace(request, nproc=1, device="cpu"))
        elif request.python:
            from dlaunch.launcher.remote import login, ssh

            if any(map(login.is_this_machine, ssh.plan(request)[0])):
                configure.configure(LaunchRequest(request.command, module=True, python=request.python))

    def _check_here(self) -> Findings:
        """This machine alone, with no store."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        self._on_progress(CheckProgress(f"examining {self._here}", 0, 1))
        env = {**os.environ, **configure.parse_env(self._request.env)}
        setting, checks = self._config.setting(self._here, env)
        checks += examine(self._here, setting, quick=False).checks
        bad_nodes = [self._here] if any(check.status == "fail" for check in checks) else []
        return Findings([self._here], checks, bad_nodes=bad_nodes, slow_nodes=overloaded_hosts(checks))

    def _run_job(self) -> Outcome:
        request = self._request
        job = replace(request, last_call=request.join_timeout, max_restarts=_RESTARTS, grace=_GRACE)
        job = replace(job, output=SILENT, record=False, watch_ports=False, rejoins=False)
        try:
            if request.lists_hosts:
                from dlaunch.launcher.remote import ssh

                everyone = (1, len(ssh.plan(request)[0]))  # the spares too
                return ssh.start(replace(job, nnodes=everyone), lambda _: self._hear, self._as_prober)
            job = self._as_prober(replace(job, nnodes=(1, request.max_nodes)))
            return launch.run_node(configure.configure(job), lambda _: self._hear)
        except OSError as error:
            return launch.failed_start(error)

    def _as_prober(self, node: LaunchRequest) -> LaunchRequest:
        """One rank stands for those that the node would run."""
        config = codec.dumps(
            replace(self._config, nproc=None if node.nproc_is_slots else node.nproc)
        ).decode()
        return replace(node, command=(_PROBER, config), nproc=1, device="cpu", python=None)

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.NodesStarted(hosts):
                self._nnodes, self._expected_hosts = (len(hosts), len(hosts)), hosts
            case events.LoginsPending(text):
                self._on_progress(CheckProgress(text, 0, 1))
            case events.Waiting():
                self._on_progress(CheckProgress(f"waiting: {event.reason}", 0, 1))
            case events.Joined(attempt):
                self._attempt = attempt
                self._restart_timer(self._longest)
            case events.Message(text):
                report = codec.loads(ProberReport, text.encode())
                if report.attempt == self._attempt:
                    self._report = report
                    self._on_progress(report.progress)
            case events.HostFailed(failure):
                self._failures.append(failure)
            case events.AttemptFailed(Outcome(cause)) if cause:
                self._report = None
                self._failures += [cause] if cause.rank is not None else []  # the probers name lost nodes
                self._restart_timer(self._request.join_timeout + self._longest)

    def _restart_timer(self, seconds: float) -> None:
        def give_up() -> None:
            self._is_overdue = True
            os.kill(os.getpid(), signal.SIGTERM)

        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, give_up)
