"""A job as the user asked for it, checked and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

# On a store that a node of the job serves, nothing else needs telling apart.
SHARED_JOB_ID = "default"
MAX_RANKS_PER_NODE = 1024
MAX_NODES = 16384


@dataclass(frozen=True)
class StoreChoice:
    url: str | None = field(default=None, repr=False)  # None: embedded, on loopback
    token: str = field(default="", repr=False)  # empty: no authentication
    control_key: str = field(
        default="", repr=False
    )  # of this node, where the store is open: control/proof.py
    if_busy: str = ""  # set where only this job can serve the store: what to do if its port is taken


@dataclass(frozen=True)
class Habits:
    """What another launcher's flags ask for, beyond what our own options can say."""

    launcher: str = ""  # "torchrun" or "paddle"
    open_store: bool = False  # there is no token, though the user did not ask for that
    if_store_port_is_busy: str = ""
    rank_per_cpu: bool = False  # without accelerators, --nproc auto counts the CPUs
    devices: list[int] = field(default_factory=list)
    device_kind: str = ""
    master_address: str = ""
    master_port: int = 0
    role: str = "default"
    # By local rank, or under "" for all: 1 is stdout, 2 is stderr and 3 is both.
    redirects: dict[str, int] = field(default_factory=dict)
    tee: dict[str, int] = field(default_factory=dict)
    tee_prefix: str = "[${role_name}${local_rank}]:"
    shown_ranks: list[int] = field(default_factory=list)  # local ranks; empty: all
    stdout_excerpts: list[str] = field(default_factory=list)
    stderr_excerpts: list[str] = field(default_factory=list)

    @property
    def rank_variables(self) -> dict[str, str]:
        """They overrule what dlaunch would choose."""
        chosen = {"ROLE_NAME": self.role, "MASTER_ADDR": self.master_address, "MASTER_PORT": self.master_port}
        return {name: str(value) for name, value in chosen.items() if value}


@dataclass(frozen=True)
class JobConfig:
    program: Program
    job_id: str
    nproc: int = 1
    device: str = "cpu"
    device_library: str = ""  # "nccl", "oneccl" or "bkcl"; it tells the two makers of XPUs apart
    device_notice: str = ""
    rendezvous: RendezvousConfig = field(default_factory=RendezvousConfig)
    node_rank: int | None = None
    store: StoreChoice = field(default_factory=StoreChoice)
    preload: Preload = field(default_factory=Preload)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    stall_warn: float = 300.0
    stall_timeout: float | None = None
    check_collectives: bool = False
    prefix: bool = True
    log_dir: str | None = None
    verbose: bool = False
    habits: Habits = field(default_factory=Habits)
    relay_mark: str = ""  # set when a first launcher speaks for this node: see starters/protocol.py
