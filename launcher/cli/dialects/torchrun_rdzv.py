"""torchrun's rendezvous flags: where the nodes meet, and what the ranks see as their master."""

from __future__ import annotations

import os
from dataclasses import replace

import click

from dlaunch.launcher import schedulers
from dlaunch.launcher.cli.dialects.translation import LAST_PORT, ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest

_MASTER_PORT, _C10D_PORT = 29500, 29400
_KEEP_ALIVE = {"keep_alive_interval": 5, "keep_alive_max_attempt": 3}
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_TIMEOUTS = {"timeout": "join_timeout", "join_timeout": "join_timeout", "last_call_timeout": "last_call"}


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    flags = {name: given for name, given in flags.items() if given.value or name == "standalone"}
    if standalone := flags.get("standalone"):
        if request.max_nodes > 1 or request.lists_hosts:
            raise click.UsageError(f"{standalone.source} is for a job of one node; leave it out")
        for name in ("rdzv_backend", "rdzv_endpoint", "master_addr"):
            if (given := flags.pop(name, None)) and given.typed:
                translation.unneeded(given, f"with {standalone.source} there is no other node to meet")
        if "master_port" in flags and standalone.typed and not flags["master_port"].typed:
            del flags["master_port"]
    if not request.lists_hosts:
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        if not (standalone or request.nnodes or is_inside_a_job()) and tasks != "1":
            translation.notes.append(
                f"warning: without --nnodes, each of srun's {tasks} tasks is a job of its own"
            )
        request = replace(request, nnodes=request.nnodes or (1, 1), standalone=request.max_nodes == 1)
    if given := flags.get("rdzv_id"):
        request = translation.name_job(request, given)
    backend = flags.get("rdzv_backend")
    is_static = backend is None or backend.value == "static"
    if given := flags.get("rdzv_conf"):
        is_c10d = not (is_static or request.store or request.lists_hosts) and request.max_nodes > 1
        request = _tune(request, given, translation, is_c10d=is_c10d)
    if given := flags.get("master_port"):
        request = replace(request, master_port=given.number(0, LAST_PORT))
    if backend is None or is_static:
        return _static(request, flags, translation)
    return _dynamic(request, flags, backend, translation)


def _static(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    """The address is that of the ranks' own store, so ours takes the next port."""
    port = request.master_port if "master_port" in flags or request.max_nodes == 1 else _MASTER_PORT
    host, given = "127.0.0.1", flags.get("rdzv_endpoint") or flags.get("master_addr")
    if endpoint := flags.get("rdzv_endpoint"):
        host, port = endpoint.address(port)
        for name, used in (("master_addr", host), ("master_port", str(port))):
            if name in flags and flags[name].typed and flags[name].value.strip("[]") != used:
                translation.unneeded(flags[name], f"{endpoint} takes its place")
        request = replace(request, master_port=port)
    elif given:
        host = _host(given)
    if translation.meets_elsewhere(request, given) or (not given and schedulers.can_place_store(request)):
        return request
    if given:
        request = replace(request, master_address=host)
    if request.max_nodes > 1:
        request = replace(request, master_port=port)
        named_by = endpoint or flags.get("master_port")
        if named_by and not 0 < port < LAST_PORT:
            named_by.reject(f"a port from 1 to {LAST_PORT - 1}, since the nodes meet on the next one")
        flag = "port in --rdzv-endpoint" if endpoint else "--master-port"
        request = translation.meet_at(
            request, host, port + 1, f"it is the one after MASTER_PORT, so choose another {flag}"
        )
        # To torchrun, a node that names no rank is node 0.
        option = given.source if given else "the default of --master-addr"
        request = replace(request, serves_store="if-reached", address_option=option)
    return request


def _dynamic(
    request: LaunchRequest, flags: ForeignArgs, backend: ForeignArg, translation: Translation
) -> LaunchRequest:
    """The address is that of the launchers' store."""
    endpoint, master = flags.get("rdzv_endpoint"), flags.get("master_addr")
    # torchrun pays no heed to it here, so working scripts may give every node the same one.
    says_first = request.node_rank == 0
    if request.node_rank is not None:
        request = replace(request, node_rank=None)
        rank = flags.get("node_rank", ForeignArg("--node-rank", ""))
        translation.unneeded(rank, f"with {backend} the nodes are given their ranks when they meet")
    if master and endpoint and master.typed:
        translation.unneeded(master, "MASTER_ADDR is the address of whichever node has rank 0")
    if backend.value != "c10d":
        if request.max_nodes > 1 and not request.store:
            backend.refuse("use c10d, or give --store redis://HOST:PORT for a store that outlives any node")
        translation.unneeded(backend, "dlaunch has a store of its own")
        return request
    given = endpoint or master
    host, port = endpoint.address(_C10D_PORT) if endpoint else (master and _host(master), _C10D_PORT)
    left_to_scheduler = not given and schedulers.can_place_store(request)
    if translation.meets_elsewhere(request, given) or request.max_nodes == 1 or left_to_scheduler:
        return request
    if endpoint and not port:
        endpoint.reject("a port other than 0, so that the other nodes can find it")
    if port == request.master_port == LAST_PORT:
        flags["master_port"].reject("another port than that of the endpoint")
    port += port == request.master_port
    if says_first and request.serves_store == "if-own":
        request = replace(request, serves_store="if-reached")
    request = replace(request, address_option=given.source if given else "the default of --rdzv-endpoint")
    return translation.meet_at(request, host or "localhost", port, "choose another --rdzv-endpoint")


def _host(given: ForeignArg) -> str:
    if given.value.count(":") > 1 and "[" not in given.value:
        given = ForeignArg(given.source, f"[{given.value}]", given.typed)
    host, port = given.address(0)
    if port:
        given.reject("a host without a port, which goes in --master-port")
    return host


def _tune(
    request: LaunchRequest, conf: ForeignArg, translation: Translation, *, is_c10d: bool
) -> LaunchRequest:
    keep_alive = {}
    for pair in filter(None, map(str.strip, conf.value.split(","))):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals and value):
            conf.reject("KEY=VALUE,KEY=VALUE")
        given = ForeignArg(f"{conf.source} {key}", value, conf.typed)
        if key in _TIMEOUTS:
            # torchrun reads `timeout` for one backend and `join_timeout` for another, so scripts give both.
            if key != "timeout" or "join_timeout" not in conf.value:
                request = translation.set(request, _TIMEOUTS[key], given, value)
        elif key == "is_host" and not is_c10d:
            translation.unneeded(given, "it chooses who serves a c10d endpoint, and this job has none")
        elif key == "is_host":
            if value.lower() not in (*_YES, *_NO):
                given.reject("1 or 0")
            request = replace(request, serves_store="always" if value.lower() in _YES else "never")
        elif key in _KEEP_ALIVE:
            keep_alive[key] = given.number(1)
        else:
            translation.unneeded(
                given, "--join-timeout, --last-call and --node-timeout steer dlaunch's rendezvous"
            )
    if keep_alive:
        interval, attempts = {**_KEEP_ALIVE, **keep_alive}.values()
        request = translation.set(request, "node_timeout", conf, str(interval * attempts))
    return request
