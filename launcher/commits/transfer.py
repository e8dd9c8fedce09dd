"""Parts on their way between two agents, one request to a connection.

Each side opens with a nonce, and signs each message with the job's secret and both nonces. A message lists
the checksums of the parts that follow it. Like the ranks' own traffic, nothing is encrypted.
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
from collections.abc import Awaitable, Mapping
from dataclasses import field
from typing import TypeVar

from dlaunch.launcher import codec
from dlaunch.launcher.commits.memory import Digest, Part
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import Commit
from dlaunch.store.address import split_host_port
from dlaunch.store.tcp.protocol import proof

T = TypeVar("T")

_NONCE, _PROOF = 16, 32
_LONGEST_MESSAGE = 1 << 20
_CHUNK = 4 << 20


@dataclass(frozen=True)
class Transfer:
    """A request has parts to keep, or names one that it wants. The answer has that part, or a refusal."""

    commit: Commit
    parts: dict[str, Digest] = field(default_factory=dict)
    wanted: str = ""
    refusal: str = ""
    is_damaged: bool = False


class PeerConnection:
    """Every failure is an OSError, silence for `patience` too."""

    def __init__(self, sock: socket.socket, secret: str, patience: float, *, is_server: bool) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._secret, self._patience, self._is_server = sock, secret, patience, is_server
        self._loop = asyncio.get_running_loop()
        self._nonces = b""

    @classmethod
    def to(cls, address: str, secret: str, patience: float) -> PeerConnection:
        family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
        return cls(socket.socket(family), secret, patience, is_server=False)

    def close(self) -> None:
        self._socket.close()

    async def open(self, address: str = "") -> None:
        if address:
            await self._soon(self._loop.sock_connect(self._socket, split_host_port(address)))
        ours = os.urandom(_NONCE)
        await self._send(memoryview(ours))
        theirs = await self._receive(_NONCE)
        self._nonces = ours + theirs if self._is_server else theirs + ours

    async def send(self, message: Transfer, parts: Mapping[str, Part] | None = None) -> None:
        body = codec.dumps(message)
        await self._send(memoryview(len(body).to_bytes(4, "big") + self._sign(body, self._is_server) + body))
        for name in message.parts if parts else ():
            await self._send((parts or {})[name].data)

    async def receive(self) -> Transfer:
        head = await self._receive(4 + _PROOF)
        if (size := int.from_bytes(head[:4], "big")) > _LONGEST_MESSAGE:
            raise PermissionError("the other end is no agent of this job")
        body = await self._receive(size)
        if not hmac.compare_digest(head[4:], self._sign(body, not self._is_server)):
            raise PermissionError("the other end is no agent of this job")
        return codec.loads(Transfer, body)

    async def receive_into(self, view: memoryview) -> None:
        while view:
            if not (size := await self._soon(self._loop.sock_recv_into(self._socket, view[:_CHUNK]))):
                raise ConnectionError("the other end has closed the connection")
            view = view[size:]

    def _sign(self, body: bytes, by_server: bool) -> bytes:
        return proof(self._secret, b"holder" if by_server else b"asker.", self._nonces, body)

    async def _receive(self, size: int) -> bytes:
        await self.receive_into(memoryview(data := bytearray(size)))
        return bytes(data)

    async def _send(self, view: memoryview) -> None:
        for at in range(0, len(view), _CHUNK):
            await self._soon(self._loop.sock_sendall(self._socket, view[at : at + _CHUNK]))

    async def _soon(self, step: Awaitable[T]) -> T:
        """As a task of its own, so that a fast link does not keep the event loop from its other work."""
        try:
            return await asyncio.wait_for(asyncio.ensure_future(step), self._patience)
        except asyncio.TimeoutError:
            raise TimeoutError("no answer") from None
