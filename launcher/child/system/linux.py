"""Every Linux-only way of handling processes that dlaunch uses. See system.py."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal

GUARDIAN_FLAGS: tuple[str, ...] = ("-I", "-S")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHM = "/dev/shm"

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


class Family:
    """The job's processes. The kernel hands us every orphan, so they are just our descendants."""

    def __init__(self, mark: str) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped guardian must still clear up after the agent

    def add(self, child: int) -> None:
        """The kernel keeps track."""

    def watch(self, *, for_end: bool) -> float | None:
        """How long the caller may sleep: until a SIGCHLD."""
        return None

    def living(self) -> dict[int, int]:
        return _descendants()


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def skip_earlier_exit_handlers() -> None:
    """At exit, run the C handlers registered from now on, flush stdio, and stop there."""
    if hasattr(_libc, "on_exit"):  # glibc
        _libc.on_exit(_libc._exit, None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


def _descendants() -> dict[int, int]:
    """The process group of each living process below this one, by pid."""
    children: dict[int, list[tuple[int, int, bool]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            # A process whose main thread has ended shows as a zombie while its other threads run.
            living = fields[0] != b"Z" or int(fields[17]) > 1
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[2]), living))
        except (OSError, IndexError):
            continue
    found, parents = {}, [os.getpid()]
    while parents:
        for pid, group, living in children.pop(parents.pop(), ()):
            parents.append(pid)
            if living:
                found[pid] = group
    return found


def command_line(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read()).replace("\0", " ").strip()
    except OSError:
        return ""


def argument_area() -> tuple[int, int]:
    """The address and size of the memory that `ps` shows as our command line. Sandboxes may say 0."""
    start, end = map(int, _read("/proc/self/stat").rpartition(")")[2].split()[45:47] or "00")
    return start, end - start


def start_time(pid: int) -> str:
    """Tells a process from a later one with its pid. Empty if it has ended."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if len(fields) > 19 and fields[0] != "Z" else ""


def has_ended(pid: int) -> bool:
    """With all its threads, though its parent may not have reaped it."""
    status = _status(pid)
    return status.get("State", "Z").startswith("Z") and status.get("Threads", "1") == "1"


def namespace(kind: str) -> str:
    """Names our "pid" or "net" namespace, among those of all hosts."""
    try:
        inode = os.stat(f"/proc/self/ns/{kind}").st_ino
    except OSError:
        return ""
    return f"{os.uname().nodename}/{_read('/proc/sys/kernel/random/boot_id')}/{inode}"


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def anonymous_file(name: str) -> int:
    fd: int = os.memfd_create(name)  # type: ignore[attr-defined, unused-ignore]
    return fd


def remove_shared_memory(prefixes: list[str]) -> None:
    try:
        names = os.listdir(_SHM)
    except OSError:
        return
    for name in names:
        if name.startswith(tuple(prefixes)):
            try:
                os.unlink(path := os.path.join(_SHM, name))
            except IsADirectoryError:
                import shutil

                shutil.rmtree(path, ignore_errors=True)
            except OSError:
                continue


def open_device() -> str:
    """An accelerator's device file that this process holds open, if there is one."""
    for fd in os.listdir("/proc/self/fd"):
        try:
            path = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            continue
        if path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/xpu")):
            return path
    return ""


# Stacks of a process that cannot answer

_LAST_SIGNAL = signal.SIGRTMAX  # type: ignore[attr-defined, unused-ignore]
_DUMP = _LAST_SIGNAL - 3
# For a stopped process: its main thread dumps, then waits in the handler until the next _DUMP.
_DUMP_AND_HOLD = _LAST_SIGNAL - 2
DUMP_SIGNALS = frozenset({_DUMP})  # what the probe's thread must not block
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250}


def ask_for_dump(pid: int, thread: int, *, hold: bool = False) -> bool:
    """Aimed at one thread, a signal cuts short no system call of the others."""
    number, signum = _TGKILL.get(os.uname().machine), _DUMP_AND_HOLD if hold else _DUMP
    return number is not None and _libc.syscall(*map(ctypes.c_long, (number, pid, thread, signum))) == 0


def prepare_signals(dumps: int) -> None:
    """In a rank. The C handlers come first: faulthandler passes on to them once it has written the stack."""
    _libc.signal(_DUMP_AND_HOLD, _libc.pause)
    # sleep(SIGBUS), once: the agent sees how full /dev/shm is before death frees it, then repeats the signal.
    if hasattr(_libc, "sysv_signal") and signal.getsignal(signal.SIGBUS) == signal.SIG_DFL:
        _libc.sysv_signal(signal.SIGBUS, _libc.sleep)
    faulthandler.register(_DUMP, dumps)
    faulthandler.register(_DUMP_AND_HOLD, dumps, chain=True)


def end_hold_on_bus_error() -> None:
    _libc.signal(signal.SIGBUS, None)


class MainThreadPulse:
    """Tells a loop that is always found on the same line from one call that never returns.

    Python runs a pending call on the main thread, between two bytecodes. Ours posts a semaphore.
    """

    def __init__(self) -> None:
        _libc.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(_libc.calloc(1, 64))  # never freed: the call may come very late
        _libc.sem_init(self._semaphore, 0, 1)
        self._try_wait = ctypes.PyDLL(None).sem_trywait

    def has_beaten(self) -> bool:
        """Has the main thread run any Python since the last call?"""
        if self._try_wait(self._semaphore) != 0:
            return False
        if ctypes.pythonapi.Py_AddPendingCall(_libc.sem_post, self._semaphore) != 0:
            _libc.sem_post(self._semaphore)
        return True


def _status(pid: int) -> dict[str, str]:
    lines = _read(f"/proc/{pid}/status").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_stopped(pid: int) -> bool:
    return _status(pid).get("State", "").startswith("T")


def is_thread_running(name: str) -> bool:
    """Whether a thread of this process with that name is on a CPU, or waits for one or for a page."""
    try:
        threads = os.listdir("/proc/self/task")
    except OSError:
        return False
    states = (_read(f"/proc/self/task/{thread}/stat").partition(f"({name}) ")[2] for thread in threads)
    return any(state.startswith(("R", "D")) for state in states)


def handles(pid: int, signum: int) -> bool:
    return _is_in_mask(pid, "SigCgt", signum)


def ignores(pid: int, signum: int) -> bool:
    return _is_in_mask(pid, "SigIgn", signum)


def _is_in_mask(pid: int, mask: str, signum: int) -> bool:
    return bool(int(_status(pid).get(mask, "0"), 16) >> (signum - 1) & 1)
