"""What a node says of itself when asked. Times are durations, since hosts share no clock."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import field
from typing import Literal

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.steps.figures import History, JobProgress, RankPace
from dlaunch.launcher.steps.work import NodeWork

State = Literal[
    "starting", "running", "waiting", "debugger", "unresponsive", "stopped", "finishing", "exited"
]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    text: str = ""
    is_library: bool = False


@dataclass(frozen=True)
class WorkerStack:
    processes: list[str]  # that are all at this place, named as in a Profile
    stack: list[Frame]


@dataclass(frozen=True)
class Profile:
    """How often one process of a rank was found at each stack, whether it computed or waited there."""

    rank: int
    # "main" and "threads" (all others that are not idle) of the rank itself; "worker 0" of a DataLoader;
    # "child 0" for any other Python process that it has started
    process: str
    seconds: float
    rounds: int  # of sampling. A count over this is a share of the time.
    frames: list[Frame] = field(default_factory=list)
    stacks: list[tuple[list[int], int]] = field(default_factory=list)  # indices of frames, and a count
    caveat: str = ""  # why the rank's samples are missing, or less exact

    def folded(self) -> list[tuple[list[Frame], int]]:
        """Each stack, outermost first, with its count. The commonest comes first."""
        return [([self.frames[index] for index in stack], count) for stack, count in self.stacks]


@dataclass(frozen=True)
class Wait:
    """A call that is known to wait for other ranks, and that has not returned between samples."""

    name: str
    seconds: float
    quiet: float  # how long it has moved no data
    peers: list[int] | None = None  # None for all ranks, or if they are not known
    needs_all: bool = False  # no peer can complete the call before each has made it
    has_threads: bool = False  # of the script's, which may make calls meanwhile
    is_remote: bool = False  # its communicator reaches beyond the rank's world


@dataclass(frozen=True)
class RankView:
    rank: int
    host: str
    pid: int | None
    state: State
    status: int | None = None  # once exited: the code, or minus the signal
    collective: str = ""  # that it waits in
    waited: float = 0.0
    collectives: int = 0  # entered so far, as far as they can be counted
    idle: float = 0.0  # since it last entered or left one, or started
    cpu_percent: float | None = None
    memory: int | None = None  # resident bytes, with its children's; a page that they share counts once
    stack: list[Frame] = field(default_factory=list)  # the main thread's, outermost first; only on request
    call: str = ""  # with the stack: the unfinished call, as torch's flight recorder or its handle has it
    called_at: Frame | None = None
    has_left: bool = False  # it will make no more calls: it has exited, or only waits to
    wait: Wait | None = None  # only on request
    pace: RankPace | None = None  # once it has finished a step
    since_step: float = 0.0  # since its last, or its start; without pauses that are not its fault
    is_step_due: bool = False  # it has finished one, and the Python that did has not ended
    gpu_percent: float | None = None  # how busy its GPU is
    gpu_memory: int | None = None  # bytes
    workers: list[WorkerStack] = field(default_factory=list)  # with the stack
    role: str = ""  # of its world: see rank_names.py
    offset: int = 0
    program: str = ""  # where its world has several, or was spawned
    ended_with_job: bool = False  # a service's that was stopped, once the other roles had succeeded

    @property
    def failed_status(self) -> int:
        """0 unless it has exited, and its status counts."""
        return 0 if self.ended_with_job else self.status or 0

    @property
    def is_in_script(self) -> bool:
        return self.state not in ("finishing", "exited")


def described(ranks: Collection[RankView]) -> str:
    """As "ranks 0-3"."""
    return RankNames.of(ranks).describe(*(rank.rank for rank in ranks))


@dataclass(frozen=True)
class NodeView:
    id: str
    host: str
    attempt: int  # from 0; -1 before the first
    activity: str  # "running", "stopping", or what it waits for
    ranks: list[RankView] = field(default_factory=list)
    refusal: str = ""  # why it did not do as asked
    ask_again: bool = False  # it is still doing so
    link: str = ""  # for the `dlaunch debug` that asked: see terminal/store_link.py
    listens: bool = False  # on the port that it was asked about
    progress: JobProgress = field(default_factory=JobProgress)
    history: History | None = None  # only for the record, and on request
    profiles: list[Profile] = field(default_factory=list)  # only on request
    work: NodeWork | None = None  # only on request
