"""What the flags of `python -m paddle.distributed.launch` mean here."""

from __future__ import annotations

import re
from collections.abc import Mapping

import click

from dlaunch.launcher.cli.dialects.translation import LAST_PORT, ForeignArg, Translation
from dlaunch.launcher.config.output import OutputConfig

_START_PORT = 6070
_SAME = {
    "nnodes": "nnodes",
    "log_dir": "log_dir",
    "max_restart": "max_restarts",
    "elastic_timeout": "last_call",
}
_DEVICE_FLAGS = {"devices": "", "gpus": "gpu", "xpus": "xpu"}
_COLLECTIVE_ONLY = "dlaunch runs collective jobs; keep Paddle's launcher for this one"
_REFUSED = {
    **dict.fromkeys(("servers", "trainers", "trainer_num", "server_num"), _COLLECTIVE_ONLY),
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
    **dict.fromkeys(("gloo_port", "with_gloo"), "it is for parameter servers"),
}
_UNSUPPORTED = {
    "log_overwrite": "dlaunch appends to workerlog.N, so clear the folder first",
    "enable_gpu_log": "`dlaunch health-check` examines the devices",
    "auto_cluster_config": "give the script --env PADDLE_AUTO_CLUSTER=1",
}


def translate(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    job.habits["output"] = OutputConfig(log_path="workerlog.${local_rank}")
    for name, given in flags.items():
        if name in _SAME:
            job.set(_SAME[name], given, given.value)
        elif name == "nproc_per_node":
            job.set("nproc", given, given.number(1))
        elif name == "job_id":
            job.name_job(given)
        elif name == "rank" and given.number(-1) >= 0:
            job.set("node_rank", given, given.value)
        elif name == "run_mode" and given.value != "collective":
            given.refuse(_COLLECTIVE_ONLY)
        elif name in _REFUSED:
            given.refuse(_REFUSED[name])
        elif name in _UNNEEDED:
            job.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            job.unsupported(given, _UNSUPPORTED[name])
    _choose_devices(job, flags)
    _meet(job, flags)


def _choose_devices(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    names = [name for name in flags if name in _DEVICE_FLAGS]
    if not names:
        return
    if len(names) > 1:
        raise click.UsageError(f"--{names[0]} and --{names[1]} both list the devices; give only one")
    given, kind = flags[names[0]], _DEVICE_FLAGS[names[0]]
    if not re.fullmatch(r"[0-9]{1,9}( *, *[0-9]{1,9})*,?", given.value):
        given.reject("the numbers of devices, such as 0,1")
    devices = [int(number) for number in given.value.rstrip(",").split(",")]
    if len(set(devices)) < len(devices):
        given.reject("each device once")
    if "device" in job.typed and job.values["device"] not in ("auto", *([kind] if kind else ["gpu", "xpu"])):
        raise click.UsageError(f"{given} contradicts --device {job.values['device']}; give only one")
    if job.values["nproc"] is None or ("nproc" not in job.typed and "nproc_per_node" not in flags):
        job.values["nproc"] = len(devices)
    if job.values["nproc"] > len(devices):
        raise click.UsageError(
            f"{given} has too few devices for {job.values['nproc']} ranks; list more, or leave the number out"
        )
    job.habits.update(devices=tuple(devices), device_kind=kind)


def _meet(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    master, ips = flags.get("master"), flags.get("ips")
    for name in ("host", "start_port"):
        if name in flags and (not ips or (master and name == "start_port")):
            job.unneeded(flags[name], "each node finds its own address and free ports")
    hosts = _take_place(job, ips, flags.get("host")) if ips else []
    if master and not job.meets_elsewhere(master):
        if master.value.startswith("etcd://"):
            master.refuse("give a node's HOST:PORT, or --store redis://HOST:PORT, which outlives any node")
        host, port = master.address(None)
        if job.most_nodes > 1:
            job.meet_at(host, port or master.reject("a port other than 0"), "choose another port in --master")
    elif len(hosts) > 1 and not job.values["store"]:
        start = flags.get("start_port")
        job.meet_at(
            hosts[0], start.number(1, LAST_PORT) if start else _START_PORT, "choose another --start_port"
        )
    if job.most_nodes > 1 and not (job.values["store"] or job.lists_hosts or "SLURM_JOB_ID" in job.env):
        raise click.UsageError(
            "several nodes need a place to meet: add --master HOST:PORT, naming one of them"
        )


def _take_place(job: Translation, ips: ForeignArg, host: ForeignArg | None) -> list[str]:
    """The command runs on each of these hosts, and a host's place in the list is its rank."""
    hosts = [name.strip() for name in ips.value.rstrip(",").split(",")]
    if not all(re.fullmatch(r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*", name) for name in hosts):
        ips.reject("the nodes' addresses without ports, such as 10.0.0.1,10.0.0.2")
    if job.lists_hosts:
        raise click.UsageError(f"{ips.source} and --hosts or --hostfile both list the hosts; give only one")
    job.set("nnodes", ips, str(len(hosts)))
    if len(hosts) == 1 or job.values["node_rank"] is not None:
        if host:
            job.unneeded(host, "this node's place is known without it")
        return hosts
    from dlaunch.store.net import own_address

    named = host.value if host else job.env.get("POD_IP")
    if host or named in hosts:
        places = [place for place, name in enumerate(hosts) if name == named]
    else:
        places = [place for place, name in enumerate(hosts) if own_address(name)]
    if len(places) != 1:
        raise click.UsageError(
            f"{host or 'this host'} is {'more than one' if places else 'none'} of {ips}; "
            "add --rank N with its place in the list, counted from 0"
        )
    job.values["node_rank"] = places[0]
    return hosts
