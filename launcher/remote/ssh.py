"""`--hosts` and `--hostfile`: check the request, and have a node started on every host."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from dlaunch.launcher import formatting
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.job import SHARED_JOB_ID
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.remote.fleet import Fleet
from dlaunch.launcher.remote.hostfile import Host, parse_hosts, read_hostfile
from dlaunch.launcher.remote.login import ssh_command


def plan(request: LaunchRequest) -> tuple[list[Host], tuple[int, int]]:
    """The hosts, and the fewest and the most nodes of the job."""
    hosts = _hosts(request)
    nnodes = request.nnodes or (len(hosts), len(hosts))
    if nnodes[0] > len(hosts):
        raise UsageError(
            f"--nnodes asks for at least {nnodes[0]} nodes, but the list has "
            f"{formatting.count(len(hosts), 'host')}; add hosts, or leave --nnodes out"
        )
    return hosts, nnodes


def start(request: LaunchRequest) -> Outcome:
    hosts, nnodes = plan(request)
    # The token is settled here, so that the hosts need not share a home folder.
    token = configure.choose_store(request).token
    shared = replace(request, nnodes=nnodes, token=token, hosts=None, hostfile=None)
    rules = configure.choose_rendezvous(shared)
    ssh = ssh_command(rules.node_timeout)

    async def main() -> Outcome:
        return await Fleet(hosts, shared, rules, ssh).run()

    return asyncio.run(main())


def _hosts(request: LaunchRequest) -> list[Host]:
    text, path, nproc = request.hosts, request.hostfile, request.nproc
    if text is not None and path is not None:
        raise UsageError("--hosts and --hostfile both list the hosts; give only one")
    if request.node_rank is not None:
        raise UsageError("the order of the hosts gives the node ranks; leave --node-rank out")
    if request.job_id == SHARED_JOB_ID:
        raise UsageError(f"the job id {SHARED_JOB_ID} is for nodes started by hand; leave --job-id out")
    hosts = parse_hosts(text or "") if path is None else read_hostfile(path)
    other = next((host for host in hosts if host.slots != nproc), None)
    if nproc and other and all(host.slots for host in hosts):
        raise UsageError(
            f"--nproc {nproc} contradicts the {formatting.count(other.slots or 0, 'slot')} of {other.name}; "
            "leave out --nproc or the slots"
        )
    return hosts
