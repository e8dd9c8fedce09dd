"""A job as the user asked for it, checked and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlaunch.launcher.preload import Preload
from dlaunch.launcher.program import Program
from dlaunch.launcher.rendezvous.messages import Rules

# On a store that a node of the job serves, nothing else needs telling apart.
SHARED_JOB_ID = "default"
MAX_RANKS_PER_NODE = 1024
MAX_NODES = 16384


@dataclass(frozen=True)
class StoreChoice:
    url: str | None = field(default=None, repr=False)  # None: embedded, on loopback
    token: str = field(default="", repr=False)  # empty: no authentication


@dataclass(frozen=True)
class JobConfig:
    program: Program
    job_id: str
    nproc: int = 1
    device: str = "cpu"
    device_library: str = ""  # "nccl", "oneccl" or "bkcl"; it tells the two makers of XPUs apart
    device_notice: str = ""
    rules: Rules = field(default_factory=Rules)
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
    relay_mark: str = ""  # set when a first launcher speaks for this node: see starters/protocol.py
