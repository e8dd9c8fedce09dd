"""PBS, LSF and Grid Engine run a job's script on its first host, and list the others in a file or variable.

They have nothing like srun that all sites offer, so the nodes are started as those of --hosts are.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import replace

from dlaunch.launcher import formatting
from dlaunch.launcher.config.hostfile import Host, format_hosts, listed_hosts, parse_hosts, read_hostfile
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.schedulers import HOST_LISTS

# Set in a process that mpiexec, Cray's launchers or blaunch started, beside others like it.
_TASK_VARIABLES = (
    *("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK"),
    *("PALS_RANKID", "ALPS_APP_PE", "LSF_PM_TASKID"),
)


@dataclass(frozen=True)
class BatchAllocation:
    scheduler: str
    hosts: list[Host]  # each has slots


def resolve(request: LaunchRequest) -> LaunchRequest:
    if request.lists_hosts:
        return _with_own_list(request)
    if (allocation := allocation_for(request)) is None:
        return request
    hosts = allocation.hosts
    if request.nproc or request.rank_per_cpu or all(host.slots == 1 for host in hosts):
        hosts = [replace(host, slots=None) for host in hosts]
    else:
        request = replace(request, nproc_is_slots=True)
    if len(hosts) == 1:
        return replace(request, nproc=hosts[0].slots or request.nproc, nnodes=None)
    shell = request.remote_shell or _remote_shell(allocation.scheduler)
    return replace(request, hosts=format_hosts(hosts), remote_shell=shell)


def allocation_for(request: LaunchRequest) -> BatchAllocation | None:
    """The hosts that this launch is to start nodes on. None if it is a node that the user has placed."""
    by_hand = request.node_rank is not None or (request.store and request.nnodes)
    if by_hand or request.nnodes == (1, 1) or is_inside_a_job() or _is_one_of_several_tasks():
        return None
    if (allocation := _read()) is None:
        return None
    allocated = len(allocation.hosts)
    fewest, most = request.nnodes or (allocated, allocated)
    if fewest > allocated:
        raise RequestError(
            f"--nnodes asks for at least {fewest} nodes, but this {allocation.scheduler} job has "
            f"{formatting.count(allocated, 'host')}; ask for more, or leave --nnodes out"
        )
    return replace(allocation, hosts=allocation.hosts[:most]) if fewest == most else allocation


def _is_one_of_several_tasks() -> bool:
    is_pbs_task = os.environ.get("PBS_TASKNUM", "1").lstrip("0") not in ("", "1")  # the script is task 1
    return is_pbs_task or any(name in os.environ for name in _TASK_VARIABLES)


def _read() -> BatchAllocation | None:
    name = next((name for name in HOST_LISTS if os.environ.get(name, "").strip()), None)
    if name is None:
        return None
    scheduler, value = HOST_LISTS[name], os.environ[name]
    try:
        if name.endswith("FILE"):
            listed = read_hostfile(value)
        else:
            listed = parse_hosts(",".join(value.split()) if name == "LSB_HOSTS" else value, name)
    except RequestError as error:
        raise RequestError(
            f"{name} should list this {scheduler} job's hosts: {error}. "
            "Give --hosts, or --nnodes 1 to stay on this host"
        ) from None
    slots: dict[str, int] = {}
    for host in listed:  # here a repeated localhost is one host too
        slots[host.name] = slots.get(host.name, 0) + (host.slots or 1)
    return BatchAllocation(scheduler, [Host(*entry) for entry in slots.items()])


def _with_own_list(request: LaunchRequest) -> LaunchRequest:
    """The user's list stands. Hosts of the allocation are still reached in the scheduler's way."""
    files = [os.environ.get(name) for name in HOST_LISTS if name.endswith("FILE")]
    if request.nproc and request.hosts is None and request.hostfile in files:  # whose slots are cores
        hosts = [replace(host, slots=None) for host in listed_hosts(request)]
        request = replace(request, hosts=format_hosts(hosts), hostfile=None)
    with contextlib.suppress(RequestError):
        if not request.remote_shell and (allocation := _read()):
            allocated = {host.name for host in allocation.hosts}
            if all(host.login in allocated for host in listed_hosts(request)):
                return replace(request, remote_shell=_remote_shell(allocation.scheduler))
    return request


def _remote_shell(scheduler: str) -> tuple[str, ...]:
    """Empty for ssh. PBS's own pbs_tmrsh carries neither input nor output, so it cannot steer a node."""
    env = os.environ
    if env.get("DLAUNCH_SSH", "").strip() or scheduler == "PBS":
        return ()
    if scheduler == "LSF":
        program, options, folder = "blaunch", [], env.get("LSF_BINDIR")
    else:
        program, options, folder = "qrsh", ["-inherit"], env.get("SGE_BINARY_PATH")
    found = (folder and shutil.which(program, path=folder)) or shutil.which(program)
    return (found, *options) if found else ()
