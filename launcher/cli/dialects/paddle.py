"""What the flags of `python -m paddle.distributed.launch` mean here."""

from __future__ import annotations

import os
import re
from dataclasses import replace

import click

from dlaunch.launcher import schedulers
from dlaunch.launcher.cli.dialects import paddle_ps
from dlaunch.launcher.cli.dialects.translation import (
    LAST_PORT,
    Dialect,
    Flag,
    ForeignArg,
    ForeignArgs,
    Translation,
)
from dlaunch.launcher.config.output import OutputConfig
from dlaunch.launcher.config.request import LaunchRequest

_HETEROGENEOUS = ("heter_workers", "heter_worker_num", "heter_devices", "coordinators", "coordinator_num")
_NAMES = (
    *("master", "rank", "ips", "host", "start_port", "sort_ip", "job_id", "run_mode", "legacy"),
    *("devices", "gpus", "xpus", "npus", "max_restart", "elastic_level", "elastic_timeout"),
    *("log_level", "log_overwrite", "enable_gpu_log"),
    *("auto_parallel_config", "auto_cluster_config", "auto_tuner_json"),
    *(*paddle_ps.NAMES, "gloo_port", "with_gloo", *_HETEROGENEOUS),
)
_START_PORT = 6070
_SAME = {
    "nnodes": "nnodes",
    "log_dir": "log_dir",
    "max_restart": "max_restarts",
    "elastic_timeout": "last_call",
}
_DEVICE_FLAGS = {"devices": "", "gpus": "gpu", "xpus": "xpu"}
_OTHER_MODE = "dlaunch runs collective and ps jobs, without heterogeneous workers; keep Paddle's launcher"
_REFUSED = {
    **dict.fromkeys(_HETEROGENEOUS, _OTHER_MODE),
    **dict.fromkeys(
        ("auto_parallel_config", "auto_tuner_json"),
        "tune with Paddle's launcher, then run the chosen settings with dlaunch",
    ),
    "npus": "dlaunch knows GPUs and XPUs; use --nproc N, and have the script choose its device",
}
_UNNEEDED = {
    "legacy": "dlaunch sets the variables of both of Paddle's launchers",
    "log_level": "--verbose says more of what dlaunch decides",
    "sort_ip": "nodes without --rank are ordered by their host names",
    "elastic_level": "--max_restart allows restarts, and --nnodes MIN:MAX a change of size",
}
_UNSUPPORTED = {
    "log_overwrite": "dlaunch appends to workerlog.N, so clear the folder first",
    "enable_gpu_log": "`dlaunch health-check` examines the devices",
    "auto_cluster_config": "give the script --env PADDLE_AUTO_CLUSTER=1",
}


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    request = replace(request, output=OutputConfig(log_path="workerlog.${local_rank}"))
    # Empty is Paddle's default for these, and a wrapper may always pass them.
    flags = {name: given for name, given in flags.items() if given.value or name not in _HETEROGENEOUS}
    for name, given in flags.items():
        if name in _SAME:
            request = translation.set(request, _SAME[name], given, given.value)
        elif name == "nproc_per_node":
            request = translation.set(request, "nproc", given, given.number(1))
        elif name == "job_id":
            request = translation.name_job(request, given)
        elif name == "rank" and given.number(-1) >= 0:
            request = translation.set(request, "node_rank", given, given.value)
        elif name == "run_mode" and given.value not in ("collective", "ps"):
            given.refuse(_OTHER_MODE)
        elif name in _REFUSED:
            given.refuse(_REFUSED[name])
        elif name in _UNNEEDED:
            translation.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            translation.unsupported(given, _UNSUPPORTED[name])
    request = _choose_devices(request, flags, translation)
    if paddle_ps.is_meant(flags):
        request = paddle_ps.translate(request, flags, translation)
    for name in () if request.roles else flags.keys() & {"gloo_port", "with_gloo"}:
        translation.unneeded(flags[name], "it is for parameter servers")
    if listed := paddle_ps.listed_hosts(request, flags):
        if "ips" in flags:
            translation.unneeded(flags["ips"], "--servers and --trainers name the hosts")
        flags = {**flags, "ips": listed}
    return _meet(request, flags, translation)


def _choose_devices(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    names = [name for name in flags if name in _DEVICE_FLAGS]
    if not names:
        return request
    if len(names) > 1:
        raise click.UsageError(f"--{names[0]} and --{names[1]} both list the devices; give only one")
    given, kind = flags[names[0]], _DEVICE_FLAGS[names[0]]
    if not re.fullmatch(r"[0-9]{1,9}( *, *[0-9]{1,9})*,?", given.value):
        given.reject("the numbers of devices, such as 0,1")
    devices = [int(number) for number in given.value.rstrip(",").split(",")]
    if len(set(devices)) < len(devices):
        given.reject("each device once")
    fitting = ("auto", kind) if kind else ("auto", "gpu", "xpu")
    if "device" in translation.typed and request.device not in fitting:
        raise click.UsageError(f"{given} contradicts --device {request.device}; give only one")
    is_counted = "nproc" in translation.typed or "nproc_per_node" in flags
    nproc = request.nproc if request.nproc and is_counted else len(devices)
    if nproc > len(devices):
        raise click.UsageError(
            f"{given} has too few devices for {nproc} ranks; list more, or leave the number out"
        )
    return replace(request, nproc=nproc, devices=tuple(devices), device_kind=kind)


def _meet(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    master, ips = flags.get("master"), flags.get("ips")
    for name in ("host", "start_port"):
        if name in flags and (not ips or (master and name == "start_port")):
            translation.unneeded(flags[name], "each node finds its own address and free ports")
    if ips:
        request = _number_nodes(request, ips, flags.get("host"), translation)
    if master and not translation.meets_elsewhere(request, master):
        if master.value.startswith("etcd://"):
            master.refuse("give a node's HOST:PORT, or --store redis://HOST:PORT, which outlives any node")
        host, port = master.address(None)
        if request.max_nodes > 1:
            port = port or master.reject("a port other than 0")
            request = translation.meet_at(request, host, port, "choose another port in --master")
            request = replace(request, address_option=master.source)
    elif ips and len(hosts := _listed_hosts(ips)) > 1 and not request.store:
        start = flags.get("start_port")
        port = start.number(1, LAST_PORT) if start else _START_PORT
        request = translation.meet_at(request, hosts[0], port, "choose another --start_port")
        request = replace(request, address_option=f"the first of {ips.source}")
    if request.max_nodes > 1 and not (
        request.store or request.lists_hosts or schedulers.can_place_store(request)
    ):
        raise click.UsageError(
            "several nodes need a place to meet: add --master HOST:PORT, naming one of them"
        )
    return request


def _listed_hosts(ips: ForeignArg) -> list[str]:
    hosts = [name.strip() for name in ips.value.rstrip(",").split(",")]
    if not all(re.fullmatch(r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*", name) for name in hosts):
        ips.reject("the nodes' addresses without ports, such as 10.0.0.1,10.0.0.2")
    return hosts


def _number_nodes(
    request: LaunchRequest, ips: ForeignArg, host: ForeignArg | None, translation: Translation
) -> LaunchRequest:
    """The command runs on each of these hosts, and a host's place in the list is its rank."""
    hosts = _listed_hosts(ips)
    if request.lists_hosts:
        raise click.UsageError(f"{ips.source} and --hosts or --hostfile both list the hosts; give only one")
    request = translation.set(request, "nnodes", ips, str(len(hosts)))
    if len(hosts) == 1 or request.node_rank is not None:
        if host:
            translation.unneeded(host, "this node's place is known without it")
        return request
    from dlaunch.store.net import own_address

    named = host.value if host else os.environ.get("POD_IP")
    if host or named in hosts:
        places = [place for place, name in enumerate(hosts) if name == named]
    else:
        places = [place for place, name in enumerate(hosts) if own_address(name)]
    if len(places) != 1:
        raise click.UsageError(
            f"{host or 'this host'} is {'more than one' if places else 'none'} of {ips}; "
            "add --rank N with its place in the list, counted from 0"
        )
    return replace(request, node_rank=places[0])


DIALECT = Dialect(
    "Paddle's launcher",
    tuple(Flag(name, (f"--{name}",)) for name in _NAMES),
    translate,
    shares=("nnodes", "nproc_per_node", "log_dir"),
)
