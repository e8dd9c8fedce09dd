"""The link to a TCP store: one connection, with a channel for each request that is under way."""

from __future__ import annotations

import asyncio
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence

from dlaunch.store import limits
from dlaunch.store.address import StoreAddress
from dlaunch.store.connection import READ_BYTES, SEND_FLAGS
from dlaunch.store.errors import ProtocolError, StoreError, StoreUnavailable
from dlaunch.store.relay.link import Link, Request, refusal
from dlaunch.store.retry import Deadline, persist
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.connection import Credentials, TcpConnection
from dlaunch.store.tcp.protocol import CHANNEL_SHIFT, WAITING, Code

_FOR_EVER = b"%d" % (limits.WAIT_SECONDS * 1000)
_DIAL_SECONDS, _REDIAL_PAUSE = 10.0, 0.01
# Of the time that the store says it held a request. Its clock may run fast: chrony slews by up to 8%.
_CERTAIN_SHARE = 0.9


class TcpLink(Link):
    def __init__(self, address: StoreAddress, token: str) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), threading.Event()
        self._connection = TcpConnection(address, Credentials(token, protocol.RELAY_MARK), self._closed)
        self._socket: socket.socket | None = None  # while the loop has it, and not the thread that dials
        self._parser = protocol.Parser()
        self._failure: StoreError | None = None
        self._requests: dict[int, Request] = {}  # by sequence number, oldest first
        self._numbers: dict[Request, int] = {}
        self._sequels: dict[Request, list[tuple[int, Sequence[bytes]]]] = {}  # to repeat with the request
        self._free: list[int] = []  # the last sequence number of each idle channel
        self._outgoing: list[bytes] = []
        self._will_flush = False
        self._unstamped: list[Request] = []
        self._unsent: deque[memoryview] = deque()
        self._start_dialling(0)

    def submit(self, request: Request) -> None:
        if self._failure:
            self._loop.call_soon(request.on_reply, *refusal(self._failure))
            return
        number = 1 + (self._free.pop() if self._free else len(self._requests) << CHANNEL_SHIFT)
        self._requests[number], self._numbers[request] = request, number
        self._queue_request(request, number)

    def withdraw(self, request: Request, ranks: Collection[int] = ()) -> None:
        self._follow_up(request, Code.WITHDRAW, [protocol.encode_ranks(ranks)] if ranks else [])

    def call_roll(self, request: Request) -> None:
        self._follow_up(request, Code.ROLL_CALL, [])

    def expect_flush(self) -> None:
        self._will_flush = True

    def flush(self) -> None:
        self._will_flush = False
        if not (self._outgoing and self._socket):
            return
        now = time.monotonic()
        for request in self._unstamped:
            request.as_of = now
        pieces, self._outgoing, self._unstamped = self._outgoing, [], []
        is_writing = bool(self._unsent)
        self._unsent.extend(map(memoryview, protocol.join_small(pieces) if len(pieces) > 1 else pieces))
        if not is_writing and self._write(self._socket):
            self._loop.add_writer(self._socket, self._write_more, self._socket)

    def close(self) -> None:
        self._closed.set()
        self._connection.interrupt()
        if self._socket:
            self._hang_up(self._socket)

    # Sending

    def _follow_up(self, request: Request, code: int, fields: Sequence[bytes]) -> None:
        if number := self._numbers.get(request):
            self._sequels.setdefault(request, []).append((code, fields))
            self._queue(code, number, fields)

    def _queue_request(self, request: Request, number: int) -> None:
        fields = request.fields
        if request.code == Code.BARRIER:
            fields = (fields[0], protocol.encode_ranks(request.ranks), fields[1])
        if request.code in WAITING:
            fields = (_FOR_EVER if request.waits else b"0", *fields)
        self._unstamped.append(request)
        self._queue(request.code, number, fields)

    def _queue(self, code: int, number: int, fields: Sequence[bytes]) -> None:
        if self._socket:
            if not self._will_flush:
                self._will_flush = True
                self._loop.call_soon(self.flush)
            self._outgoing += protocol.encode(code, number, fields)

    def _write(self, sock: socket.socket) -> bool:
        """Returns whether more is left. Reading finds out if the connection is lost."""
        unsent = self._unsent
        try:
            while unsent:
                if rest := unsent[0][sock.send(unsent[0], SEND_FLAGS) :]:
                    unsent[0] = rest
                    break
                unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()
            self._connection.interrupt()
        return bool(unsent)

    def _write_more(self, sock: socket.socket) -> None:
        if not self._write(sock):
            self._loop.remove_writer(sock)

    # Receiving

    def _read(self, sock: socket.socket) -> None:
        try:
            if not (data := sock.recv(READ_BYTES)):
                raise EOFError
            frames = self._parser.frames(data)
        except BlockingIOError:
            return
        except (OSError, EOFError, ProtocolError):
            self._hang_up(sock)
            self._start_dialling(_REDIAL_PAUSE)
            return
        for frame in frames:
            self._deliver(*frame)

    def _deliver(self, code: int, number: int, fields: list[bytes]) -> None:
        request = self._requests[number]
        if code == Code.LEFT:
            self._sequels[request].remove((Code.WITHDRAW, fields[:1]))
            request.ranks = set(request.ranks).difference(protocol.decode_ranks(fields[0]))
        if code not in (Code.LEFT, Code.CALLED) or not request.ranks:
            del self._requests[number], self._numbers[request]
            self._sequels.pop(request, None)
            self._free.append(number)
        if code == Code.WOKEN:
            code = Code.OK
            request.as_of += _CERTAIN_SHARE * int(fields.pop(0)) / 1e6
        request.on_reply(code, fields)

    # Connecting

    def _start_dialling(self, pause: float) -> None:
        threading.Thread(target=self._dial, args=(pause,), name="dlaunch-relay-dial", daemon=True).start()

    def _dial(self, pause: float) -> None:
        connection, failure = self._connection, None
        deadline = Deadline(limits.SESSION_SECONDS / 2)  # later the store may have forgotten our sessions

        def try_once() -> None:
            try:
                connection.open(_DIAL_SECONDS)
            except StoreError as error:
                connection.close()
                raise error if deadline.left else StoreUnavailable(str(error), "gone") from None

        self._closed.wait(pause)
        try:
            persist(try_once, self._closed)
        except StoreError as error:
            failure = error
        try:
            self._loop.call_soon_threadsafe(self._on_dialled, failure)
        except RuntimeError:  # the loop has closed
            connection.close()

    def _on_dialled(self, failure: StoreError | None) -> None:
        if self._closed.is_set():
            self._connection.close()
        elif sock := self._connection.socket:
            self._socket, self._parser = sock, protocol.Parser(protocol.REPLY_FRAME_BYTES)
            self._loop.add_reader(sock, self._read, sock)
            for number, request in self._requests.items():
                self._queue_request(request, number)
                for code, fields in self._sequels.get(request, ()):
                    self._queue(code, number, fields)
        else:
            self._failure, requests = failure, list(self._numbers)
            self._requests, self._numbers = {}, {}
            for request in requests:
                self.submit(request)

    def _hang_up(self, sock: socket.socket) -> None:
        self._loop.remove_reader(sock)
        self._loop.remove_writer(sock)
        self._connection.close()
        self._socket, self._outgoing, self._unstamped = None, [], []
        self._unsent.clear()
