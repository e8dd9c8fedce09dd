"""Runs a health check as a job, and has findings however that ends."""

from __future__ import annotations

import dataclasses
import math
import os
import signal
import threading
from collections.abc import Callable

from dlaunch.launcher import codec, formatting, launch, schedulers
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import EXIT_USAGE, UsageError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.health import casualties
from dlaunch.launcher.health.brief import Brief
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings
from dlaunch.launcher.health.host import examine
from dlaunch.launcher.health.relay import Audience

_PROBER = "dlaunch.launcher.health.prober"
_GRACE = 4.0
# The probers keep the time limit themselves. For when none can, this many node timeouts are added to it.
_OVERTIME = 3


class Stopped(Exception):
    """A signal ended the check."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


def as_job(request: LaunchRequest, time_limit: float) -> LaunchRequest:
    """The job that checks what `request` would launch. Under Slurm this may become srun."""
    job = schedulers.resolve(request)
    if isinstance(job, schedulers.SrunStep):
        # The others end without a frozen agent, which only srun can then remove.
        dataclasses.replace(job, words=(*job.words, f"--wait={math.ceil(request.join_timeout)}")).execute()
    if job.lists_hosts and job.nnodes:  # the spares are checked too
        job = dataclasses.replace(job, nnodes=(job.nnodes[0], MAX_NODES))
    # Never the id of a real job, which the check would join.
    job_id = f"{job.job_id}.health-check" if job.job_id else "health-check"
    if job.lists_hosts and not request.job_id:
        job_id += f".{os.urandom(3).hex()}"
    command = (_PROBER, codec.dumps(_brief(job, time_limit)).decode())
    job = dataclasses.replace(job, job_id=job_id, command=command, module=True, no_prefix=True)
    return dataclasses.replace(job, tolerant=True, one_rank=True, preload="none", grace=_GRACE)


def check(job: LaunchRequest, time_limit: float, on_progress: Callable[[CheckProgress], None]) -> Findings:
    """The caller holds back the signals that stop a job, as `run` does."""
    if not (job.lists_hosts or job.store or job.python or (job.nnodes or (1, 1))[1] > 1):
        configure.configure(job)  # refuses what a job would
        return _check_here(job, time_limit, on_progress)
    joins = 2 if job.lists_hosts else 1  # the logins have a join timeout of their own
    longest = joins * job.join_timeout + time_limit + _OVERTIME * job.node_timeout
    overdue, audience = threading.Event(), Audience(on_progress)

    def give_up() -> None:
        overdue.set()
        os.kill(os.getpid(), signal.SIGTERM)

    timer = threading.Timer(longest, give_up)
    timer.start()
    try:
        with audience.listening():
            outcome = _run(job)
    finally:
        timer.cancel()
    here, cause = os.uname().nodename, outcome.cause
    if cause and cause.exit_code == EXIT_USAGE and not outcome.attempts:
        raise UsageError(f"{cause.message}. {cause.hint}" if cause.hint else cause.message)
    if cause and cause.kind == "stopped" and not overdue.is_set() and (job.lists_hosts or cause.host == here):
        raise Stopped(cause.exit_code)
    if audience.findings and not cause:
        return casualties.with_casualties(audience.findings, outcome, by_rank=True)
    reason = casualties.unfinished(here, outcome)
    if overdue.is_set():
        detail = f"the check was still running after {formatting.duration(longest)}"
        reason = Check("time-limit", here, "fail", detail, casualties.FROZEN)
    findings = audience.findings or Findings([], [])
    if not (audience.findings or job.lists_hosts or overdue.is_set() or job.python):
        findings = _check_here(job, time_limit, on_progress)
    return _with(casualties.with_casualties(findings, outcome, by_rank=bool(audience.findings)), reason)


def _run(job: LaunchRequest) -> Outcome:
    try:
        if job.lists_hosts:
            from dlaunch.launcher.remote import ssh

            return ssh.start(job)
        return launch.run_node(configure.configure(job))
    except OSError as error:
        return launch.failed_start(error)


def _brief(job: LaunchRequest, time_limit: float) -> Brief:
    listed = job.lists_hosts
    return Brief(job.device, time_limit, job.node_timeout, not (listed or job.store), listed)


def _check_here(
    job: LaunchRequest, time_limit: float, on_progress: Callable[[CheckProgress], None]
) -> Findings:
    """This machine alone, with no store."""
    here = os.uname().nodename
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    on_progress(CheckProgress(f"examining {here}", 0, 1))
    env = {**os.environ, **configure.parse_env(job.env)}
    setting, checks = _brief(job, time_limit).setting(here, job.nproc, env)
    checks += examine(here, setting, quick=False).checks
    return Findings([here], checks, bad_nodes=[here] if any(c.status == "fail" for c in checks) else [])


def _with(findings: Findings, failure: Check | None) -> Findings:
    if failure is None:
        return findings
    checks = [check for check in findings.checks if check.name != "store"]
    # A store that is lost, or a limit that is reached, is not the fault of the node that says so.
    blamed = [] if failure.name in ("store", "time-limit") else [failure.host]
    return dataclasses.replace(
        findings,
        hosts=list(dict.fromkeys([*findings.hosts, failure.host])),
        checks=[*checks, failure],
        bad_nodes=list(dict.fromkeys([*findings.bad_nodes, *blamed])),
    )
