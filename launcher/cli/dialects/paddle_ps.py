"""Paddle's parameter-server launch: two roles that run the same script. The servers are a service."""

from __future__ import annotations

import itertools
import os
from dataclasses import replace

import click

from dlaunch.launcher.cli.dialects.translation import LAST_PORT, ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.job import MAX_RANKS_PER_NODE
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import PADDLE_SERVER, PADDLE_TRAINER, RoleSpec
from dlaunch.store.address import join_host_port

_COUNTS, _LISTS = ("server_num", "trainer_num", "worker_num"), ("servers", "trainers", "workers")
NAMES = (*_COUNTS, *_LISTS)


def is_meant(flags: ForeignArgs) -> bool:
    mode, own = flags.get("run_mode"), [flags[name] for name in NAMES if name in flags and flags[name].value]
    if own and mode and mode.value == "collective":
        raise click.UsageError(f"{own[0]} is for a parameter server, and contradicts {mode}; give only one")
    return bool(own or (mode and mode.value == "ps"))


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    flags = {name: given for name, given in flags.items() if given.value}
    if not request.command:
        raise click.UsageError("name a script to run, as in: dlaunch --server_num 1 --trainer_num 2 train.py")
    if "nproc" in translation.typed or "nproc_per_node" in flags:
        source = flags["nproc_per_node"].source if "nproc_per_node" in flags else "--nproc"
        raise click.UsageError(f"{source} is for a collective job; give --server_num and --trainer_num")
    gloo = _with_gloo(request, flags).number(0, 2)
    env: tuple[str, ...] = (f"PADDLE_WITH_GLOO={gloo}", "PADDLE_GLOO_RENDEZVOUS=3")
    trainer = RoleSpec(PADDLE_TRAINER, request.command, env=env, paddle_role="TRAINER")
    trainer = replace(trainer, log_path="workerlog.${local_rank}")
    server = replace(trainer, name=PADDLE_SERVER, paddle_role="PSERVER", log_path="serverlog.${local_rank}")
    server = replace(server, service=True, device="cpu")
    servers, trainers = flags.get("servers"), _either(flags, "trainers", "workers")
    server_num, trainer_num = flags.get("server_num"), _either(flags, "trainer_num", "worker_num")
    if not (servers or trainers):
        if "gloo_port" in flags:
            translation.unneeded(flags["gloo_port"], "gloo meets on a free port")
        counted = replace(trainer, nproc=_count(trainer_num)), replace(server, nproc=_count(server_num))
        return replace(request, nproc=None, roles=counted)
    if not (servers and trainers):
        raise click.UsageError("--servers and --trainers list the endpoints together; give both, or neither")
    for count in filter(None, (server_num, trainer_num)):
        translation.unneeded(count, f"{servers.source} and {trainers.source} list each process")
    hosts = list(dict.fromkeys(host for given in (trainers, servers) for host, _ in _endpoints(given)))
    _check_lists(servers, trainers)
    # A server finds its place by its address in the list, so any order will do.
    env += (
        f"PADDLE_PSERVERS_IP_PORT_LIST={','.join(join_host_port(*each) for each in _endpoints(servers))}",
    )
    if "gloo_port" in flags:
        port = flags["gloo_port"].number(1, LAST_PORT)
        env += (f"PADDLE_GLOO_HTTP_ENDPOINT={join_host_port(_endpoints(servers)[0][0], port)}",)
    roles = tuple(
        _listed(replace(role, env=env), given, hosts)
        for role, given in ((trainer, trainers), (server, servers))
    )
    return replace(request, nproc=None, roles=roles)


def listed_hosts(request: LaunchRequest, flags: ForeignArgs) -> ForeignArg | None:
    """The hosts of --servers and --trainers, as --ips would list them."""
    given = [
        flags[name] for name in ("trainers", "workers", "servers") if name in flags and flags[name].value
    ]
    if not (request.roles and given):
        return None
    hosts = dict.fromkeys(host for each in given for host, _ in _endpoints(each))
    return ForeignArg("the hosts of --servers and --trainers", ",".join(hosts))


def _with_gloo(request: LaunchRequest, flags: ForeignArgs) -> ForeignArg:
    """Paddle's launcher takes it from the variable too."""
    name = "PADDLE_WITH_GLOO"
    given = {**os.environ, **dict(pair.partition("=")[::2] for pair in request.env)}
    return flags.get("with_gloo") or ForeignArg(name, given.get(name) or "1")


def _either(flags: ForeignArgs, name: str, older: str) -> ForeignArg | None:
    if name in flags and older in flags and flags[name].value != flags[older].value:
        raise click.UsageError(f"{flags[name]} contradicts {flags[older]}; give only one")
    return flags.get(name) or flags.get(older)


def _count(given: ForeignArg | None) -> int:
    return given.number(1, MAX_RANKS_PER_NODE) if given else 1


def _endpoints(given: ForeignArg) -> list[tuple[str, int]]:
    words = [word.strip() for word in given.value.rstrip(",").split(",")]
    if not all(word.count(":") == 1 for word in words):
        given.reject("HOST:PORT,HOST:PORT, with names or IPv4 addresses")
    endpoints = [replace(given, value=word).address(None) for word in words]
    if not all(port for _, port in endpoints):
        given.reject("ports other than 0")
    return endpoints


def _check_lists(servers: ForeignArg, trainers: ForeignArg) -> None:
    everyone = [*_endpoints(servers), *_endpoints(trainers)]
    if twice := next((each for each in everyone if everyone.count(each) > 1), None):
        raise click.UsageError(
            f"{join_host_port(*twice)} is listed twice; each process needs a port of its own"
        )
    runs = [host for host, _ in itertools.groupby(host for host, _ in _endpoints(trainers))]
    if len(set(runs)) < len(runs):
        trainers.reject("each host's trainers side by side")


def _listed(role: RoleSpec, given: ForeignArg, hosts: list[str]) -> RoleSpec:
    endpoints = sorted(_endpoints(given), key=lambda each: hosts.index(each[0]))
    by_node = tuple(sum(host == own for own, _ in endpoints) for host in hosts)
    return replace(
        role,
        nproc=max(by_node),
        by_node=by_node,
        endpoints=tuple(join_host_port(*each) for each in endpoints),
    )
