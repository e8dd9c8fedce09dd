"""Checks a request that lists hosts, and has a node started on each."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace

from dlaunch.launcher import formatting
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.hostfile import Host, listed_hosts
from dlaunch.launcher.config.job import SHARED_JOB_ID
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.output.reporter import Reporter, StatusReporter
from dlaunch.launcher.remote.launcher import SshLauncher


def plan(request: LaunchRequest) -> tuple[list[Host], tuple[int, int]]:
    """The hosts, and the fewest and the most nodes of the job."""
    hosts = _hosts(request)
    nnodes = request.nnodes or (len(hosts), len(hosts))
    if nnodes[0] > len(hosts):
        raise RequestError(
            f"--nnodes asks for at least {nnodes[0]} nodes, but the list has "
            f"{formatting.count(len(hosts), 'host')}; add hosts, or leave --nnodes out"
        )
    return hosts, nnodes


def start(
    request: LaunchRequest,
    reporter: Reporter = StatusReporter,
    for_node: Callable[[LaunchRequest], LaunchRequest] = lambda node: node,
) -> Outcome:
    """`for_node` has the last word on each node's request. The caller holds back the job's signals."""
    hosts, nnodes = plan(request)
    # The token is settled here, so that the hosts need not share a home folder.
    shared = replace(
        request, nnodes=nnodes, token=configure.choose_store(request).token, hosts=None, hostfile=None
    )

    async def main() -> Outcome:
        return await SshLauncher(hosts, shared, reporter, for_node).run()

    return asyncio.run(main())


def _hosts(request: LaunchRequest) -> list[Host]:
    if request.node_rank is not None:
        raise RequestError("the order of the hosts gives the node ranks; leave --node-rank out")
    if request.job_id == SHARED_JOB_ID:
        raise RequestError(f"the job id {SHARED_JOB_ID} is for nodes started by hand; leave --job-id out")
    hosts, nproc = listed_hosts(request), request.nproc
    other = next((host for host in hosts if host.slots != nproc), None)
    if nproc and other and all(host.slots for host in hosts):
        raise RequestError(
            f"--nproc {nproc} contradicts the {formatting.count(other.slots or 0, 'slot')} of {other.name}; "
            "leave out --nproc or the slots"
        )
    return hosts
