"""A job as the user asked for it, checked and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.request import NodeSettings, Serving
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

# On a store that a node of the job serves, nothing else needs telling apart.
SHARED_JOB_ID = "default"
MAX_RANKS_PER_NODE = 1024
MAX_NODES = 16384


@dataclass(frozen=True)
class StoreChoice:
    url: str | None = field(default=None, repr=False)  # None: embedded, on loopback
    token: str = field(default="", repr=False)  # empty: no authentication
    control_key: str = field(default="", repr=False)  # this node's, where the store is open
    if_busy: str = ""  # set where only this job can serve the store: what to do if its port is taken
    serves: Serving = "if-own"
    on_all_addresses: bool = False  # even if the URL names just one
    named_by: str = "--store"
    usual_port: int = 0  # MASTER_PORT, which a firewall that was set up for torchrun lets through


@dataclass(frozen=True)
class JobConfig(NodeSettings):
    program: Program
    job_id: str
    nproc: int = 1
    device: str = "cpu"
    device_library: str = ""  # "nccl", "oneccl" or "bkcl"; it tells the two makers of XPUs apart
    device_notice: str = ""
    rendezvous: RendezvousConfig = field(default_factory=RendezvousConfig)
    store: StoreChoice = field(default_factory=StoreChoice)
    preload: Preload = field(default_factory=Preload)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    local_rank_flag: str = ""  # if the ranks get their local rank as an argument
    hints: tuple[str, ...] = ()  # of what the script had from its former launcher
    unified_comm: bool = True  # the flag, as the ranks will read it
