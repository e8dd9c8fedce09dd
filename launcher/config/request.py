"""What a launch is asked to do, before anything is checked or looked up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, Literal

from dlaunch.launcher.config.output import OutputConfig
from dlaunch.launcher.config.role import RoleSpec
from dlaunch.launcher.frozen import dataclass

# When a node serves a tcp:// store. "if-reached": also if the address is none of its own, yet leads to it.
Serving = Literal["never", "if-own", "if-reached", "always"]


@dataclass(frozen=True)
class PortChoice:
    """The store is at the first of these ports that was free on its host, and known there by its name."""

    ports: tuple[int, ...]
    name: str


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """The part of a request that needs no looking up, and that the job keeps under the same names."""

    node_rank: int | None = None
    stall_warn: float = 300.0
    stall_timeout: float | None = None
    step_timeout: float | None = None
    post_mortem: bool = False
    debug_timeout: float = 600.0
    check_collectives: bool = False
    log_dir: str | None = None
    metrics: tuple[str, int] | None = None  # the host and port to serve them on
    verbose: int = 0
    detach: bool = False
    bind: str = "none"

    # These have no option.
    record: bool = True  # keep a record for `dlaunch status`
    command_line: tuple[str, ...] = field(default=(), repr=False)  # as typed, for the record to mask
    snapshot_folder: str = ""  # under --sync, the name of the job's folder, which no other launch has
    watch_ports: bool = True  # tell when a firewall blocks the ranks
    output: OutputConfig = field(default_factory=OutputConfig)
    master_address: str = ""  # empty: that of node 0
    master_port: int = 0  # 0: a free one
    role: str = "default"
    error_files: bool = False  # give each rank a TORCHELASTIC_ERROR_FILE
    rank_aliases: tuple[str, ...] = ()  # the launchers whose names for its place a rank gets too
    withheld: tuple[str, ...] = ()  # variables of its place that a rank does not get
    universe_size: int | None = None  # MPI_UNIVERSE_SIZE
    unused_hosts: tuple[str, ...] = ()  # that were listed, but have no rank and so no node
    signals_reach_ranks: bool = False  # a scheduler may signal the ranks itself, along with their agent
    report_bindings: bool = False  # even without `verbose`
    # The ranks of each of the launch's other nodes on this machine, before and after this one. 0: as many.
    neighbours: tuple[tuple[int, ...], ...] = ((), ())


@dataclass(frozen=True)
class ProgramRequest:
    """One of several programs that share a world."""

    count: int
    command: tuple[str, ...]
    module: bool = False
    no_python: bool = False
    env: tuple[str, ...] = field(default=(), repr=False)  # NAME=VALUE, above the job's
    folder: str = ""


@dataclass(frozen=True)
class LaunchRequest(NodeSettings):
    """Dialects, schedulers and ssh make one request from another; `configure` makes a job of the last."""

    # The options, under their names and with their defaults: see cli/options.py.
    command: tuple[str, ...] = ()
    nproc: int | None = None  # None: auto
    device: str = "auto"
    module: bool = False
    no_python: bool = False
    pass_local_rank: bool = False
    python: str | None = None
    env: tuple[str, ...] = field(default=(), repr=False)  # NAME=VALUE
    preload: str = "auto"
    roles_file: str | None = None
    hosts: str | None = None
    hostfile: str | None = None
    sync: bool = False
    nnodes: tuple[int, int] | None = None  # the fewest and the most
    job_id: str | None = None
    store: str | None = field(default=None, repr=False)
    token_file: str | None = None
    no_auth: bool = False
    join_timeout: float = 600.0
    last_call: float = 5.0
    node_timeout: float = 15.0
    max_restarts: int = 0
    preflight: bool = False
    grace: float = 25.0
    no_prefix: bool = False
    state_dir: str | None = None
    state_every: float | None = None

    # What whoever starts the nodes knows.
    roles: tuple[RoleSpec, ...] = ()  # in place of `command` and `nproc`
    token: str | None = field(default=None, repr=False)  # None: find it as usual
    expected_hosts: tuple[str, ...] = ()  # by node rank
    started_nodes: int = 0  # with the spares, where it is known that there will be no others
    nproc_by_node: tuple[int, ...] = ()  # for a Slurm step, where the nodes differ
    nproc_is_slots: bool = False  # a scheduler's, so cores: with fewer accelerators, a rank for each of those
    remote_shell: tuple[str, ...] = ()  # takes a host and a command, in place of ssh

    # Settings that have no option.
    rejoins: bool = True  # log in again to a listed host that was lost
    folder: str = ""  # where the ranks start
    programs: tuple[ProgramRequest, ...] = ()  # in the order of their ranks, if `command` joins several
    was_once_per_node: bool = (
        False  # the line is of a launcher such as torchrun, which srun starts on each node
    )
    standalone: bool = False  # a job of its own, even if srun starts several
    local_rank_flag: str | None = None  # the line's launcher passes this one, or none; None: it is not known
    env_by_host: dict[str, tuple[str, ...]] = field(default_factory=dict)  # beneath `env`, for listed hosts
    devices: tuple[int, ...] = ()  # the only ones that the ranks see, by the host's numbers
    device_kind: str = ""  # where to look for `devices` first
    rank_per_cpu: bool = False  # without accelerators, an automatic `nproc` counts the CPUs
    omp_threads: int | None = None  # the default for several ranks on a node; None shares out the CPUs
    cores_per_rank: int = 0  # under --bind cores; 0 shares out all
    only_cpus: tuple[int, ...] = ()  # to bind to
    open_store: bool = False  # `no_auth` was not the user's choice, so control commands need a node's key
    busy_port_hint: str = ""  # set if only this job can serve the store: what to do when its port is taken
    serves_store: Serving = "if-own"
    store_ports: PortChoice | None = None  # with a `serves_store` of "always" or "never"
    address_option: str = ""  # that named the store's host, if it is another launcher's

    @classmethod
    def from_options(cls, values: Mapping[str, Any]) -> LaunchRequest:
        """From the parameters that click hands over. Those that are a command's own are passed over."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @property
    def lists_hosts(self) -> bool:
        return self.hosts is not None or self.hostfile is not None

    @property
    def max_nodes(self) -> int:
        return self.nnodes[1] if self.nnodes else 1
