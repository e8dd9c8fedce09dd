"""Sets the guardian and the fork server to work, and sees them end."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys

from dlaunch.collectives import network
from dlaunch.collectives.environment import NODE_MARK
from dlaunch.launcher.agent.processes.guardian_process import BOOT, GuardianProcess, socket_pair
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.config import rank_aliases, rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import KNOWN_PACKAGES, Preload
from dlaunch.launcher.config.role import variable_names
from dlaunch.launcher.errors import RequestError
from dlaunch.store import net

FIRST_FORK_SERVER_TAG = -1  # later ones count down
# They differ between ranks or attempts.
RANK_VARIABLES = [*rank_env.IDENTITY, *network.VARIABLES]
_FDS_PER_RANK = 11
_FDS_SPARE = 64
_EXIT_PATIENCE = 10.0  # the guardian gives up on a process after 5 s


class HelperProcesses:
    """It imports little, so that it can run before the agent's own imports."""

    def __init__(self, config: JobConfig, guardian: GuardianProcess) -> None:
        self.node_id = guardian.node_id
        self.shm_prefixes: list[str] = []
        self._rank_variables = [*RANK_VARIABLES, *(rank_aliases.NAMES if config.rank_aliases else ())]
        self._rank_variables += variable_names(role.spec for role in config.roles if role.spec)
        self.env = rank_env.node_environment(config, self.node_id, os.environ)
        self.guardian = guardian.socket
        self._pid: int | None = guardian.pid
        changed = {name: value for name, value in self.env.items() if guardian.env.get(name) != value}
        with contextlib.suppress(OSError):  # the agent learns that it has gone
            unset = list(guardian.env.keys() - self.env.keys())
            channel.send(self.guardian, {"do": "environment", "set": changed, "unset": unset})
        # Only now, so that the ranks keep the limit that the user gave us.
        _raise_file_limit(config)
        self.fork_server: socket.socket | None = None
        self.fork_server_output = -1
        if config.preload.modules:
            self.fork_server_output, output = os.pipe()
            self.fork_server = self.start_fork_server(config, config.preload, FIRST_FORK_SERVER_TAG, output)

    def start_fork_server(self, config: JobConfig, preload: Preload, tag: int, output: int) -> socket.socket:
        """For the job, or for one role or program. It takes over the descriptor `output`."""
        setup = {
            "modules": preload.modules,
            "libraries": preload.libraries,
            "fallback": preload.fallback,
            "auto": preload.auto,
            "assumed": preload.assumed,
            "scanned": preload.scanned,
            "our_file": sys.modules["dlaunch"].__file__,
            "rank_variables": self._rank_variables,
            "known": KNOWN_PACKAGES,
        }
        role = ["-S", BOOT, "start_up", " ".join(self._rank_variables)]
        argv = [config.program.python, *role, json.dumps(setup), *config.program.words]
        request = {"do": "spawn", "tag": tag, "argv": argv, "env": config.role_env, "keep": True}
        request["cwd"] = config.program.cwd
        ours, theirs = socket_pair()
        with theirs, contextlib.suppress(OSError):  # without a guardian, the server's end closes at once
            channel.send(
                self.guardian,
                {**request, "fds": [1, 2, channel.CONTROL_FD]},
                [output, output, theirs.fileno()],
            )
        os.close(output)
        return ours

    def signal_guardian(self, signum: int) -> None:
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signum)

    def close(self) -> None:
        """The guardian takes the end of its input as its cue to clear everything away, and then exits."""
        self.signal_guardian(signal.SIGCONT)
        with self.guardian:
            try:
                self.guardian.settimeout(_EXIT_PATIENCE)
                self.guardian.shutdown(socket.SHUT_WR)
                while self._pid is not None and self.guardian.recv(1 << 16):
                    pass
            except OSError:
                self.kill()
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def kill(self) -> None:
        """Do the guardian's work in its place. It is not waited for: it may be stuck in the kernel."""
        import psutil

        self.signal_guardian(signal.SIGKILL)
        self._pid, killed = None, {os.getpid()}
        while marked := [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(NODE_MARK) == self.node_id and process.pid not in killed
        ]:
            for process in marked:
                killed.add(process.pid)
                with contextlib.suppress(psutil.Error):
                    process.kill()
        system.remove_shared_memory(self.shm_prefixes)

    def __enter__(self) -> HelperProcesses:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def files_needed(ranks: int) -> int:
    return _FDS_PER_RANK * ranks + _FDS_SPARE


def _raise_file_limit(config: JobConfig) -> None:
    needed = files_needed(config.nproc)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft <= channel.MEMORY_FD:
        raise RequestError(f"the open-file limit of {soft} is too low for ranks; raise it: ulimit -n 1024")
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise RequestError(
            f"{config.nproc} ranks need {needed} open files, but the limit is {hard}; raise `ulimit -Hn`"
        )
    net.raise_file_limit(needed)
