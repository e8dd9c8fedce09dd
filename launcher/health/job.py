"""Runs a health check as a job, and has findings however that ends."""

from __future__ import annotations

import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dlaunch.launcher import codec, formatting, run
from dlaunch.launcher.cli.options import lists_hosts
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.errors import EXIT_USAGE, UsageError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.health import casualties
from dlaunch.launcher.health.brief import Brief
from dlaunch.launcher.health.findings import Check, Findings, Progress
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


def as_job(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the job that checks what `values` would launch. Under Slurm this may become srun."""
    job = {**values, "tolerant": True, "one_rank": True, "module": True, "no_prefix": True}
    job |= {"preload": "none", "grace": _GRACE}
    if not lists_hosts(job):
        job = run.adapt_to_scheduler(job)
    elif job["nnodes"]:  # the spares are checked too
        job["nnodes"] = (job["nnodes"][0], MAX_NODES)
    # Never the id of a real job, which the check would join.
    job["job_id"] = f"{job['job_id']}.health-check" if job["job_id"] else "health-check"
    if lists_hosts(job) and not values["job_id"]:
        job["job_id"] += f".{os.urandom(3).hex()}"
    job["command"] = [_PROBER, codec.dumps(_brief(job)).decode()]
    return job


def check(job: Mapping[str, Any], on_progress: Callable[[Progress], None]) -> Findings:
    """The caller holds back the signals that stop a job, as `run` does."""
    if not (lists_hosts(job) or job["store"] or job["python"] or (job["nnodes"] or (1, 1))[1] > 1):
        configure.configure(job)  # refuses what a job would
        return _check_here(job, on_progress)
    joins = 2 if lists_hosts(job) else 1  # the logins have a join timeout of their own
    longest = joins * job["join_timeout"] + job["time_limit"] + _OVERTIME * job["node_timeout"]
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
    if (
        cause
        and cause.kind == "stopped"
        and not overdue.is_set()
        and (lists_hosts(job) or cause.host == here)
    ):
        raise Stopped(cause.exit_code)
    if audience.findings and not cause:
        return casualties.with_casualties(audience.findings, outcome, by_rank=True)
    reason = casualties.unfinished(here, outcome)
    if overdue.is_set():
        detail = f"the check was still running after {formatting.duration(longest)}"
        reason = Check("time-limit", here, "fail", detail, casualties.FROZEN)
    findings = audience.findings or Findings([], [])
    if not (audience.findings or lists_hosts(job) or overdue.is_set() or job["python"]):
        findings = _check_here(job, on_progress)
    return _with(casualties.with_casualties(findings, outcome, by_rank=bool(audience.findings)), reason)


def _run(job: Mapping[str, Any]) -> Outcome:
    try:
        if lists_hosts(job):
            from dlaunch.launcher.remote import ssh

            return ssh.start(job)
        return run.run_node(configure.configure(job))
    except OSError as error:
        return run.failed_start(error)


def _brief(job: Mapping[str, Any]) -> Brief:
    listed = lists_hosts(job)
    return Brief(job["device"], job["time_limit"], job["node_timeout"], not (listed or job["store"]), listed)


def _check_here(job: Mapping[str, Any], on_progress: Callable[[Progress], None]) -> Findings:
    """This machine alone, with no store."""
    here = os.uname().nodename
    signal.pthread_sigmask(signal.SIG_UNBLOCK, run.HELD_SIGNALS)
    on_progress(Progress(f"examining {here}", 0, 1))
    env = {**os.environ, **configure.parse_env(job["env"])}
    setting, checks = _brief(job).setting(here, job["nproc"], env)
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
