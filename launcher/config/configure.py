"""From the options' values to a checked job."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.launcher import cgroups
from dlaunch.launcher.config import devices, preload, program, rank_env
from dlaunch.launcher.config.job import (
    MAX_NODES,
    MAX_RANKS_PER_NODE,
    SHARED_JOB_ID,
    Habits,
    JobConfig,
    StoreChoice,
)
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.rendezvous.messages import RendezvousConfig
from dlaunch.store.address import StoreAddress
from dlaunch.store.token import find_token, new_token


def configure(values: Mapping[str, Any]) -> JobConfig:
    if values.get("one_rank"):  # it is told how many ranks to stand for; 0 is auto
        words = [*values["command"], str(values["nproc"] or 0)]
        values = {**values, "command": words, "nproc": 1, "device": "cpu"}
    env = parse_env(values["env"])
    if UNIFIED_COMM in env:  # the agent reads the flag as the ranks will
        os.environ[UNIFIED_COMM] = env[UNIFIED_COMM]
    command = program.resolve(
        values["command"], module=values["module"], no_python=values["no_python"], python=values["python"]
    )
    habits = Habits(**values.get("habits", {}))
    if habits.devices:
        from dlaunch.launcher.cli.dialects.devices import mask_for

        env |= mask_for(habits.devices, habits.device_kind, {**os.environ, **env})
    placement = _place(values, habits, {**os.environ, **env})
    nproc = placement.nproc
    if habits.launcher == "torchrun" and nproc > 1 and not os.environ.get("OMP_NUM_THREADS"):
        env.setdefault("OMP_NUM_THREADS", "1")
    if nproc > MAX_RANKS_PER_NODE:
        raise UsageError(f"--nproc {nproc} is over the limit of {MAX_RANKS_PER_NODE} ranks a node")
    rules = choose_rules(values)
    if rules.max_nodes > 1 and not values["store"]:
        raise UsageError(
            "several nodes need a place to meet: add --store tcp://HOST:PORT, where HOST is one of them"
        )
    if values["stall_timeout"] and not command.is_python:
        raise UsageError(
            f"--stall-timeout cannot see into the program {command.target}; "
            "give dlaunch the Python script itself"
        )
    forks_once = nproc == 1 and not rules.max_restarts and not rules.elastic
    return JobConfig(
        program=command,
        job_id=values["job_id"] or (SHARED_JOB_ID if rules.max_nodes > 1 else os.urandom(3).hex()),
        nproc=nproc,
        device=placement.device,
        device_library=placement.library,
        device_notice=placement.notice,
        rendezvous=rules,
        node_rank=values["node_rank"],
        store=dataclasses.replace(choose_store(values), if_busy=habits.if_store_port_is_busy),
        preload=preload.choose(values["preload"], command, forks_once=forks_once),
        env=env,
        stall_warn=values["stall_warn"],
        stall_timeout=values["stall_timeout"],
        check_collectives=values["check_collectives"],
        prefix=not values["no_prefix"],
        log_dir=writable_folder(values["log_dir"], "--log-dir") if values["log_dir"] else None,
        verbose=values["verbose"],
        habits=habits,
    )


def _place(values: Mapping[str, Any], habits: Habits, env: Mapping[str, str]) -> devices.Placement:
    placement = devices.place(values["nproc"], values["device"], env)
    if placement.device != "cpu":
        return placement
    if habits.rank_per_cpu and not values["nproc"]:
        return dataclasses.replace(placement, nproc=cgroups.usable_cpus())
    if habits.devices and not placement.notice:
        notice = f"running on the CPU: {os.uname().nodename} offers none of the listed devices"
        return dataclasses.replace(placement, notice=notice)
    return placement


def choose_rules(values: Mapping[str, Any]) -> RendezvousConfig:
    min_nodes, max_nodes = values["nnodes"] or (1, 1)
    if max_nodes > MAX_NODES:
        raise UsageError(f"--nnodes {max_nodes} is over the limit of {MAX_NODES} nodes")
    if (node_rank := values["node_rank"]) is not None and node_rank >= max_nodes:
        raise UsageError(f"--node-rank {node_rank} does not fit --nnodes {max_nodes}: node ranks start at 0")
    names = ("max_restarts", "join_timeout", "last_call", "node_timeout", "grace")
    tolerant = values.get("tolerant", False)
    expected = list(values.get("expected_hosts") or ())
    times = {name: values[name] for name in names}
    return RendezvousConfig(
        min_nodes,
        max_nodes,
        expected_hosts=expected,
        tolerant=tolerant,
        preflight=values.get("preflight", False),
        started_nodes=values.get("started_nodes", 0 if values["store"] else 1),
        **times,
    )


def choose_store(values: Mapping[str, Any]) -> StoreChoice:
    url, token_file = values["store"], values["token_file"]
    if values["no_auth"] and token_file:
        raise UsageError("--no-auth and --token-file contradict each other; give only one")
    if "token" in values:  # a starter has settled it
        return StoreChoice(url, values["token"])
    if url and StoreAddress.parse(url).scheme != "tcp":
        # A variable in the user's profile is meant for their other jobs.
        if (token_file or values["no_auth"]) and not {"DLAUNCH_TOKEN_FILE", "DLAUNCH_NO_AUTH"} & {
            *os.environ
        }:
            option = "--token-file" if token_file else "--no-auth"
            raise UsageError(f"{option} is for a tcp:// store; Redis takes its password in the URL")
        return StoreChoice(url)
    if values["no_auth"]:
        return StoreChoice(url, control_key=new_token() if values.get("habits", {}).get("open_store") else "")
    if not url and not token_file and not os.environ.get("DLAUNCH_TOKEN"):
        return StoreChoice(None, new_token())
    return StoreChoice(url, find_token(token_file, create=True) or "")


def parse_env(pairs: Sequence[str]) -> dict[str, str]:
    env = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise UsageError(f"--env takes NAME=VALUE, not {pair!r}")
        if rank_env.is_identity(name):
            raise UsageError(f"--env cannot set {name}: dlaunch gives each rank its own")
        env[name] = value
    return env


def writable_folder(path: str, option: str) -> str:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{option}: cannot make the folder {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UsageError(f"{option}: the folder {path} is not writable")
    return os.path.abspath(path)
