"""Starts the guardian and the fork server, and sees them end."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import socket
import sys

from dlaunch.collectives import network
from dlaunch.launcher import child
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import UsageError

BOOT = os.path.join(os.path.dirname(child.__file__), "boot.py")
FORK_SERVER_TAG = -1
_FDS_PER_RANK = 8
_FDS_SPARE = 64


class HelperProcesses:
    """It imports little, so that it can run before the agent's own imports."""

    def __init__(self, config: JobConfig) -> None:
        self.node_id = os.urandom(6).hex()
        self.env = rank_env.node_environment(config, self.node_id, os.environ)
        self.guardian, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            role = [BOOT, "guardian", str(theirs.fileno()), rank_env.NODE_MARK]
            self._pid: int | None = os.posix_spawn(
                sys.executable,
                [sys.executable, *system.GUARDIAN_FLAGS, *role],
                self.env,
                file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)],
                setsid=system.IS_LINUX,  # not every libc can; elsewhere the guardian does it
            )
        # Only now, so that the ranks keep the limit that the user gave us.
        _raise_file_limit(config)
        self.fork_server: socket.socket | None = None
        self.fork_server_output = -1
        if config.preload.modules:
            self._start_fork_server(config)

    def _start_fork_server(self, config: JobConfig) -> None:
        preload = config.preload
        setup = {
            "modules": preload.modules,
            "fallback": preload.fallback,
            "auto": preload.auto,
            "rank_variables": [*rank_env.IDENTITY, *network.VARIABLES],
        }
        argv = [config.program.python, BOOT, "forkserver", json.dumps(setup), *config.program.words]
        request = {"do": "spawn", "tag": FORK_SERVER_TAG, "argv": argv, "env": {}, "keep": True}
        self.fork_server, theirs = socket.socketpair()
        self.fork_server_output, output = os.pipe()
        with theirs:
            channel.send(
                self.guardian,
                {**request, "fds": [1, 2, channel.CONTROL_FD]},
                [output, output, theirs.fileno()],
            )
        os.close(output)

    def close(self) -> None:
        """The guardian takes the closed socket as its cue to clear everything away."""
        self.guardian.close()
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._pid = None

    def __enter__(self) -> HelperProcesses:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _raise_file_limit(config: JobConfig) -> None:
    needed = _FDS_PER_RANK * config.nproc + _FDS_SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft <= channel.STACK_FD:
        raise UsageError(f"the open-file limit of {soft} is too low for ranks; raise it: ulimit -n 1024")
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UsageError(
            f"{config.nproc} ranks need {needed} open files, but the limit is {hard}; raise `ulimit -Hn`"
        )
    for wanted in (hard, soft + needed):  # macOS refuses its own hard limit, which is "unlimited"
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
