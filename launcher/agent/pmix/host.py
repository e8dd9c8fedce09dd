"""The agent's side of the PMIx host: finds the ranks' libpmix, and runs a process for it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping

from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher.agent.pmix.namespace import SERVER, Namespace
from dlaunch.launcher.agent.processes.guardian_process import BOOT
from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.failure.outcome import signal_name

# The second is Open MPI 4's own copy.
_LIBRARY = re.compile(r" (/.*/(?:libpmix(?:-\w+)?\.so[.\d]*|mca_pmix_pmix3x\.so))$", re.MULTILINE)
# Where the rank's own cannot be had, as from a container. Versions of PMIx understand each other.
_SYSTEMS_LIBRARY = "libpmix.2.dylib" if sys.platform == "darwin" else "libpmix.so.2"
# By these a library finds its other parts. A wrapper may have set them for the rank alone.
_PLACES = ("LD_LIBRARY_PATH", "OPAL_PREFIX", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX")
_EXIT_PATIENCE = 1.0
_LAST_WORDS = 500


def find_library(rank_pid: int) -> tuple[list[str], dict[str, str]]:
    """Those to try, and their variables, going by a rank that has called. It may be a wrapper."""
    for pid in _family(rank_pid):
        if paths := _LIBRARY.findall(read_kernel_file(f"/proc/{pid}", "maps")):
            pairs = (each.partition("=") for each in read_kernel_file(f"/proc/{pid}", "environ").split("\0"))
            return [paths[0], _SYSTEMS_LIBRARY], {name: value for name, _, value in pairs if name in _PLACES}
    return [_SYSTEMS_LIBRARY], {}


def _family(rank_pid: int) -> Iterator[int]:
    yield rank_pid
    import psutil

    for ancestor in filter(None, (rank_pid, os.getpid())):  # the program may have left its parent
        with contextlib.suppress(psutil.Error):
            yield from (child.pid for child in psutil.Process(ancestor).children(recursive=True))


class HostProcess:
    """It is the agent's own child, and so no leftover of the ranks'. It dies with the agent."""

    def __init__(self, namespace: Namespace, env: Mapping[str, str], rank_pid: int) -> None:
        libraries, places = find_library(rank_pid)
        self.library = libraries[0]
        self._writer: asyncio.StreamWriter | None = None
        self._setup = {
            "libraries": libraries,
            "namespace": namespace.name,
            "server": SERVER,
            "host": namespace.host,
            "folder": namespace.folder,
            "layout": namespace.assignment.layout,
            "node_rank": namespace.assignment.node_rank,
            "programs": namespace.programs,
            "universe_size": namespace.universe_size,
        }
        namespace.make_folder()
        self._log = os.path.join(namespace.folder, "host.log")
        self._socket, theirs = socket.socketpair()
        with theirs, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", BOOT, "pmix", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env={**env, **places, "PMIX_MCA_gds": "hash", "PMIX_HOSTNAME": namespace.host},
                start_new_session=True,
            )

    async def messages(self) -> AsyncIterator[ChildMessage]:
        """Until it has ended."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.send(self._setup)
        buffer = bytearray()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                buffer += data
                for message in channel.unframe(buffer):
                    yield message

    def send(self, request: ChildMessage) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(channel.frame(request))

    def how_it_ended(self) -> str:
        status = self._end()
        how = f"was killed by {signal_name(-status)}" if status < 0 else "has failed"
        said = " ".join(read_kernel_file(self._log).split())[-_LAST_WORDS:]
        return f"{how}: {said}" if said else how

    def close(self) -> None:
        self._end()
        (self._writer or self._socket).close()

    def _end(self) -> int:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in the kernel
            self._process.wait(_EXIT_PATIENCE)
        return self._process.returncode or 0
