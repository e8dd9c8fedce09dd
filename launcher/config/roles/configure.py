"""Makes a job of several roles, each of which is checked as if it were a job of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.config import devices, preload, program, rank_env
from dlaunch.launcher.config.job import MAX_RANKS_PER_NODE, JobConfig
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import RoleSpec, is_address_variable
from dlaunch.launcher.config.roles.devices import Share, divide
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rendezvous.roles import place

Configure = Callable[[LaunchRequest], JobConfig]

_HOW_TO_RUN = {"-m": "module", "--module": "module", "--no-python": "no_python"}
# Of Paddle's collective launch. Its parameter server takes them for signs of that.
_PADDLE_COLLECTIVE = (
    *("PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT", "PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE"),
    *("PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE", "PADDLE_RANK_IN_NODE"),
)


def configure_roles(request: LaunchRequest, env: dict[str, str], configure: Configure) -> JobConfig:
    """`env` is that of --env."""
    for name in filter(is_address_variable, env):
        raise RequestError(f"--env cannot set {name}: dlaunch gives each rank its own")
    specs = _main_first(request.roles)
    nproc = _check_placement(specs, request)
    if request.devices:
        env |= devices.mask_for(request.devices, request.device_kind, {**os.environ, **env})
    if not (env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")):
        env["OMP_NUM_THREADS"] = str(max(1, cgroups.usable_cpus() // nproc))
    shares = divide(specs, request, {**os.environ, **env})
    common = replace(request, roles=(), env=tuple(map("=".join, env.items())), devices=())
    common = replace(common, nproc_is_slots=False, rank_per_cpu=False)
    others = replace(common, master_port=0, master_address="")
    roles = [
        _configure_role(spec, others if index else common, shares[spec.name], configure)
        for index, spec in enumerate(specs)
    ]
    main = roles[0]
    return replace(
        main,
        roles=tuple(roles),
        spec=None,
        role=request.role,
        role_env={},
        obstacle="",
        nproc=nproc,
        device_notice="",
        rendezvous=replace(main.rendezvous, roles=[spec.shape for spec in specs]),
        preload=preload.Preload(reason="each role has its own"),
        env=env,
        hints=tuple(_hints(request, nproc, roles)),
    )


def _main_first(specs: Sequence[RoleSpec]) -> list[RoleSpec]:
    """The main role reads stdin, and may keep a State."""
    working = [spec for spec in specs if not spec.service]
    main = next((spec for spec in working if len(working) > 1 and _mentions_state(spec)), working[0])
    return [main, *(spec for spec in specs if spec is not main)]


def _mentions_state(spec: RoleSpec) -> bool:
    switches, command = _split(spec)
    try:
        script = program.resolve(command, module="module" in switches, no_python=False, python=None)
    except RequestError:  # it is named later, by its key
        return False
    return any(map(preload.mentions_state, script.sources()))


def _check_placement(specs: Sequence[RoleSpec], request: LaunchRequest) -> int:
    """Returns the most ranks that a node may get."""
    fewest, most = request.nnodes or (1, 1)
    for spec in specs:
        if spec.nodes > fewest:
            raise RequestError(
                f"{_key(request, spec)}.nodes is {spec.nodes}, but the job "
                f"{'has' if fewest == most else 'may have only'} {formatting.count(fewest, 'node')}; "
                "lower it, or give the job more with --hosts or --nnodes"
            )
    if all(spec.nodes for spec in specs) and (used := sum(spec.nodes for spec in specs)) < most:
        raise RequestError(
            f"{request.roles_file}: the roles' nodes add up to {used}, so some of the job's {most} would run "
            "nothing; leave out the nodes of one role, which then runs on all"
        )
    nproc = max(map(sum, zip(*place([spec.shape for spec in specs], fewest), strict=True)))
    if nproc > MAX_RANKS_PER_NODE:
        raise RequestError(
            f"the roles' nproc add up to {nproc}, over the limit of {MAX_RANKS_PER_NODE} a node"
        )
    return nproc


def _hints(request: LaunchRequest, nproc: int, roles: Sequence[JobConfig]) -> Iterator[str]:
    if request.nproc and request.nproc < nproc:
        yield (
            f"warning: the roles put up to {nproc} ranks on a node, though {os.uname().nodename} was given "
            f"{formatting.count(request.nproc, 'slot')}"
        )
    for spec in request.roles if not request.max_restarts else ():
        if spec.restart == "rank":
            yield f'warning: restart = "rank" does nothing for {spec.name} until you add --max-restarts N'
    if request.python and not any(_takes_python(spec, request) for spec in request.roles):
        yield "warning: --python does nothing: it is for roles whose command begins with a script or -m"
    if request.preload not in ("auto", "none") and not any(role.program.is_python for role in roles):
        yield "warning: --preload does nothing: no role runs a Python script or module"


def _configure_role(spec: RoleSpec, job: LaunchRequest, share: Share, configure: Configure) -> JobConfig:
    request, key, notice, obstacle = _as_request(spec, job, share), _key(job, spec), "", ""
    env = dict(pair.split("=", 1) for pair in request.env)
    if not (_checked_command(spec, request, key, env).is_python or spec.preload or job.preload == "none"):
        request = replace(request, preload="auto")  # the job's modules are for its other roles
    problem = _device_problem(request, share, env)
    if problem and request.device == "auto":
        notice = f'{spec.name} runs on the CPU: {problem}. device = "cpu" silences this.'
    elif problem and job.max_nodes > 1 and (spec.nodes or spec.by_node):  # it may well run elsewhere
        obstacle = f"{key}.device: {problem}"
    elif problem:
        raise RequestError(f"{key}.device: {problem}")
    config = configure(replace(request, device="cpu") if problem else request)
    folder, name = os.path.split(config.output.log_path)
    output = replace(config.output, log_path=spec.log_path or os.path.join(folder, f"{spec.name}-{name}"))
    withheld = (*_PADDLE_COLLECTIVE, *["PADDLE_TRAINER_ID"] * spec.service) if spec.paddle_role else ()
    config = replace(config, spec=spec, role=spec.name, output=output, withheld=withheld, obstacle=obstacle)
    if notice:
        config = replace(config, device_notice=notice, leaves_devices=True)
    return replace(config, role_env=rank_env.role_environment(config, os.environ))


def _as_request(spec: RoleSpec, job: LaunchRequest, share: Share) -> LaunchRequest:
    switches, command = _split(spec)
    if not command or command[0].startswith("-"):
        raise RequestError(
            f"{_key(job, spec)}.command begins with a script, a program, or -m and a module; "
            "dlaunch's options go on its command line"
        )
    return replace(
        job,
        command=command,
        module=job.module or "module" in switches,
        no_python=job.no_python or "no_python" in switches,
        nproc=spec.nproc,
        device=spec.device or job.device,
        env=(*job.env, *map("=".join, share.mask.items()), *spec.env),
        python=spec.python or (job.python if _takes_python(spec, job) else None),
        preload=spec.preload or job.preload,
    )


def _takes_python(spec: RoleSpec, job: LaunchRequest) -> bool:
    """The job's --python is not meant for a role that is another program, or that names its interpreter."""
    switches, command = _split(spec)
    if job.module or "module" in switches:
        return True
    return not (job.no_python or "no_python" in switches) and program.is_script(command[0])


def _checked_command(
    spec: RoleSpec, request: LaunchRequest, key: str, env: dict[str, str]
) -> program.Program:
    """As `configure` will, but naming the key."""
    name = "python"
    try:
        if spec.python:
            program.find_program(spec.python, "the interpreter")
        name = "command"
        command = program.resolve(
            request.command,
            module=request.module,
            no_python=request.no_python,
            python=request.python,
            python_path=env.get("PYTHONPATH", ""),
        )
        name = "preload"
        if spec.preload:
            preload.choose(spec.preload, command, forks_once=True)
    except RequestError as error:
        advice = _advice(request.command[0]) if name == "command" else ""
        raise RequestError(f"{key}.{name}: {error}{advice}" if request.roles_file else str(error)) from None
    return command


def _advice(first_word: str) -> str:
    if os.path.lexists(first_word):
        return ""
    if re.match(r"\w+=", first_word):
        return "; variables go into the role's env"
    return "; in a list, each word has its own quotes" if " " in first_word else ""


def _device_problem(request: LaunchRequest, share: Share, env: dict[str, str]) -> str:
    if request.device in ("auto", "cpu"):
        return share.shortage
    if share.shortage:
        fix = 'lower nproc, or use device = "cpu"'
        return f'"{request.device}" needs a device for each rank, but {share.shortage}; {fix}'
    try:
        devices.place(request.nproc, request.device, {**os.environ, **env})
    except RequestError as error:
        return str(error)
    return ""


def _split(spec: RoleSpec) -> tuple[set[str], tuple[str, ...]]:
    """The options that say how to run its command, and the command."""
    count = next((at for at, word in enumerate(spec.command) if word not in _HOW_TO_RUN), len(spec.command))
    return {_HOW_TO_RUN[word] for word in spec.command[:count]}, spec.command[count:]


def _key(request: LaunchRequest, spec: RoleSpec) -> str:
    return f"{request.roles_file}: {spec.name}" if request.roles_file else spec.name
