"""`dlaunch health-check`: its options, and from them to findings, output and an exit status."""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli import options
from dlaunch.launcher.errors import EXIT_USAGE
from dlaunch.launcher.health.findings import Findings, findings_json
from dlaunch.store.errors import DlaunchError

_ABOUT = """Name the bad node, link or setting, and print the fix.

\b
  dlaunch health-check                                        this machine
  dlaunch health-check --hosts node0,node1,node2              these, over ssh
  dlaunch health-check --nnodes 4 --store tcp://node0:29400   on each node
  dlaunch health-check --endpoints node0:29400,db:6379        plain TCP listeners

Inside a Slurm allocation it checks all the nodes. Exits with 0 when nothing failed, else with 1.
"""
_PLACEMENT = ("nproc", "device", "python", "env")
_ASK_FOR_HOSTS = ("hosts", "hostfile", "nnodes", "store", "nproc", "python", "env")


def command() -> click.Command:
    parameters = [
        *(option for option in options.run_options() if option.name in _PLACEMENT),
        *options.cluster_options(),
        options.duration("--join-timeout", "30s", "Wait this long for nodes, then check those that came."),
        options.duration("--node-timeout", "10s", "Silence after which a node counts as frozen."),
        options.duration("--time-limit", "2m", "For the checks, once the nodes have joined."),
        options.option("--endpoints", metavar="A:P,B:P", help="See that this machine can connect to these."),
        options.option("--json", is_flag=True, help="Print the findings as JSON."),
        options.option("--html", metavar="FILE", help="Also write them as one web page."),
        options.option("--strict", is_flag=True, help="Exit with 1 for a warning too."),
    ]
    return click.Command("health-check", callback=_health_check, params=parameters, help=_ABOUT)


def _health_check(**given: Any) -> NoReturn:
    from dlaunch.launcher import launch
    from dlaunch.launcher.control.page import document
    from dlaunch.launcher.health import job
    from dlaunch.launcher.health.display import page

    began = time.monotonic()
    launch.fill_standard_descriptors()
    try:
        if given["html"]:
            document.require_writable(given["html"])
        findings, speaks = _find(given)
        findings = dataclasses.replace(findings, seconds=time.monotonic() - began)
        if speaks:
            _show(findings, given["json"])
        if speaks and given["html"]:
            document.write(page.as_html(findings), given["html"])
    except DlaunchError as error:
        click.echo("\n".join(formatting.own_lines(str(error))), err=True)
        sys.exit(EXIT_USAGE)
    except job.Stopped as stopped:
        sys.exit(stopped.exit_code)
    sys.exit(int(findings.status == "fail" or (given["strict"] and findings.status == "warn")))


def _find(values: Mapping[str, Any]) -> tuple[Findings, bool]:
    """The findings, and whether it is for this process to show them."""
    from dlaunch.launcher.health.links.endpoints import parse_endpoints, probe_endpoints

    endpoints = [] if values["endpoints"] is None else parse_endpoints(values["endpoints"])
    if endpoints and values["device"] == "auto" and not any(values[name] for name in _ASK_FOR_HOSTS):
        return probe_endpoints(endpoints), True
    findings, speaks = _check_hosts(values)
    if endpoints:
        probed = probe_endpoints(endpoints)
        findings = dataclasses.replace(
            findings,
            checks=[*findings.checks, *probed.checks],
            bad_nodes=[*findings.bad_nodes, *probed.bad_nodes],
        )
    return findings, speaks


def _check_hosts(values: Mapping[str, Any]) -> tuple[Findings, bool]:
    from rich.console import Console

    from dlaunch.launcher.child.channel import JOB_SIGNALS
    from dlaunch.launcher.config.request import LaunchRequest
    from dlaunch.launcher.health import job
    from dlaunch.launcher.health.display.progress import ProgressDisplay

    request, limit = job.find_nodes(LaunchRequest.from_options(values)), values["time_limit"]
    # Before there are threads to take them: the agent is to hear of an early Ctrl-C too.
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    # srun gathers the output of all its tasks.
    if "SLURM_STEP_ID" in os.environ and request.expected_hosts and request.node_rank:
        return job.HealthCheck(request, limit, lambda _: None).run(), False
    with ProgressDisplay(Console(stderr=True, highlight=False, soft_wrap=True)) as progress:
        return job.HealthCheck(request, limit, progress.update).run(), True


def _show(findings: Findings, as_json: bool) -> None:
    from dlaunch.launcher.health.display import terminal

    if as_json:
        click.echo(findings_json(findings))
    else:
        terminal.show(findings)
