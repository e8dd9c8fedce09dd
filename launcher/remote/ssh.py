"""`--hosts` and `--hostfile`: check the request, and have a node started on every host."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.job import SHARED_JOB_ID
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.remote.fleet import Fleet
from dlaunch.launcher.remote.hostfile import Host, parse_hosts, read_hostfile
from dlaunch.launcher.remote.login import ssh_command


def plan(values: Mapping[str, Any]) -> tuple[list[Host], tuple[int, int]]:
    """The hosts, and the fewest and the most nodes of the job."""
    hosts = _hosts(values)
    nnodes = values["nnodes"] or (len(hosts), len(hosts))
    if nnodes[0] > len(hosts):
        raise UsageError(
            f"--nnodes asks for at least {nnodes[0]} nodes, but the list has "
            f"{formatting.count(len(hosts), 'host')}; add hosts, or leave --nnodes out"
        )
    return hosts, nnodes


def start(values: Mapping[str, Any]) -> Outcome:
    hosts, nnodes = plan(values)
    # The token is settled here, so that the hosts need not share a home folder.
    token = configure.choose_store(values).token
    shared = {**values, "nnodes": nnodes, "token": token, "hosts": None, "hostfile": None, "report": None}
    rules = configure.choose_rules(shared)
    ssh = ssh_command(rules.node_timeout)

    async def main() -> Outcome:
        return await Fleet(hosts, shared, rules, ssh).run()

    return asyncio.run(main())


def _hosts(values: Mapping[str, Any]) -> list[Host]:
    text, path, nproc = values["hosts"], values["hostfile"], values["nproc"]
    if text is not None and path is not None:
        raise UsageError("--hosts and --hostfile both list the hosts; give only one")
    if values["node_rank"] is not None:
        raise UsageError("the order of the hosts gives the node ranks; leave --node-rank out")
    if values["job_id"] == SHARED_JOB_ID:
        raise UsageError(f"the job id {SHARED_JOB_ID} is for nodes started by hand; leave --job-id out")
    hosts = parse_hosts(text) if path is None else read_hostfile(path)
    other = next((host for host in hosts if host.slots != nproc), None)
    if nproc and other and all(host.slots for host in hosts):
        raise UsageError(
            f"--nproc {nproc} contradicts the {formatting.count(other.slots or 0, 'slot')} of {other.name}; "
            "leave out --nproc or the slots"
        )
    return hosts
