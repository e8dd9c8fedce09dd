"""Starting MPI under another launcher, and ending it so that a failed rank does not hang its job."""

from __future__ import annotations

import contextlib
import glob
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from dlaunch.collectives import shutdown
from dlaunch.collectives.engines.mpi_loading import is_bundled, load_mpi, load_unstarted
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.external.connect_info import ConnectInfo
from dlaunch.collectives.external.departures import Departures
from dlaunch.collectives.launcher_env import SRUN, LauncherEnv
from dlaunch.collectives.pmi.protocol import FINALIZE_ACK, segment_prefixes
from dlaunch.collectives.shutdown import ExitStage, at_exit
from dlaunch.store import Store, StoreError, StoreTimeout
from dlaunch.store.housekeeping import addresses
from dlaunch.store.retry import Deadline

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

_OUTER_LAUNCHERS = ("PMI_", "PMIX_", "MPI_LOCAL", "OMPI_COMM_WORLD_")
_WATCHDOG = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), 9)
"""


def start_launchers_mpi(env: LauncherEnv, timeout: float) -> MPIEngine:
    """Under mpiexec, or an srun that serves PMI."""
    advice = (
        "use `srun --mpi=pmi2` or `--mpi=none` for MPICH's family, and `--mpi=pmix` for Open MPI"
        if env.launcher is SRUN
        else "use the mpiexec that came with it, or name the launcher's library with MPI4PY_LIBMPI"
    )
    advice = f"It does not go with {env.launcher.name}; {advice}"
    if env.has_pmix and not env.has_pmi and not _is_started():
        _finalize_at_exit(True)
        if load_unstarted() == "MPICH":  # its usual builds lack PMIx, and abort without naming a remedy
            raise CommunicationError(f"mpi4py has loaded MPICH. {advice}")
    with _watchdog(env, timeout):
        _start_if_loaded()
        world = load_mpi(env.rank, env.size, advice)
    from mpi4py.run import set_abort_status

    _on_uncaught_exception(lambda: set_abort_status(1))  # or it would wait for the others in MPI_Finalize
    return world


class ExternalMPI:
    """MPI under a launcher that is no mpiexec. Unless srun is its process manager, the store daemon is."""

    def __init__(
        self, env: LauncherEnv, info: ConnectInfo, store: Store, node: int, on_machine: tuple[int, int]
    ) -> None:
        self._env, self._info, self._store = env, info, store
        self._node, self._on_machine = node, on_machine
        self._world: MPIEngine | None = None
        self._failed = False
        self.departures: Departures | None = None  # once the store daemon is MPI's process manager

    def start(self, timeout: float) -> MPIEngine:
        if self._world is None:
            self._world = self._start(timeout)
        return self._world

    def _start(self, timeout: float) -> MPIEngine:
        env = self._env
        # A site's MPI is built for its Slurm. The wheel lacks PMIx, and its lines can overflow Slurm's PMI.
        if env.launcher is SRUN and (env.has_pmi or env.has_pmix) and (_is_started() or not is_bundled()):
            return start_launchers_mpi(env, timeout)
        if _is_started():
            return load_mpi(
                env.rank,
                env.size,
                f"Importing mpi4py.MPI started it, and {env.launcher.name} told it nothing of the job; "
                "call dlaunch.init() before that import, or start the script with dlaunch",
            )
        _finalize_at_exit(False)
        with self._pmi_variables(timeout), _watchdog(env, timeout):
            _start_if_loaded()
            world = load_mpi(env.rank, env.size)
        _on_uncaught_exception(lambda: setattr(self, "_failed", True))
        self.departures = Departures(self._store)
        at_exit(ExitStage.MPI, partial(self._finalize, os.getpid()))
        return world

    @contextlib.contextmanager
    def _pmi_variables(self, timeout: float) -> Iterator[None]:
        """In place only while MPI starts, so that no child takes them for its own."""
        try:
            connection = socket.create_connection((addresses(self._store)[1], self._info.pmi_port), timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(f"{self._info.pmi_password} {self._env.rank} {self._node}\n".encode())
        except OSError as error:
            raise CommunicationError(f"cannot reach the process that starts the job's MPI: {error}") from None
        connection.settimeout(None)
        outer = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_OUTER_LAUNCHERS)}
        descriptor = connection.detach()
        at_exit(ExitStage.PMI, partial(_stub_pmi, descriptor))
        ours = {"PMI_FD": descriptor, "PMI_RANK": self._env.rank, "PMI_SIZE": self._env.size}
        ours["MPI_LOCALRANKID"], ours["MPI_LOCALNRANKS"] = self._on_machine
        os.environ.update({name: str(value) for name, value in ours.items()})
        try:
            yield
        finally:
            for name in ours:
                os.environ.pop(name, None)
            os.environ.update(outer)

    def _finalize(self, pid: int) -> None:
        """MPI_Finalize waits for all ranks, and the launcher learns of a failure only once a rank has gone.

        So MPI is finalized only if all ranks get here at about the same time.
        """
        from mpi4py import MPI

        if os.getpid() != pid or MPI.Is_finalized():
            return
        with contextlib.suppress(StoreError):
            if self._all_are_leaving(MPI.COMM_WORLD.Iprobe):
                MPI.Finalize()
                return
            if self.departures:
                self.departures.leave(self._env.rank)
        for prefix in segment_prefixes(self._info.shm_prefix):
            for path in glob.glob(f"/dev/shm/{prefix}*"):
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _all_are_leaving(self, make_progress: Callable[[], object]) -> bool:
        deadline = Deadline(0 if self._failed else shutdown.GRACE_SECONDS)
        if self._store.add("leaving") == self._env.size:
            return self._store.compare_set("finalize", None, b"yes") == b"yes"
        while deadline.left:
            make_progress()  # what this rank sent last may still be on its way
            with contextlib.suppress(StoreTimeout):
                return self._store.get("finalize", timeout=0.02) == b"yes"
        return self._store.compare_set("finalize", None, b"no") == b"yes"


def _stub_pmi(descriptor: int) -> None:
    """MPICH finalizes PMI after Python has ended, and crashes if the store daemon has gone by then.

    So its descriptor now leads to a socket that holds the answer already.
    """
    near, far = socket.socketpair()
    far.sendall(FINALIZE_ACK)
    far.detach()
    with near:
        os.dup2(near.fileno(), descriptor, inheritable=False)


def _is_started() -> bool:
    return "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized()


def _start_if_loaded() -> None:
    if "mpi4py.MPI" in sys.modules and not _is_started():
        sys.modules["mpi4py.MPI"].Init_thread()


def _finalize_at_exit(wanted: bool) -> None:
    """mpi4py reads this as it loads the library."""
    with contextlib.suppress(ImportError):  # load_mpi has the message for that
        import mpi4py

        mpi4py.rc.finalize = wanted


@contextlib.contextmanager
def _watchdog(env: LauncherEnv, timeout: float) -> Iterator[None]:
    """MPI_Init cannot be interrupted, and lets no other thread run. Only a process can end the wait."""
    text = (
        f"dlaunch: MPI did not start in {timeout:g} s on rank {env.rank} of {env.size}, started by "
        f"{env.launcher.name}. Every rank must call dlaunch.init(), and the nodes must reach one another"
    )
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(min(timeout, 1e8)), text]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def _on_uncaught_exception(action: Callable[[], object]) -> None:
    report, pid = sys.excepthook, os.getpid()

    def hook(*exception: Any) -> None:
        if os.getpid() == pid:
            action()
        report(*exception)

    sys.excepthook = hook
