"""What linux.py does, as far as POSIX and psutil allow.

psutil is imported only by what the agent and the guardian call: a rank's interpreter may lack it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import psutil

GUARDIAN_FLAGS: tuple[str, ...] = ()  # it must find psutil
_LOOK_PERIOD = 1.0
_END_PERIOD = 0.05


class Family:
    """The job's processes, where nothing hands us the orphans.

    A process belongs if it was seen to before, if its parent does, if it is in a session that a member
    began, or if it has the variable `mark` with our value.
    """

    def __init__(self, mark: str) -> None:
        with contextlib.suppress(PermissionError):  # we have a session of our own already
            os.setsid()
        self._mark = mark
        self._members: set[psutil.Process] = set()  # they compare by pid and start: pids are used again
        self._sessions: set[int] = set()
        self._next_look = time.monotonic() + _LOOK_PERIOD

    def add(self, child: int) -> None:
        self._sessions.add(child)

    def watch(self, *, for_end: bool) -> float | None:
        """Keep track. Returns how long the caller may sleep, since an orphan's end sends us no signal."""
        if time.monotonic() >= self._next_look:
            self._look(by_mark=False)
        return _END_PERIOD if for_end else max(0.0, self._next_look - time.monotonic())

    def living(self) -> dict[int, int]:
        """The process group of each living member, by pid."""
        import psutil

        self._look(by_mark=True)
        groups = {}
        for member in self._members:
            with contextlib.suppress(psutil.Error, OSError):
                if member.status() != psutil.STATUS_ZOMBIE:
                    groups[member.pid] = os.getpgid(member.pid)
        return groups

    def _look(self, *, by_mark: bool) -> None:
        import psutil

        children: dict[int, list[psutil.Process]] = {}
        sessions: dict[int, list[psutil.Process]] = {}
        found = []
        for pid in set(psutil.pids()) - {0, os.getpid()}:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                children.setdefault(process.ppid(), []).append(process)
                sessions.setdefault(os.getsid(pid), []).append(process)
                if process in self._members or (by_mark and self._is_marked(process)):
                    found.append(process)
        # The number of an empty session may go to a stranger.
        self._sessions &= sessions.keys()
        found += children.pop(os.getpid(), [])
        found += [process for session in self._sessions for process in sessions.pop(session)]
        self._members = set()
        while found:
            self._members.add(member := found.pop())
            found += children.pop(member.pid, [])
            if member.pid in sessions:
                self._sessions.add(member.pid)
                found += sessions.pop(member.pid)
        self._next_look = time.monotonic() + _LOOK_PERIOD

    def _is_marked(self, process: psutil.Process) -> bool:
        return process.environ().get(self._mark) == os.environ[self._mark]


def die_with(parent: int) -> None:
    """The kernel cannot be asked to, so this sees only a parent that has gone already."""
    if os.getppid() != parent:
        os._exit(1)


def remove_shared_memory(prefixes: list[str]) -> None:
    """POSIX has no way to list the segments."""


def anonymous_file(name: str) -> int:
    import tempfile

    fd, path = tempfile.mkstemp(prefix=f"dlaunch-{name}-")
    os.unlink(path)
    return fd


def command_line(pid: int) -> str:
    import psutil

    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ""


def argument_area() -> tuple[int, int]:
    """It is not known, so `ps` shows the command line as it was."""
    return 0, 0


def start_time(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.2f}"
    except psutil.Error:
        return ""


def has_ended(pid: int) -> bool:
    return not start_time(pid)


def namespace(kind: str) -> str:
    """A host has one of each kind."""
    return os.uname().nodename


def is_stopped(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def is_thread_running(name: str) -> bool:
    """Threads' names and states cannot be seen here."""
    return False


def handles(pid: int, signum: int) -> bool:
    """It cannot be seen from outside. `prepare_signals` keeps a Python rank from dying of a wrong guess."""
    return True


def ignores(pid: int, signum: int) -> bool:
    """It cannot be seen from outside."""
    return False


# No signal is free for asking a rank for its stack, and none can be aimed at a thread.
DUMP_SIGNALS: frozenset[int] = frozenset()


def prepare_signals(dumps: int) -> None:
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(signum) == signal.SIG_DFL:
            signal.signal(signum, signal.SIG_IGN)


def ask_for_dump(pid: int, thread: int, *, hold: bool = False) -> bool:
    return False


def end_hold_on_bus_error() -> None:
    """None was prepared."""


class MainThreadPulse:
    """As on Linux, but macOS has no unnamed semaphores.

    The pending call is `sigfillset`, which has the form that Python wants: it marks memory and returns 0.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self._flag = ctypes.c_ubyte.from_address(libc.calloc(1, 128))  # never freed: the call may come late
        self._flag.value, self._set = 1, libc.sigfillset

    def has_beaten(self) -> bool:
        if not self._flag.value:
            return False
        self._flag.value = 0
        if ctypes.pythonapi.Py_AddPendingCall(self._set, ctypes.byref(self._flag)) != 0:
            self._flag.value = 1
        return True
