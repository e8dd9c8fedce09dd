"""From a request to a checked job."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from dlaunch.collectives import flags
from dlaunch.collectives.device.cpu_notice import Reason
from dlaunch.collectives.device.inventory import cpu_is_forced
from dlaunch.launcher import cgroups
from dlaunch.launcher.config import devices, former_launcher, preload, program, rank_env
from dlaunch.launcher.config.job import (
    MAX_NODES,
    MAX_RANKS_PER_NODE,
    SHARED_JOB_ID,
    JobConfig,
    StoreChoice,
    WorldProgram,
)
from dlaunch.launcher.config.request import LaunchRequest, NodeSettings
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rendezvous.messages import RendezvousConfig
from dlaunch.store.address import StoreAddress
from dlaunch.store.token import find_token, new_token


def configure(request: LaunchRequest) -> JobConfig:
    config = _configure(request)
    if request.bind == "none":
        return config
    from dlaunch.launcher.config.binding import with_binding

    return with_binding(config, request, parse_env(request.env))


def _configure(request: LaunchRequest) -> JobConfig:
    env = parse_env(request.env)
    if request.roles:
        from dlaunch.launcher.config.roles.configure import configure_roles

        config = configure_roles(request, env, _configure)
        working = [role.program for role in config.roles if role.spec and not role.spec.service]
        _require_python(request.stall_timeout, "--stall-timeout", working)
        _require_python(request.post_mortem, "--post-mortem", [role.program for role in config.roles])
        return config
    programs = _programs(request, env)
    command = (
        programs[0].program
        if programs
        else program.resolve(
            request.command,
            module=request.module,
            no_python=request.no_python,
            python=request.python,
            python_path=env.get("PYTHONPATH", ""),
        )
    )
    if request.devices:
        env |= devices.mask_for(request.devices, request.device_kind, {**os.environ, **env})
    placement = _place(request, {**os.environ, **env})
    nproc = placement.nproc
    if request.omp_threads and nproc > 1 and not os.environ.get("OMP_NUM_THREADS"):
        env.setdefault("OMP_NUM_THREADS", str(request.omp_threads))
    if nproc > MAX_RANKS_PER_NODE:
        raise RequestError(f"--nproc {nproc} is over the limit of {MAX_RANKS_PER_NODE} ranks a node")
    rendezvous = choose_rendezvous(request)
    if request.state_dir:
        rendezvous = replace(rendezvous, state_dir=writable_folder(request.state_dir, "--state-dir"))
    if rendezvous.max_nodes > 1 and not request.store:
        raise RequestError(
            "several nodes need a place to meet: add --store tcp://HOST:PORT, where HOST is one of them"
        )
    if not request.roles_file:  # else this is one role of several
        commands = [each.program for each in programs] or [command]
        _require_python(request.stall_timeout, "--stall-timeout", commands)
        _require_python(request.post_mortem, "--post-mortem", commands)
    forks_once = nproc == 1 and not rendezvous.max_restarts and not rendezvous.elastic
    config = JobConfig(
        program=command,
        job_id=request.job_id or (SHARED_JOB_ID if rendezvous.max_nodes > 1 else os.urandom(3).hex()),
        nproc=nproc,
        device=placement.device,
        device_library=placement.library,
        device_notice=_device_notice(placement, [each.program for each in programs] or [command]),
        leaves_devices=placement.leaves_devices,
        rendezvous=rendezvous,
        store=_with_serving(_with_debug_key(choose_store(request)), request),
        preload=preload.choose(
            "none" if programs else request.preload, command, forks_once=forks_once, env={**os.environ, **env}
        ),
        programs=_with_preload(programs, request.preload, rendezvous, {**os.environ, **env}),
        env=env,
        local_rank_flag=former_launcher.local_rank_flag(request, command),
        hints=tuple(former_launcher.hints(request, command, {**os.environ, **env})),
        unified_comm=_unified_comm(env),
        **{each.name: getattr(request, each.name) for each in fields(NodeSettings)},
    )
    return replace(
        config,
        rank_aliases=former_launcher.with_mpirun(
            request.rank_aliases, [each.program for each in programs] or [command], {**os.environ, **env}
        ),
        output=replace(request.output, prefix="") if request.no_prefix else request.output,
        log_dir=writable_folder(request.log_dir, "--log-dir") if request.log_dir else None,
    )


def _require_python(value: object, option: str, commands: Sequence[program.Program]) -> None:
    if value and not any(each.is_python for each in commands):
        raise RequestError(
            f"{option} cannot see into the program {commands[0].target}; "
            "give dlaunch the Python script itself"
        )


def _programs(request: LaunchRequest, env: Mapping[str, str]) -> tuple[WorldProgram, ...]:
    """Of a line that joins several. --python is for those that are scripts or modules."""
    programs = []
    for each in request.programs:
        own = parse_env(each.env)
        resolve = functools.partial(
            program.resolve,
            each.command,
            module=each.module,
            no_python=each.no_python,
            python_path={**env, **own}.get("PYTHONPATH", ""),
            cwd=each.folder and program.checked_folder(each.folder),
        )
        found = resolve(python=request.python if each.module else None)
        if request.python and found.is_python and found.target == each.command[0]:
            found = resolve(python=request.python)
        programs.append(WorldProgram(each.count, found, own))
    return tuple(programs)


def _with_preload(
    programs: Sequence[WorldProgram], setting: str, rendezvous: RendezvousConfig, env: Mapping[str, str]
) -> tuple[WorldProgram, ...]:
    """Modules that the user names are for the scripts among them."""
    chosen, has_script = [], any(each.program.is_python for each in programs)
    for each in programs:
        own = "none" if has_script and not each.program.is_python else setting
        forks_once = each.count == 1 and not rendezvous.max_restarts
        choice = preload.choose(own, each.program, forks_once=forks_once, env={**env, **each.env})
        chosen.append(replace(each, preload=choice))
    return tuple(chosen)


def _place(request: LaunchRequest, env: Mapping[str, str]) -> devices.Placement:
    if request.nproc_is_slots and request.nproc:
        found = devices.place(None, request.device, env)
        request = replace(
            request, nproc=request.nproc if found.device == "cpu" else min(found.nproc, request.nproc)
        )
    placement = devices.place(request.nproc, request.device, env)
    if placement.device != "cpu":
        return placement
    if request.rank_per_cpu and not request.nproc:
        return replace(placement, nproc=cgroups.usable_cpus())
    if request.devices and not placement.reason and request.device != "cpu" and not cpu_is_forced(env):
        cause = f"{os.uname().nodename} offers none of the listed devices"
        return replace(placement, reason=Reason(cause, "check the driver"))
    return placement


def _device_notice(placement: devices.Placement, commands: Sequence[program.Program]) -> str:
    if placement.device == "cpu":
        return placement.notice
    from dlaunch.launcher.config import framework_builds

    imports = {name for each in commands for name in former_launcher.imports(each)}
    return framework_builds.notice(imports, framework_builds.search_path(commands[0]), placement.library)


def _unified_comm(env: Mapping[str, str]) -> bool:
    name = flags.UNIFIED_COMM
    return flags.parse(name, env[name]) if name in env else flags.unified_comm()


def choose_rendezvous(request: LaunchRequest) -> RendezvousConfig:
    min_nodes, max_nodes = request.nnodes or (1, 1)
    if max_nodes > MAX_NODES:
        raise RequestError(f"--nnodes {max_nodes} is over the limit of {MAX_NODES} nodes")
    if (node_rank := request.node_rank) is not None and node_rank >= max_nodes:
        raise RequestError(
            f"--node-rank {node_rank} does not fit --nnodes {max_nodes}: node ranks start at 0"
        )
    if request.state_every and not request.state_dir:
        raise RequestError("--state-every says how often to write to --state-dir; add --state-dir FOLDER")
    started_nodes = request.started_nodes or (0 if request.store else 1)
    return RendezvousConfig(
        min_nodes,
        max_nodes,
        max_restarts=request.max_restarts,
        join_timeout=request.join_timeout,
        last_call=request.last_call,
        node_timeout=request.node_timeout,
        grace=request.grace,
        expected_hosts=list(request.expected_hosts),
        preflight=request.preflight,
        started_nodes=started_nodes,
        state_dir=request.state_dir or "",
        state_every=request.state_every or RendezvousConfig.state_every,
    )


def choose_store(request: LaunchRequest) -> StoreChoice:
    url, token_file = request.store, request.token_file
    if request.no_auth and token_file:
        raise RequestError("--no-auth and --token-file contradict each other; give only one")
    if request.token is not None:
        return StoreChoice(url, request.token)
    if url and StoreAddress.parse(url).scheme != "tcp":
        # A variable in the user's profile is meant for their other jobs.
        from_profile = "DLAUNCH_TOKEN_FILE" in os.environ or "DLAUNCH_NO_AUTH" in os.environ
        if (token_file or request.no_auth) and not from_profile:
            option = "--token-file" if token_file else "--no-auth"
            raise RequestError(f"{option} is for a tcp:// store; Redis takes its password in the URL")
        return StoreChoice(url)
    if request.no_auth:
        return StoreChoice(url, control_key=new_token() if request.open_store else "")
    if not url and not token_file and not os.environ.get("DLAUNCH_TOKEN"):
        return StoreChoice(None, new_token())
    return StoreChoice(url, find_token(token_file, create=True) or "")


def _with_debug_key(store: StoreChoice) -> StoreChoice:
    """A prompt runs any code, so none is given to whoever merely reaches the store."""
    return store if store.prompt_key else replace(store, debug_key=new_token())


def _with_serving(store: StoreChoice, request: LaunchRequest) -> StoreChoice:
    is_foreign = bool(request.busy_port_hint)  # another launcher's address, which it would serve everywhere
    store = replace(
        store, if_busy=request.busy_port_hint, usual_port=request.master_port, ports=request.store_ports
    )
    if request.max_nodes == 1:
        return store
    # With --no-auth, an address of --store is all that keeps others out.
    is_first = request.node_rank == 0 and (is_foreign or bool(store.token))
    serves = request.serves_store
    if serves in ("if-own", "if-reached") and request.node_rank is not None:
        serves = "if-reached" if is_first else "if-own"
    named_by = request.address_option or ("the master's address" if is_foreign else "--store")
    return replace(store, serves=serves, on_all_addresses=is_foreign or is_first, named_by=named_by)


def parse_env(pairs: Sequence[str]) -> dict[str, str]:
    env = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise RequestError(f"--env takes NAME=VALUE, not {pair!r}")
        if rank_env.is_identity(name):
            raise RequestError(f"--env cannot set {name}: dlaunch gives each rank its own")
        env[name] = value
    return env


def writable_folder(path: str, option: str) -> str:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise RequestError(f"{option}: cannot make the folder {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise RequestError(f"{option}: the folder {path} is not writable")
    return os.path.abspath(path)
