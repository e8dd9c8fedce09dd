"""A job as the user asked for it, checked and with its defaults filled in."""

from __future__ import annotations

from dataclasses import field, replace
from typing import TYPE_CHECKING

from dlaunch.collectives.pmi.protocol import WorldAttributes
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.request import NodeSettings, PortChoice, Serving
from dlaunch.launcher.config.role import RoleSpec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import RendezvousConfig
from dlaunch.store.address import StoreAddress

if TYPE_CHECKING:
    from dlaunch.launcher.binding.node import NodeBinding

# On a store that a node of the job serves, nothing else needs telling apart.
SHARED_JOB_ID = "default"
MAX_RANKS_PER_NODE = 1024
MAX_NODES = 16384


@dataclass(frozen=True)
class StoreChoice:
    url: str | None = field(default=None, repr=False)  # None: embedded, on loopback
    token: str = field(default="", repr=False)  # empty: no authentication
    control_key: str = field(default="", repr=False)  # this node's, where the store is open
    debug_key: str = field(default="", repr=False)  # this node's, without any other secret
    if_busy: str = ""  # set where only this job can serve the store: what to do if its port is taken
    serves: Serving = "if-own"
    ports: PortChoice | None = None  # unless it is just the URL's
    on_all_addresses: bool = False  # even if the URL names just one
    named_by: str = "--store"
    usual_port: int = 0  # MASTER_PORT, which a firewall that was set up for torchrun lets through

    @property
    def prompt_key(self) -> str:
        """What signs the traffic of `dlaunch debug`."""
        redis = StoreAddress.parse(self.url).redis if self.url else None
        return self.debug_key or self.token or (redis.password.hex() if redis else "")


@dataclass(frozen=True)
class WorldProgram:
    """One of the programs that share a world."""

    count: int
    program: Program
    env: dict[str, str] = field(default_factory=dict, repr=False)  # above the job's
    preload: Preload = field(default_factory=Preload)


@dataclass(frozen=True)
class JobConfig(NodeSettings):
    program: Program
    job_id: str
    nproc: int = 1
    device: str = "cpu"
    device_library: str = ""  # "nccl", "rccl", "oneccl" or "bkcl"; it tells the devices' makers apart
    device_notice: str = ""  # why the ranks run on the CPU, where that may surprise
    leaves_devices: bool = False  # they do, but may reach devices by themselves
    binding: NodeBinding | None = None
    rendezvous: RendezvousConfig = field(default_factory=RendezvousConfig)
    store: StoreChoice = field(default_factory=StoreChoice)
    preload: Preload = field(default_factory=Preload)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    local_rank_flag: str = ""  # if the ranks get their local rank as an argument
    hints: tuple[str, ...] = ()  # of what the script had from its former launcher
    unified_comm: bool = True  # the flag, as the ranks will read it
    programs: tuple[WorldProgram, ...] = ()  # in the order of their ranks, if not all run `program`
    appnum: int | None = None  # which of those this stands for: see `of_rank`
    # In a job of several, each role as if it were the job. `nproc` is then the most that a node may get.
    roles: tuple[JobConfig, ...] = ()
    # In one of those:
    spec: RoleSpec | None = None
    role_env: dict[str, str] = field(default_factory=dict, repr=False)  # beyond the node's
    obstacle: str = ""  # why it cannot run on this node

    @property
    def role_name(self) -> str:
        """Of the role that this is, or that has spawned it. Empty in a job without roles."""
        return self.spec.name if self.spec else ""

    @property
    def is_bound_tightly(self) -> bool:
        """Its binding leaves some ranks less than a CPU each, however many the node has."""
        return bool(self.binding and self.binding.is_crowded)

    def of_role(self, name: str) -> JobConfig:
        """With what has been settled of the job since it was configured."""
        own = next(role for role in self.roles if role.role == name)
        return replace(
            own, job_id=self.job_id, node_rank=self.node_rank, rendezvous=self.rendezvous, store=self.store
        )

    @property
    def attributes(self) -> WorldAttributes:
        return WorldAttributes(tuple(each.count for each in self.programs), self.universe_size)

    def of_rank(self, rank: int) -> JobConfig:
        """As if all ranks ran that one's program."""
        return self._of_program(self.attributes.appnum(rank)) if self.programs else self

    def per_program(self) -> list[JobConfig]:
        """For each role or program, the job as if all ranks ran that one."""
        return list(self.roles) or list(map(self._of_program, range(len(self.programs)))) or [self]

    def _of_program(self, appnum: int) -> JobConfig:
        own = self.programs[appnum]
        env, role_env = self.env | own.env, self.role_env | own.env
        return replace(
            self,
            program=own.program,
            preload=own.preload,
            env=env,
            role_env=role_env,
            programs=(),
            appnum=appnum,
        )
