"""What the flags of `accelerate launch` and its configuration file mean here.

Accelerate's own code makes the ranks' variables of them. What is left is to place the ranks, as torchrun or
DeepSpeed would have for it.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli.dialects import deepspeed, torchrun
from dlaunch.launcher.cli.dialects.accelerate_flags import FLAGS, OF_TORCHRUN
from dlaunch.launcher.cli.dialects.translation import LAST_PORT, Dialect, ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.rank_env import is_identity
from dlaunch.launcher.config.request import LaunchRequest

if TYPE_CHECKING:
    from dlaunch.launcher.cli.dialects.accelerate_settings import Settings

_CHOOSING = ("config_file", "cpu", "multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
_PLACING = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
_OF_DEEPSPEED = {
    "deepspeed_hostfile": "hostfile",
    "deepspeed_inclusion_filter": "include",
    "deepspeed_exclusion_filter": "exclude",
    "deepspeed_multinode_launcher": "launcher",
}
_UNNEEDED = {
    "quiet": "dlaunch adds no traceback of its own to a rank's",
    "same_network": "the nodes meet at --main_process_ip in any case",
}
_TPU = "dlaunch starts no TPU jobs; keep accelerate launch for this one"
_REFUSED = {
    **dict.fromkeys(("tpu", "tpu_pod"), _TPU),
    "sagemaker": "dlaunch submits no jobs to SageMaker; keep accelerate launch for this one",
}


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    if given := flags.get("tpu"):
        given.refuse(_TPU)
    settings = _ask(request, flags, translation)
    if settings.launcher in _REFUSED:
        raise click.UsageError(f"{settings.config_file} is not supported: {_REFUSED[settings.launcher]}")
    if settings.config_file and "config_file" not in flags:
        translation.notes.append(f"using Accelerate's default configuration, {settings.config_file}")
    configured = {
        name: ForeignArg(f"{name} in {settings.config_file}", value, typed=False)
        for name, value in settings.configured.items()
        if name not in settings.lost
    }
    flags = {**configured, **flags}
    request = _take_variables(request, flags, settings, translation)
    placing = [name for name in flags if name in (*_PLACING, *_hosts_settings(flags, settings))]
    request = _place(
        request,
        {name: flags[name] for name in (*placing, *flags.keys() & OF_TORCHRUN)},
        settings,
        translation,
    )
    _note_unused(flags, {*placing, *_CHOOSING, *OF_TORCHRUN}, settings, translation)
    if settings.launcher != "simple" or "mpirun_hostfile" in flags:
        return request
    if request.nproc == 1 and request.max_nodes == 1 and not request.lists_hosts:
        return replace(request, withheld=("LOCAL_RANK",))  # or Accelerate wraps the model for several ranks
    if (given := flags.get("num_processes")) and given.value != "1":
        translation.notes.append(f"{given} is honoured, though accelerate launch would start only one here")
    return request


def _ask(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> Settings:
    from dlaunch.launcher.cli.dialects import accelerate_settings

    words = [
        flag.spellings[0] + (f"={flags[flag.name].value}" if flag.takes_value else "")
        for flag in FLAGS
        if flag.name in flags
    ]
    if "num_processes" not in flags and request.nproc:  # a configuration may leave it to the command line
        words.append(f"--num_processes={request.nproc * request.max_nodes}")
    return accelerate_settings.ask(request, words)


def _take_variables(
    request: LaunchRequest, flags: ForeignArgs, settings: Settings, translation: Translation
) -> LaunchRequest:
    variables = {name: value for name, value in settings.variables.items() if not is_identity(name)}
    on_cpu = variables.get("ACCELERATE_USE_CPU", os.environ.get("ACCELERATE_USE_CPU")) == "True"
    if "cpu" in flags or (on_cpu and settings.launcher == "simple"):
        given = flags.get("cpu", ForeignArg(f"use_cpu in {settings.config_file}", "", typed=False))
        request = translation.set(request, "device", given, "cpu")
    elif (
        settings.launcher == "deepspeed"
    ):  # on the CPU, our default would have Accelerate leave DeepSpeed out
        variables["ACCELERATE_USE_CPU"] = os.environ.get("ACCELERATE_USE_CPU", "false")
    else:  # it says False for a single process. Several on the CPU need our default, to be one world.
        variables.pop("ACCELERATE_USE_CPU", None)
    env = (*(f"{name}={value}" for name, value in variables.items()), *request.env)
    return replace(request, env=env, local_rank_flag=None if request.pass_local_rank else "")


def _hosts_settings(flags: ForeignArgs, settings: Settings) -> tuple[str, ...]:
    """Those that list the hosts, if Accelerate would log in to any."""
    if settings.launcher == "simple":
        return ("mpirun_hostfile",)
    launcher = flags.get("deepspeed_multinode_launcher")
    by_hand = launcher is not None and launcher.value in ("standard", "nossh")
    several = "num_machines" in flags and flags["num_machines"].number(1) > 1
    if settings.launcher == "deepspeed" and several and not by_hand and "deepspeed_hostfile" in flags:
        return tuple(_OF_DEEPSPEED)
    return ("deepspeed_multinode_launcher",) if by_hand else ()


def _place(
    request: LaunchRequest, flags: ForeignArgs, settings: Settings, translation: Translation
) -> LaunchRequest:
    hostfile = flags.get("mpirun_hostfile") or flags.get("deepspeed_hostfile")
    if hostfile and (hostfile.typed or not request.lists_hosts):
        request = translation.set(request, "hostfile", hostfile, hostfile.value)
    if request.lists_hosts:
        request = _spread(request, flags, translation)
    else:
        request = _count(request, flags, settings, translation)
    theirs = {name: flags[name] for name in flags.keys() & OF_TORCHRUN}
    # Shared flags alone would not bring on torchrun's conventions.
    theirs.setdefault("rdzv_backend", ForeignArg("--rdzv_backend", "static"))
    theirs |= _meeting(request, flags, translation, is_static=theirs["rdzv_backend"].value == "static")
    met = replace(torchrun.translate(request, theirs, translation), nproc=request.nproc)
    if not met.store or request.store:
        return met
    if "main_process_ip" not in flags:
        raise click.UsageError(
            "several machines need a place to meet: add --main_process_ip, naming machine 0"
        )
    return replace(met, busy_port_hint="choose another --main_process_port")


def _count(
    request: LaunchRequest, flags: ForeignArgs, settings: Settings, translation: Translation
) -> LaunchRequest:
    machines, total = flags.get("num_machines"), flags.get("num_processes")
    if machines:
        request = translation.set(request, "nnodes", machines, str(machines.number(1)))
    if total and not translation.is_outranked("nproc", total):
        fewest, most = request.nnodes or (1, 1)
        if fewest < most and total.typed:
            raise click.UsageError(f"{total} fixes the job's size, but --nnodes lets it vary; use --nproc N")
        return translation.set(request, "nproc", total, _share(total, machines, most))
    if request.max_nodes == 1 and not translation.is_set("nproc"):  # Accelerate has counted the devices
        return replace(request, nproc=settings.num_processes)
    return request


def _share(total: ForeignArg, machines: ForeignArg | None, nodes: int) -> int:
    """A configuration's number is for the machines that it counts, wherever our own options put the job."""
    nodes = machines.number(1) if machines else nodes if total.typed else 1
    if total.number(1) % nodes:
        raise click.UsageError(
            f"{total} cannot be shared evenly by {formatting.count(nodes, 'machine')}: "
            "it counts the ranks of the whole job"
        )
    return total.number(1) // nodes


def _spread(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    from dlaunch.launcher.cli.dialects import deepspeed_slots
    from dlaunch.launcher.config.hostfile import listed_hosts

    hosts, machines = listed_hosts(request), flags.get("num_machines")
    limits = {theirs: flags[name] for name, theirs in _OF_DEEPSPEED.items() if name in flags}
    if "exclude" in limits:  # it wins there
        limits.pop("include", None)
    elif "include" not in limits:
        limits |= {"num_nodes": machines} if machines else {}
        if (total := flags.get("num_processes")) and not translation.is_outranked("nproc", total):
            each = _share(total, machines, request.max_nodes if request.nnodes else len(hosts))
            limits["num_gpus"] = replace(total, value=str(each))
    if "hostfile" in limits:
        return deepspeed.place(request, limits, translation)
    if given := limits.get("num_gpus"):
        request = translation.set(request, "nproc", given, given.number(1))
    return deepspeed_slots.run_on(request, deepspeed_slots.choose(hosts, limits))


def _meeting(
    request: LaunchRequest, flags: ForeignArgs, translation: Translation, *, is_static: bool
) -> dict[str, ForeignArg]:
    """As torchrun's flags."""
    rank, host, port = (flags.get(name) for name in _PLACING[2:])
    port = port if port and port.number(0, LAST_PORT) else None
    if request.lists_hosts or request.max_nodes == 1:
        why = "the hosts are listed in order" if request.lists_hosts else "there is no other machine"
        for given in filter(None, (rank, host)):
            translation.unneeded(given, why)
        if port and not request.lists_hosts and not translation.dry_run and _is_taken(port.number()):
            translation.notes.append(f"{port} is taken, so the ranks get a free port")
            return {}
        return {"master_port": port} if port else {}
    theirs = {"node_rank": rank, "master_addr": host, "master_port": port}
    if host and not is_static:
        name = f"[{host.value}]" if ":" in host.value else host.value
        endpoint = replace(host, value=f"{name}:{port.value if port else 29500}")
        theirs = {"node_rank": rank, "rdzv_endpoint": endpoint}
    return {name: given for name, given in theirs.items() if given}


def _is_taken(port: int) -> bool:
    from dlaunch.store import net

    try:
        net.listen("", port).close()
    except OSError:
        return True
    return False


def _note_unused(flags: ForeignArgs, used: set[str], settings: Settings, translation: Translation) -> None:
    used = used | (set(settings.read) - _OF_DEEPSPEED.keys())
    for name, given in flags.items():
        if given.typed and (name in _UNNEEDED or name not in used):
            reason = _UNNEEDED.get(name, "accelerate launch makes no use of it in such a job either")
            translation.unneeded(given, reason)
    typed = {name for name, given in flags.items() if given.typed}
    keys = [name for name in settings.configured if name in settings.lost or name not in used]
    # `accelerate config` writes same_network into every file.
    if keys := [name for name in keys if name not in (*typed, "same_network", "num_processes")]:
        translation.notes.append(
            f"not needed in {settings.config_file}, since accelerate launch makes no use of them in such a "
            f"job either: {', '.join(keys)}"
        )


DIALECT = Dialect("accelerate launch", FLAGS, translate, shares=OF_TORCHRUN)
