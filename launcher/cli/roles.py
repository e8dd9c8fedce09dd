"""`--roles`: which options go with it, and who reads its file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import click
from click.core import ParameterSource

from dlaunch.launcher.config.output import OutputConfig
from dlaunch.launcher.config.request import LaunchRequest

_IN_THE_FILE = {
    "nproc": "give each role its nproc",
    "module": 'begin a role\'s command with "-m"',
    "no_python": 'begin a role\'s command with "--no-python"',
}


def settle_options(request: LaunchRequest, foreign: Sequence[str], context: click.Context) -> LaunchRequest:
    """`foreign` are the flags of other launchers that were typed. What is typed outranks a variable."""

    def is_typed(name: str) -> bool:
        return context.get_parameter_source(name) == ParameterSource.COMMANDLINE

    if request.command and not is_typed("roles_file"):
        return replace(request, roles_file=None)
    if request.command:
        raise click.UsageError(f"the file of --roles has each role's command; leave out {request.command[0]}")
    for name in filter(is_typed, _IN_THE_FILE):
        option = f"--{name.replace('_', '-')}"
        raise click.UsageError(f"{option} does not go with --roles: in the file, {_IN_THE_FILE[name]}")
    if foreign:
        raise click.UsageError(f"{foreign[0]} is another launcher's flag; with --roles, use dlaunch's own")
    return replace(request, nproc=None, module=False, no_python=False, output=OutputConfig())


def with_roles(request: LaunchRequest) -> LaunchRequest:
    """The file is read once, by whoever starts the nodes: they need not have it, and it may be edited."""
    from dlaunch.launcher import codec
    from dlaunch.launcher.config.role import RoleSpec
    from dlaunch.launcher.config.roles.file import read_roles
    from dlaunch.launcher.schedulers.slurm.srun import ROLES

    assert request.roles_file is not None
    if handed_over := os.environ.get(ROLES):
        return replace(request, roles=tuple(codec.build(RoleSpec, each) for each in codec.parse(handed_over)))
    return replace(request, roles=read_roles(request.roles_file))
