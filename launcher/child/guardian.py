"""The ancestor of every process of the job on this node.

On Linux orphans are handed to it, so none can slip away. When the agent's socket closes, for whatever
reason, it kills them all and removes the job's shared memory.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from . import channel, system
from .parent import Parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message

# A process stuck in a driver, or running as another user, survives SIGKILL. Do not wait for ever.
_KILL_PATIENCE = 5.0
# Python's resource tracker removes the dead ranks' segments and semaphores, then exits by itself.
_TRACKER, _TRACKER_PATIENCE = "resource_tracker import main", 0.5


class Guardian:
    def __init__(self, fd: int, mark: str) -> None:
        self._family = system.Family(mark)
        self._parent = Parent(fd)
        self._kept: set[int] = set()  # the fork servers, which outlive attempts
        self._importing: list[int] = []  # the process groups of those whose imports may be running programs
        self._shm_prefixes: list[str] = []
        self._awaited = False

    def serve(self) -> None:
        try:
            while True:
                requested, signals = self._parent.wait(self._family.watch(for_end=self._awaited))
                for signum in signals:
                    self._parent.tell({"event": "signal", "signal": signum})
                if requested:
                    if (received := channel.receive(self._parent.socket)) is None:
                        return
                    self._obey(*received)
                if self._awaited and not self._others():
                    self._awaited = False
                    self._parent.tell({"event": "alone"})
        finally:
            self._kept, self._importing = set(), []
            self._sweep()

    def _obey(self, request: Message, fds: list[int]) -> None:
        self._importing = request.get("importing", self._importing)
        if request["do"] == "spawn":
            self._spawn(request, fds)
        elif request["do"] == "environment":  # for all that it starts
            for name in request["unset"]:
                os.environ.pop(name, None)
            os.environ.update(request["set"])
        elif request["do"] == "own-shm":
            self._shm_prefixes += request["prefixes"]
        elif request["do"] == "count":
            self._others()
            self._parent.tell({"event": "counted"})
        elif request["do"] == "await-leftovers":
            others = self._others()
            for pid, group in others.items():
                if request["signal"] and group not in request["except_groups"]:
                    _signal(pid, request["signal"])
                    _signal(pid, signal.SIGCONT)
            self._parent.tell(
                {"event": "leftovers", "commands": [system.command_line(pid) for pid in others]}
            )
            self._awaited = True
        elif request["do"] == "sweep":
            self._awaited = False
            self._parent.tell({"event": "swept", "survivors": self._sweep()})

    def _spawn(self, request: Message, fds: list[int]) -> None:
        reply = {"event": "spawned", "tag": request["tag"]}
        errors, report = os.pipe()
        try:
            if (pid := self._parent.fork(request, fds)) == 0:
                _execute(request["argv"], request.get("cwd", ""), report)
        except OSError as error:
            self._parent.tell({**reply, "error": error.strerror})
            return
        finally:
            os.close(report)
            with open(errors, "rb") as file:
                problem = file.read().decode()
        self._family.add(pid)
        if request["keep"]:
            self._kept.add(pid)
        self._parent.tell({**reply, "error": problem} if problem else {**reply, "pid": pid})

    def _others(self) -> dict[int, int]:
        living = self._family.living()
        self._kept &= living.keys()
        spared = self._kept.intersection(self._importing)
        return {pid: group for pid, group in living.items() if pid not in self._kept and group not in spared}

    def _sweep(self) -> list[int]:
        began = time.monotonic()
        while (others := self._others()) and (spent := time.monotonic() - began) < _KILL_PATIENCE:
            for pid in others:
                if spent > _TRACKER_PATIENCE or _TRACKER not in system.command_line(pid):
                    _signal(pid, signal.SIGKILL)
            # The fork server's children end without a SIGCHLD for us.
            self._parent.wait(0.01, for_requests=False)
        self._parent.wait(0, for_requests=False)
        system.remove_shared_memory(self._shm_prefixes)
        self._shm_prefixes = []
        return list(others)


def _execute(argv: list[str], cwd: str, report: int) -> None:
    try:
        if cwd:
            os.chdir(cwd)
            os.environ["PWD"] = cwd
        for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself
            signal.signal(signum, signal.SIG_DFL)
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(report, str(error.strerror).encode())
    finally:
        os._exit(127)


def _signal(pid: int, signum: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signum)


def main(arguments: list[str]) -> None:
    Guardian(int(arguments[0]), arguments[1]).serve()
    os._exit(0)
