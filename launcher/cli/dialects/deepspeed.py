"""What the flags of the `deepspeed` command mean here."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dlaunch.launcher.cli.dialects import torchrun_rdzv
from dlaunch.launcher.cli.dialects.translation import (
    LAST_PORT,
    Dialect,
    Flag,
    ForeignArg,
    ForeignArgs,
    Translation,
)
from dlaunch.launcher.config import former_launcher, rank_aliases
from dlaunch.launcher.config.output import OutputConfig
from dlaunch.launcher.config.rank_env import is_identity
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.user_file import read_user_file
from dlaunch.launcher.errors import RequestError

if TYPE_CHECKING:
    from dlaunch.launcher.cli.dialects.deepspeed_slots import Chosen

_DEFAULT_HOSTFILE = "/job/hostfile"
# The values by which DeepSpeed means that a flag was not given.
_ABSENT = {
    **dict.fromkeys(("num_nodes", "num_gpus", "node_rank"), "-1"),
    **dict.fromkeys(("include", "exclude", "master_addr", "launcher_args", "autotuning"), ""),
    "enable_each_rank_log": "None",
}
_UNNEEDED = {
    **dict.fromkeys(("log_level", "quiet"), "dlaunch says little unless it is given --verbose"),
    "no_ssh_check": "dlaunch logs in to each host only once",
    "force_multi": "a listed host runs its ranks even if it is the only one",
}
_UNSUPPORTED = {
    "launcher_args": "DLAUNCH_SSH gives ssh options, and --env gives the ranks variables",
    "save_pid": "`dlaunch status` finds the job, and `dlaunch stop` ends it",
    "venv_script": "source it first, and every host gets this interpreter and these variables",
}


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    flags = {name: given for name, given in flags.items() if given.value != _ABSENT.get(name)}
    request = replace(request, output=OutputConfig(prefixed={}))
    for name, given in flags.items():
        if name in ("module", "no_python"):
            request = translation.set(request, name, given, True)
        elif name == "node_rank":
            request = translation.set(request, name, given, given.value)
        elif name == "enable_each_rank_log":
            path = time.strftime("%Y%m%d%H%M%S") + "_rank${rank}.log"
            request = translation.set(request, "log_dir", given, given.value)
            request = replace(request, output=replace(request.output, hidden={"": 3}, log_path=path))
        elif name == "bind_cores_to_rank":
            request = translation.set(request, "bind", given, "cores")
        elif name == "bind_core_list":
            request = _list_cores(request, flags, translation)
        elif name == "autotuning":
            given.refuse("tune with deepspeed, then run the chosen configuration with dlaunch")
        elif name in _UNNEEDED:
            translation.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            translation.unsupported(given, _UNSUPPORTED[name])
    request = replace(request, local_rank_flag="--local_rank")
    if "no_local_rank" in flags:
        request = translation.withhold_local_rank(request, flags["no_local_rank"])
    return place(_find_hostfile(request, flags, translation), flags, translation)


def _list_cores(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    from dlaunch.launcher.binding.topology import parse_list

    given, run = flags["bind_core_list"], "[0-9]{1,4}(-[0-9]{1,4})?"
    if "bind_cores_to_rank" not in flags and request.bind == "none":
        translation.unneeded(given, "without --bind_cores_to_rank no rank is bound")
    elif re.fullmatch(f"{run}(,{run})*", given.value) and (cpus := parse_list(given.value)):
        return replace(request, only_cpus=tuple(sorted(cpus)))
    else:
        translation.unsupported(ForeignArg(str(given), ""), "list CPUs as in 0-3,8")
    return request


def note_mistaken_line(request: LaunchRequest, translation: Translation) -> None:
    """For a line whose flags torchrun has too, and for which it was taken."""
    is_placed = translation.is_set("nproc") or request.lists_hosts or request.max_nodes > 1
    if not is_placed and former_launcher.uses_deepspeed(request):
        translation.notes.append(
            "these flags were read as torchrun's, which starts one rank. If they were deepspeed's, "
            "add --num_gpus N"
        )


def _find_hostfile(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    if given := flags.get("hostfile"):
        request = translation.set(request, "hostfile", given, given.value)
    elif not request.lists_hosts and os.path.isfile(_DEFAULT_HOSTFILE):
        translation.notes.append(f"the hosts are those of {_DEFAULT_HOSTFILE}, DeepSpeed's default hostfile")
        return replace(request, hostfile=_DEFAULT_HOSTFILE)
    # Scripts name a missing file on purpose, for the runs that have one node.
    if (path := request.hostfile) is not None and not os.path.exists(os.path.expanduser(path)):
        translation.notes.append(f"warning: there is no hostfile {path!r}, so the job runs without one")
        return replace(request, hostfile=None)
    return request


def place(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    """The nodes, their ranks and variables, and where they meet."""
    from dlaunch.launcher.cli.dialects import deepspeed_slots
    from dlaunch.launcher.config.hostfile import listed_hosts

    limits = [flags[name] for name in ("include", "exclude", "num_nodes", "num_gpus") if name in flags]
    is_filtered = "include" in flags or "exclude" in flags
    if is_filtered and len(limits) > 1:
        raise click.UsageError(f"{limits[0].source} and {limits[1].source} both choose slots; give only one")
    if given := flags.get("num_gpus"):
        request = translation.set(request, "nproc", given, given.number(1))
    meeting = {name: flags[name] for name in ("master_addr", "master_port") if name in flags}
    chosen: Chosen = []
    if request.lists_hosts:
        chosen = deepspeed_slots.choose(listed_hosts(request), flags)
    elif is_filtered:
        chosen = deepspeed_slots.choose([deepspeed_slots.this_host()], flags)
    elif given := flags.get("num_nodes"):
        request = translation.set(request, "nnodes", given, given.value)
    if request.lists_hosts and "no_ssh" not in flags and not _is_left_to_slurm(flags, chosen):
        request = _log_in(request, flags, chosen, translation)
    else:
        if "no_ssh" in flags and len(chosen) > 1:
            meeting.setdefault(
                "master_addr", ForeignArg("the hostfile's first host", chosen[0][0].name, False)
            )
        request = _as_one_node(request, flags, chosen, translation)
    several = len(chosen) > 1 or request.max_nodes > 1 or "force_multi" in flags
    shared = _shared_variables(translation, are_read=several and "no_ssh" not in flags)
    request = replace(request, rank_aliases=(rank_aliases.DEEPSPEED,), env=(*shared, *request.env))
    if request.max_nodes == 1 and not request.lists_hosts and (given := meeting.pop("master_addr", None)):
        translation.unneeded(given, "there is no other node to meet")
    met = torchrun_rdzv.translate(request, meeting, translation)
    if met.store and not request.store and "master_addr" not in meeting:
        raise click.UsageError(f"{flags.get('num_nodes', '--nnodes')} needs hosts; add --hostfile FILE")
    return met


def _is_left_to_slurm(flags: ForeignArgs, chosen: Chosen) -> bool:
    """srun starts the same line on the allocation's nodes, so it cannot tell hosts apart."""
    asked = "launcher" in flags and flags["launcher"].value.lower() == "slurm"
    alike = not flags.keys() & ("include", "exclude") and len({len(slots) for _, slots in chosen}) == 1
    return asked and alike and bool(os.environ.get("SLURM_JOB_ID"))


def _log_in(
    request: LaunchRequest, flags: ForeignArgs, chosen: Chosen, translation: Translation
) -> LaunchRequest:
    from dlaunch.launcher.cli.dialects import deepspeed_slots
    from dlaunch.launcher.remote.login import ssh_command

    if given := flags.get("ssh_port"):
        port = given.number(1, LAST_PORT)
        request = replace(request, remote_shell=(*ssh_command(request.node_timeout), f"-p{port}"))
    if given := flags.get("launcher"):
        translation.unneeded(given, "dlaunch starts the listed hosts over ssh")
    if request.node_rank is not None:
        given = flags.get("node_rank", ForeignArg("--node-rank", ""))
        translation.unneeded(given, "without --no_ssh, the order of the hosts gives the node ranks")
    return replace(
        deepspeed_slots.run_on(request, chosen),
        node_rank=None,
        env_by_host={host.name: deepspeed_slots.masks(slots) for host, slots in chosen},
    )


def _as_one_node(
    request: LaunchRequest, flags: ForeignArgs, chosen: Chosen, translation: Translation
) -> LaunchRequest:
    """Any others are started by hand, or by a scheduler."""
    from dlaunch.launcher.cli.dialects import deepspeed_slots

    deciding = ("no_ssh" if "no_ssh" in flags else "launcher") if request.lists_hosts else ""
    for name in ("ssh_port", "no_ssh", "launcher"):
        if name in flags and name != deciding:
            translation.unneeded(flags[name], "this job logs in to no host")
    index = request.node_rank or 0
    if deciding == "no_ssh" and (index >= len(chosen) or (request.node_rank is None and chosen[1:])):
        raise click.UsageError(f"--no_ssh needs this host's place: --node_rank, from 0 to {len(chosen) - 1}")
    filter_ = flags.get("include") or flags.get("exclude")
    slots: Sequence[int] = range(request.nproc or 0) if "num_gpus" in flags else ()
    if chosen:
        given = filter_ or ForeignArg("the hostfile", "")
        request = translation.set(request, "nnodes", given, str(len(chosen)))
        request = replace(request, hosts=None, hostfile=None)
        if slots := chosen[min(index, len(chosen) - 1)][1]:
            request = translation.set(request, "nproc", given, len(slots))
    # DeepSpeed discards the mask, and so takes devices that were meant for other jobs.
    within = dict.fromkeys(os.environ, "") if filter_ else os.environ
    return replace(request, env=(*deepspeed_slots.masks(slots, within), *request.env))


def _shared_variables(translation: Translation, *, are_read: bool) -> Iterator[str]:
    """As NAME=VALUE. DeepSpeed gives them only to nodes that it starts itself."""
    paths = former_launcher.deepspeed_env_files()
    if not are_read:
        translation.notes += [f"{path} is not read: it is for jobs that deepspeed spreads" for path in paths]
        return
    found = {"PYTHONPATH": os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))}
    for path in paths:
        for name, value in _read(path):
            if is_identity(name):
                translation.notes.append(f"{name} in {path} is not needed: dlaunch gives each rank its own")
            else:  # a shell reads it there
                found[name] = _expanded(value, {**os.environ, **found})
    yield from (f"{name}={value}" for name, value in found.items())


def _expanded(value: str, known: dict[str, str]) -> str:
    return re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", lambda name: known.get(name[1] or name[2], ""), value)


def _read(path: str) -> Iterator[tuple[str, str]]:
    text = read_user_file(path, "file of variables", 1 << 20)
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if match := re.fullmatch(r"""(?:export +)?([A-Za-z_]\w*)\s*=\s*(["']?)([^\0]*)\2""", line):
            yield match[1], match[3]
        elif line and not line.startswith("#"):
            raise RequestError(f"{path}, line {number}: expected NAME=VALUE")


_WITH_VALUE = (
    *("num_nodes", "launcher", "launcher_args", "enable_each_rank_log", "autotuning"),
    *("bind_core_list", "ssh_port", "venv_script", "log_level"),
)
_WITHOUT_VALUE = ("no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "bind_cores_to_rank")
_FLAGS = (
    Flag("hostfile", ("-H",)),  # --hostfile is ours
    Flag("include", ("--include", "-i")),
    Flag("exclude", ("--exclude", "-e")),
    Flag("num_gpus", ("--num_gpus", "--num_accelerators")),
    Flag("quiet", ("--quiet", "-q"), takes_value=False),
    *(Flag(name, (f"--{name}",)) for name in _WITH_VALUE),
    *(Flag(name, (f"--{name}",), takes_value=False) for name in _WITHOUT_VALUE),
)
DIALECT = Dialect(
    "deepspeed", _FLAGS, translate, shares=("master_addr", "master_port", "node_rank", "module", "no_python")
)
