"""One process's connection to libpmix's server, which passes through the agent unchanged.

libpmix tells its host of a fence only once all the node's ranks are in it. To know which of them waits, and
in which call, the agent reads the first bytes of each request. Those have been the same since PMIx 2.
"""

from __future__ import annotations

import asyncio
import contextlib
import struct
from collections.abc import Callable

from dlaunch.collectives.pmi.server import FINALIZE, INIT
from dlaunch.launcher.tasks import first_of
from dlaunch.store.net import LOOPBACK

_HEADER = 8 + struct.calcsize("P")
_LENGTH = slice(8, 12)
_LONGEST_GREETING = 1 << 20
_WELCOME = bytes(8)  # a status, and its number among the clients
# A count of one, as PMIx 4 and as PMIx 3 pack it, and the command.
_FENCE = (b"\x02\x03", b"\0\0\0\x01\x03")
# In Open MPI 5 each fence of MPI_Init has this key. Open MPI 4 has two there.
_COLLECT, _FIRST_FENCES = b"pmix.collect", 2


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._server: asyncio.StreamWriter | None = None
        self._greeting = self._last_fence = b""
        self._fences = 0
        self._now = asyncio.get_running_loop().time
        self.call, self.since = INIT, self._now()  # in which it waits for an answer
        self.has_finalized = False

    @property
    def is_connected(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    async def greet(self, namespace: str) -> int | None:
        """Its rank, unless it is a stranger."""
        with contextlib.suppress(OSError, EOFError):
            header = await self._reader.readexactly(_HEADER)
            (length,) = struct.unpack("=I", header[_LENGTH])  # only here in the host's byte order
            self._greeting = header + await self._reader.readexactly(min(length, _LONGEST_GREETING))
        _, is_ours, rest = self._greeting.partition(f"{namespace}\0".encode())
        return int.from_bytes(rest[:4], "big") if is_ours else None

    async def relay(self, port: int, on_finalize: Callable[[Client], None]) -> None:
        """Until either side hangs up. The other is not told: see `hang_up` and `leave_server`."""
        with contextlib.suppress(OSError):
            answers, self._server = await asyncio.open_connection(LOOPBACK, port)
            self._server.write(self._greeting)
            await first_of(self._pass_requests(self._server, on_finalize), self._pass_answers(answers))

    def follow(self, other: Client) -> None:
        """It has gone, but counts as being in the fence of MPI_Finalize in which `other` waits."""
        if self._server and other.call == FINALIZE and self._fences < other._fences:
            self._fences += 1
            self._server.write(other._last_fence)

    async def refuse(self) -> None:
        """Turned away at once, Open MPI 5 would run alone, on the rank's own shared memory."""
        self._writer.write(_WELCOME)
        with contextlib.suppress(OSError):
            await self._reader.read(_HEADER)

    def hang_up(self) -> None:
        self._writer.close()

    def leave_server(self) -> None:
        """Unless it has finalized, versions of libpmix differ in what becomes of the others' fences."""
        if self._server:
            self._server.close()

    async def _pass_requests(
        self, server: asyncio.StreamWriter, on_finalize: Callable[[Client], None]
    ) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                header = await self._reader.readexactly(_HEADER)
                request = await self._reader.readexactly(int.from_bytes(header[_LENGTH], "big"))
                if request.startswith(_FENCE):
                    self._fences, self._last_fence = self._fences + 1, header + request
                    is_starting = _COLLECT in request or self._fences <= _FIRST_FENCES
                    self.call, self.since = INIT if is_starting else FINALIZE, self._now()
                    if not is_starting:
                        on_finalize(self)
                elif self._fences < _FIRST_FENCES:
                    self.call = INIT
                server.write(header + request)

    async def _pass_answers(self, answers: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await answers.read(1 << 20):
                self.has_finalized |= self.call == FINALIZE
                self.call = ""
                if self.is_connected:
                    self._writer.write(data)
