"""Which other launcher started this process, and as which rank, going by its variables."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from dlaunch.collectives import mpi_owner
from dlaunch.collectives.environment import STORE_URL
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.slurm import FIRST_SPECIAL_STEP, expand, parse_counts, position

ChannelKind = Literal["torch", "paddle", "slurm", "mpi"]


class Launcher(NamedTuple):
    name: str
    channel: ChannelKind  # its own way for ranks to reach one another
    rank: str  # this and the following are variables' names
    size: str
    local_rank: str
    local_size: str
    marks: tuple[str, ...] = ()  # others that tell one of its jobs from another

    def identity(self, variables: Mapping[str, str]) -> tuple[str | None, ...]:
        variables = mpi_owner.as_launched(variables)
        return tuple(variables.get(name) for name in (self.rank, self.size, *self.marks))


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_DLAUNCH = Launcher("dlaunch", "torch", STORE_URL, STORE_URL, "", "")
TORCHRUN = Launcher("torchrun", "torch", *_TORCH, ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"))
PADDLE = Launcher(
    "Paddle's launcher",
    "paddle",
    *("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_SIZE"),
    ("PADDLE_CURRENT_ENDPOINT",),
)
SRUN = Launcher(
    "srun", "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", ("SLURM_STEP_ID",)
)
OPEN_MPI = Launcher(
    "Open MPI's mpiexec",
    "mpi",
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", ("PMIX_NAMESPACE",)),
)
MPICH = Launcher(
    "MPICH's mpiexec", "mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_FD",)
)
_MVAPICH = Launcher(
    "MVAPICH's launcher",
    "mpi",
    *("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
)
_BY_HAND = Launcher("a launcher that sets RANK and WORLD_SIZE", "torch", *_TORCH)
# Where one launcher sets the variables of several, as dlaunch and `srun --mpi=pmi2` do, it is the earlier.
_LAUNCHERS = (_DLAUNCH, TORCHRUN, PADDLE, OPEN_MPI, SRUN, MPICH, _MVAPICH, _BY_HAND)


class LauncherEnv(NamedTuple):
    launcher: Launcher
    rank: int
    size: int
    local: tuple[int, int] | None  # the local rank and size, if the launcher tells both

    @property
    def on_one_node(self) -> bool:
        return self.local is not None and self.local[1] == self.size

    @property
    def has_pmi(self) -> bool:
        return (number_in("PMI_RANK"), number_in("PMI_SIZE")) == (self.rank, self.size)

    @property
    def has_pmix(self) -> bool:
        return number_in("PMIX_RANK") == self.rank and _has_other_pmix()

    def variable(self, name: str) -> str:
        """One that the launcher must have set."""
        if value := os.environ.get(name, "").strip():
            return value
        raise _incomplete(self.launcher, f"{name} is not set")

    def number(self, name: str) -> int:
        return _required_number(self.launcher, name)


def find_launcher() -> LauncherEnv | None:
    """None in a job of dlaunch's own, and outside any launcher."""
    launcher = _innermost([launcher for launcher in _LAUNCHERS if _is_present(launcher)])
    if launcher is None and number_in("PMIX_RANK") is not None:
        raise UsageError(
            "PMIX_RANK says that a launcher started this process, but not one that dlaunch.init() knows. "
            "Start it with dlaunch, torchrun, mpiexec or srun, or unset PMIX_RANK to run alone"
        )
    if launcher is None or launcher is _DLAUNCH:
        return None
    size = _required_number(launcher, launcher.size)
    if size == 1:
        return LauncherEnv(launcher, 0, 1, (0, 1))
    rank = _required_number(launcher, launcher.rank)
    if rank >= size:
        raise _incomplete(launcher, f"{launcher.rank}={rank} is not below it")
    local_rank = number_in(launcher.local_rank)
    local_size = _slurm_local_size() if launcher is SRUN else number_in(launcher.local_size)
    if local_rank is None or local_size is None or not local_rank < local_size <= size:
        return LauncherEnv(launcher, rank, size, None)
    return LauncherEnv(launcher, rank, size, (local_rank, local_size))


def _is_present(launcher: Launcher) -> bool:
    if launcher is TORCHRUN and "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    if launcher is SRUN and (number_in("SLURM_STEP_ID") or 0) >= FIRST_SPECIAL_STEP:
        return False
    if launcher is OPEN_MPI and STORE_URL in os.environ and not _has_other_pmix():
        return False  # dlaunch stands in for it
    return bool(os.environ.get(launcher.size, "").strip())


def _has_other_pmix() -> bool:
    return not os.environ.get("PMIX_NAMESPACE", mpi_owner.PMIX_PREFIX).startswith(mpi_owner.PMIX_PREFIX)


def _innermost(present: list[Launcher]) -> Launcher | None:
    """Launchers nest, and variables are inherited: ours are those that the nearest ancestor lacks."""
    if _BY_HAND in present and any(_is_copy_of(launcher) for launcher in present[:-1]):
        present.remove(_BY_HAND)
    if _DLAUNCH in present and _is_as_dlaunch_left_it():
        return _DLAUNCH
    if len(present) > 1:
        return _set_last(tuple((launcher, launcher.identity(os.environ)) for launcher in present))
    return present[0] if present else None


@functools.cache
def _set_last(identities: tuple[tuple[Launcher, tuple[str | None, ...]], ...]) -> Launcher:
    for inherited in _ancestors_variables():
        for launcher, identity in identities:
            if launcher.identity(inherited) != identity:
                return launcher
    return identities[0][0]


def _is_as_dlaunch_left_it() -> bool:
    """The usual case, which should cost no look at other processes."""
    ranks = {(number_in(launcher.rank), number_in(launcher.size)) for launcher in (TORCHRUN, PADDLE, MPICH)}
    nested = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or _is_present(OPEN_MPI)
    return len(ranks) == 1 and not nested


def _is_copy_of(launcher: Launcher) -> bool:
    """Scripts and wrappers often set RANK and WORLD_SIZE from their launcher's own variables."""
    if launcher is _DLAUNCH:
        return True
    same_rank = number_in("RANK") in (None, number_in(launcher.rank))
    return same_rank and number_in("WORLD_SIZE") == number_in(launcher.size)


def _ancestors_variables() -> Iterator[dict[str, str]]:
    import psutil

    try:
        process = psutil.Process().parent()
        while process:
            yield process.environ()
            process = process.parent()
    except (psutil.Error, OSError):  # another user's, such as Slurm's daemon
        return


def _slurm_local_size() -> int | None:
    node, tasks = number_in("SLURM_NODEID"), parse_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if node is None:
        return None
    with contextlib.suppress(ValueError):  # joining says what is wrong with the list
        node = position(expand(os.environ.get("SLURM_STEP_NODELIST", "")), node)
    return tasks[node] if node < len(tasks) else None


def number_in(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _required_number(launcher: Launcher, name: str) -> int:
    number = number_in(name)
    if number is None:
        problem = f"is {os.environ[name]!r}, not a number" if name in os.environ else "is not set"
        raise _incomplete(launcher, f"{name} {problem}")
    return number


def _incomplete(launcher: Launcher, problem: str) -> UsageError:
    return UsageError(
        f"{launcher.size}={os.environ.get(launcher.size)} says that {launcher.name} started this process, "
        f"but {problem}. Pass the launcher's variables on unchanged, start the script with dlaunch, "
        f"or unset {launcher.size} to run alone"
    )
