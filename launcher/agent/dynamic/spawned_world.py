"""A world that a rank has spawned, as far as it is on this node."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import field

from dlaunch.collectives.pmi.dynamic import SpawnCommand
from dlaunch.collectives.pmi.protocol import WorldAttributes
from dlaunch.collectives.ports import Ports
from dlaunch.launcher import cgroups, rank_names
from dlaunch.launcher.agent.process_manager import PmiManager, ProcessManager
from dlaunch.launcher.agent.world import World, WorldServices
from dlaunch.launcher.config import devices, program, rank_env
from dlaunch.launcher.config.job import JobConfig, WorldProgram
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
from dlaunch.store.address import join_host_port

_THREADS = "OMP_NUM_THREADS"
_PYTHON_OPTION = re.compile(r"-[BEIOPRbdqsu]+|-[WX].+")


@dataclass(frozen=True)
class SpawnOrder:
    """From the caller's node to each that takes part."""

    attempt: str  # its key prefix
    serial: int  # within the attempt
    origin: str  # the role from which it descends
    caller: str  # as users know that rank
    commands: tuple[SpawnCommand, ...]
    values: dict[str, str]
    folder: str  # the caller's
    shares: list[tuple[int, int]]  # a node's rank and its processes. Only the last, the caller's, may have 0.

    @property
    def key_prefix(self) -> str:
        return f"{self.attempt}/spawn{self.serial}"


@dataclass(frozen=True)
class Readiness:
    """Each of those nodes' answer to all the others. The world starts if none has a problem."""

    problem: str = ""
    address: str = ""
    ports: list[int] = field(default_factory=list)  # as a node holds them for an attempt


def configure(origin: JobConfig, order: SpawnOrder, place: int, env: Mapping[str, str]) -> JobConfig:
    """For the node at that `place` in the order. It looks at files and devices, and raises RequestError."""
    nproc, own_env = order.shares[place][1], {"PMI_SPAWNED": "1"}
    if _THREADS not in origin.env and not os.environ.get(_THREADS):
        own_env[_THREADS] = str(max(1, cgroups.usable_cpus() // max(nproc, origin.nproc)))
    env = {**env, **origin.role_env}
    programs = tuple(
        WorldProgram(command.count, _resolve(command, order.folder, env, origin.program.python), own_env)
        for command in order.commands
    )
    placement = devices.place(nproc, "cpu" if origin.device == "cpu" else "auto", env)
    reason = placement.reason and placement.reason._replace(fix="spawn no more on a node than it has devices")
    output = origin.output  # a prefix of the rank alone would pass for one of its parents'
    prefix = output.prefix if not output.prefix or "role_name" in output.prefix else None
    config = dataclasses.replace(
        origin,
        program=programs[0].program,
        programs=programs,
        nproc=nproc,
        device=placement.device,
        device_library=placement.library,
        device_notice=reason.notice("--device cpu") if reason else "",
        preload=Preload(),
        local_rank_flag="",
        master_address="",
        master_port=0,
        output=dataclasses.replace(output, prefix=prefix),
    )
    if not config.binding:
        return config
    from dlaunch.launcher.config.binding import of_spawned_world

    return of_spawned_world(config, env)


def _resolve(command: SpawnCommand, folder: str, env: Mapping[str, str], python: str) -> program.Program:
    """`python` is the parents' interpreter, which has their MPI and their packages."""
    cwd = program.checked_folder(command.info["wdir"], folder) if command.info.get("wdir") else folder
    name, *arguments = command.words
    for place in filter(None, command.info.get("path", "").split(os.pathsep)):
        if os.path.isfile(path := os.path.abspath(os.path.join(cwd, place, name))):
            name = path
            break
    if os.sep not in name and not name.endswith(".py"):
        name = shutil.which(name, path=env.get("PATH")) or name
    resolve = functools.partial(
        program.resolve,
        module=False,
        no_python=False,
        python=python if program.is_script(os.path.join(cwd, name)) else None,
        python_path=env.get("PYTHONPATH", ""),
        cwd=cwd,
    )
    # MPIPoolExecutor passes on its own interpreter's options. They must not hide the module from the runner.
    options = tuple(itertools.takewhile(_PYTHON_OPTION.fullmatch, arguments))
    if options and os.path.basename(name).startswith("python"):
        found = resolve([name, *arguments[len(options) :]])
        if found.is_python and found.target != name:
            return dataclasses.replace(found, python_options=options)
    return resolve([name, *arguments])


class SpawnedWorld(World):
    manager: PmiManager | None

    def __init__(
        self,
        services: WorldServices,
        config: JobConfig,
        attempt: Assignment,
        order: SpawnOrder,
        place: int,
        nodes: Sequence[Readiness],
        ports: Ports,
    ) -> None:
        counts = [count for _, count in order.shares if count]
        assignment = Assignment(
            attempt.attempt,
            order.key_prefix,
            attempt.restarts,
            node_rank=place,
            first_rank=sum(counts[:place]),
            layout=[[len(list(equal)), count] for count, equal in itertools.groupby(counts)],
            address=attempt.address,
            master_address=nodes[0].address,
            master_ports=nodes[0].ports[:MASTER_PORTS],
        )
        offset, role = rank_names.spawned_world(order.serial, order.origin)
        super().__init__(services, dataclasses.replace(config, role=role), assignment, role, offset)
        self.order, self._nodes, self._ports = order, nodes, ports

    def _start_manager(self) -> ProcessManager:
        return self._start_pmi()  # its parent has asked through PMI-1

    async def _fetch_endpoints(self) -> str:
        endpoints = ",".join(
            join_host_port(node.address, port) for node in self._nodes for port in node.ports[MASTER_PORTS:]
        )
        return endpoints if len(endpoints) <= rank_env.LONGEST_VALUE else ""

    @property
    def attributes(self) -> WorldAttributes:
        return dataclasses.replace(super().attributes, values=self.order.values)

    def account(self, number: int) -> str:
        return f"{super().account(number)}, spawned by {self.order.caller}"

    def fault_in_leaving(self, number: int, *, script_ended: bool) -> Failure | None:
        """Its parents would wait for ever, and often where no wait can be seen, as a pool's threads do."""
        if not (self.manager and self.manager.has_started(number - self.offset)):
            message = "exited with status 0 without starting MPI, so that MPI_Comm_spawn cannot return"
            hint = "A spawned program must call MPI_Init, of its parents' MPI. Start others with subprocess."
            return Failure("exit", message, 1, hint=hint)
        if self.runs_mpi(number) and not script_ended:
            hint = "Its parents cannot tell that it has gone. Return from the script, or call MPI_Finalize."
            return Failure("exit", "exited with status 0 without MPI_Finalize", 1, hint=hint)
        return None

    def close(self) -> None:
        super().close()
        self._ports.release()
