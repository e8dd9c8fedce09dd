"""What nodes tell each other. Each message states all that its sender wants known, so any may be
lost, late or repeated: the next one puts things right."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Literal

from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder, CommitStatus, RanksByNode, Resume
from dlaunch.launcher.rendezvous.roles import RoleOrder, RolePart, RoleShape, RoleStatus, role_keys
from dlaunch.launcher.steps.ledger import StepNews

PROTOCOL = 2
FAILURE_GRACE = 3.0  # for every rank; while one is at work, the agents wait up to the whole grace
# A node that is cut off kills its ranks within this time of being given up.
FENCE = 1.0
# Nodes that start together have met by then, and hear no advice.
ADVICE_DELAY = 2.0
HEARTBEATS_PER_TIMEOUT = 5  # at least
_SHORTEST_PREFLIGHT = 10.0


@dataclass(frozen=True)
class RendezvousConfig:
    """The settings that steer the rendezvous."""

    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int = 0
    join_timeout: float = 600.0
    last_call: float = 5.0
    node_timeout: float = 15.0  # as the user gave it, until pace.py lengthens it
    grace: float = 25.0
    expected_hosts: list[str] = field(default_factory=list)  # by node rank, where known
    preflight: bool = False
    state_dir: str = ""
    state_every: float = 600.0
    started_nodes: int = 0  # with the spares, where it is known that there will be no others
    roles: list[RoleShape] = field(default_factory=list)

    @property
    def elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def heartbeat_interval(self) -> float:
        """Seconds between a node's statuses; longer in a large job, to spare the coordinator."""
        return min(self.node_timeout / HEARTBEATS_PER_TIMEOUT, max(1.0, self.max_nodes / 300))

    @property
    def failure_grace(self) -> float:
        return min(self.grace, FAILURE_GRACE)

    @property
    def preflight_timeout(self) -> float:
        """Seconds after which a node's preflight counts as hung."""
        return max(_SHORTEST_PREFLIGHT, 2 * self.node_timeout)


@dataclass(frozen=True)
class Node:
    id: str  # new for each agent process
    host: str
    nproc: int
    claimed_rank: int | None = None
    serves_store: bool = False
    address: str = ""  # our end of the connection to the store
    store_address: str = ""  # the other end, as the store's node knows itself
    settings: dict[str, str] = field(default_factory=dict, repr=False)  # must be equal on all nodes
    versions: dict[str, str] = field(default_factory=dict, repr=False)  # should be
    options: dict[str, str] = field(default_factory=dict, repr=False)  # should be, unless they name the node
    store_host: str = ""  # the node that serves it, if one does
    if_alone: str = field(default="", repr=False)  # that node's advice, for when no other machine comes
    role: str = ""  # torchrun's: it names some of one world's nodes
    devices: dict[str, str] = field(default_factory=dict, repr=False)  # what each role would run on here
    failover_seconds: float = 0  # for which its store may be out of reach, and then go on
    why_cpu: dict[str, str] = field(default_factory=dict, repr=False)  # by role, where that may surprise


@dataclass(frozen=True)
class Status:
    """From a node to the coordinator."""

    node: Node
    run: str = ""  # empty until the node has seen the job under way
    attempt: int = -1  # the last one whose ranks it started, or was told to halt
    running: bool = False
    ports: list[int] = field(default_factory=list)  # held for the next attempt
    failures: list[Failure] = field(default_factory=list)
    stop: Failure | None = None  # the node was told to stop
    stop_signal: int = 0
    stops_job: bool = False  # and not just this node, however elastic the job
    leaving: bool = False  # it takes no more orders, and the end of its ranks is no success
    fault: Failure | None = None  # why it leaves, where that lies in the node itself
    store_freeze: Failure | None = None  # it serves the store, and has just woken from a long pause
    gone: dict[str, Failure] = field(default_factory=dict)  # nodes that their starter saw end, by id
    replaced: list[str] = field(default_factory=list)  # those of them in whose place it starts another
    commits: CommitStatus | None = None
    saving: bool = False  # a rank's script has ended during a checkpoint that all ranks write together
    blocked: bool = False  # its ranks were told to halt, and none of those left is at work
    at_prompt: bool = False  # a halt is to wait for a debugger
    restart: int | None = None  # the attempt that `dlaunch restart` has asked to end
    serial: int = 0  # rises with each change: a post that timed out may still arrive, after a later one
    preflight_round: list[int] = field(default_factory=list)  # the last that it completed
    preflight_failure: Failure | None = None  # in that round
    roles: RoleStatus | None = None
    steps: StepNews | None = field(default=None, repr=False, compare=False)  # added as it is sent


@dataclass(frozen=True)
class Assignment:
    """One node's part in an attempt. Its size does not grow with the job."""

    attempt: int
    key_prefix: str  # below the job's
    restarts: int
    node_rank: int
    first_rank: int
    layout: list[list[int]]  # [nodes, ranks on each] for each run of equal nodes
    address: str
    master_address: str
    master_ports: list[int]
    resume: Resume | None = None
    first_serial: int = 1  # of the attempt's commits
    roles: list[RolePart] = field(default_factory=list)  # each is a world; `layout` then counts all
    in_role: tuple[int, int] | None = None  # under torchrun's roles: its first rank in its own, and the size
    is_cpu_explained: bool = False  # another node is the first with a notice of the CPU

    def of_role(self, part: RolePart) -> Assignment:
        """As if the role were the whole job."""
        return replace(
            self,
            key_prefix=f"{self.key_prefix}/{role_keys(part.name)}",
            node_rank=part.node_rank,
            first_rank=part.first_rank,
            layout=part.layout,
            master_address=part.master_address,
            master_ports=part.master_ports,
            roles=[],
        )

    @property
    def run(self) -> str:
        return self.key_prefix.partition("/")[0]

    @property
    def nnodes(self) -> int:
        return sum(nodes for nodes, _ in self.layout)

    @property
    def world_size(self) -> int:
        return sum(nodes * nproc for nodes, nproc in self.layout)

    @property
    def nproc(self) -> int:
        return len(RanksByNode(self.layout)[self.node_rank])

    def locate(self, rank: int) -> tuple[int, int]:
        """Its node's rank, and its local rank there."""
        return RanksByNode(self.layout).locate(rank)


@dataclass(frozen=True)
class Halt:
    signal: int
    grace: float
    after_failure: bool = False
    inquire: bool = False  # the cause is not known: first ask the ranks what they are handling
    saving: bool = False  # as in a node's status: leave the ranks that write that checkpoint alone
    fenced: bool = False  # the job may go on without this node, so no rank gets longer than `grace`
    completes: bool = False  # only services are left, and the job has succeeded once they have stopped


@dataclass(frozen=True)
class Order:
    """From the coordinator to one node."""

    kind: Literal["wait", "run", "halt", "done", "elect"]
    epoch: int
    leader: str
    run: str
    attempt: int
    assignment: Assignment | None = None
    halt: Halt | None = None
    outcome: Outcome | None = None
    join_status: str = ""
    previous: Outcome | None = None  # how the attempt before ended, if it failed
    notes: list[str] = field(default_factory=list)
    preflight_round: list[int] = field(default_factory=list)  # to take part in: [epoch, number]
    commits: CommitOrder | None = None
    all_blocked: bool = False  # with a halt: no node has a rank at work
    roles: RoleOrder | None = None
    node_timeout: float = 0  # where the coordinator has lengthened it
    steps: StepNews | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class LeaderRecord:
    """Who coordinates. Each takeover raises the epoch; an empty leader means that nobody does."""

    epoch: int
    leader: str


@dataclass(frozen=True)
class VersionMismatch:
    """All that can be read of a message in another protocol version."""

    protocol: int
    sender: str
    host: str
