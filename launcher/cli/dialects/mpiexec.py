"""mpiexec's -n, and what to use instead of its other flags, whether MPICH's or Open MPI's."""

from __future__ import annotations

import os

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli.dialects.translation import (
    Dialect,
    Flag,
    ForeignArg,
    ForeignArgs,
    Translation,
)
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest

_ADVICE = {
    "H host hosts": "use --hosts A,B:4",
    "f hostfile machinefile": "use --hostfile FILE",
    "N ppn npernode perhost": "use --nproc N, the ranks on each node",
    "x env genv": "use --env NAME=VALUE",
    "envall genvall envlist genvlist": "the ranks inherit the environment; --env NAME=VALUE adds to it",
    "wd wdir": "start dlaunch in that folder",
    "l prepend-rank tag-output": "leave it out: with several ranks, lines carry their rank anyway",
    "outfile-pattern errfile-pattern output-filename": "use --log-dir DIR",
    "oversubscribe allow-run-as-root use-hwthread-cpus": "leave it out: dlaunch has no such limit to lift",
    "bind-to map-by rank-by report-bindings": "leave it out: dlaunch binds no rank; --nproc N places them",
    "mca gmca": "it tunes Open MPI, while dlaunch's ranks run on MPICH; leave it out",
    "iface": "leave it out: each node uses the interface by which it reaches the store",
    "launcher bootstrap": "leave it out: dlaunch uses srun under Slurm, and ssh for --hosts",
}
_INSTEAD = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    """It counts the ranks of the whole job, where --nproc counts those of a node."""
    for name in flags:
        if name in _INSTEAD:
            flags[name].refuse(_INSTEAD[name])
    given = flags["n"]
    total, slots = given.number(1), _slots(request, given)
    unknown, left = slots.count(None), total - sum(filter(None, slots))
    if not unknown and left:
        raise click.UsageError(f"{given} contradicts the hosts' {total - left} slots; leave one of them out")
    if unknown and (left < unknown or left % unknown):
        raise click.UsageError(
            f"{given} cannot be shared evenly by {formatting.count(len(slots), 'node')}; "
            "use --nproc N, the ranks on each node"
        )
    return translation.set(request, "nproc", given, left // unknown) if unknown else request


def _slots(request: LaunchRequest, given: ForeignArg) -> list[int | None]:
    """For each node, the ranks that a list of hosts gives it."""
    fewest, most = request.nnodes or (0, 0)
    if fewest < most:
        raise click.UsageError(f"{given} fixes the job's size, but --nnodes lets it vary; use --nproc N")
    if request.lists_hosts:
        from dlaunch.launcher.remote.hostfile import parse_hosts, read_hostfile

        hosts = read_hostfile(request.hostfile or "") if request.hosts is None else parse_hosts(request.hosts)
        return [host.slots for host in hosts[: most or None]]
    return [None] * (most or _slurm_nodes())


def _slurm_nodes() -> int:
    if not os.environ.get("SLURM_JOB_ID") or is_inside_a_job():
        return 1
    from dlaunch.launcher.schedulers.slurm_allocation import read_allocation

    allocation = read_allocation()
    return len(allocation.hosts) if allocation else 1


_FLAGS = (
    Flag("n", ("-n", "-np", "--np", "--n")),
    Flag("host", ("-H", "-host", "--host", "-hosts")),
    Flag("genv", ("-genv", "-env"), takes_pair=True),
)
DIALECT = Dialect("mpiexec", _FLAGS, translate, mixes=True)
