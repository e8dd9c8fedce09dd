"""The legacy bootstrap: the first rank probes each member's endpoint, then pushes the id to it.

A push is one frame: signature (32 bytes), lengths of name and id (2 bytes each), name, id. The signature
is an HMAC of the rest under the job's token and the attempt's key prefix. The member answers with one byte
once it has itself asked for that group, so the first rank knows who is missing.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hmac
import selectors
import socket
import struct
from collections.abc import Sequence

from dlaunch.collectives.bootstrap.probe import probe_until_ready
from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.errors import BootstrapTimeout, CommunicationError
from dlaunch.store.address import split_host_port
from dlaunch.store.retry import Deadline

_SIGNATURE_BYTES = 32
_LENGTHS = struct.Struct("!HH")
_TAKEN = b"\x01"
_OPEN_AT_ONCE = 128  # connections, well under the usual limit of 1,024 descriptors


def encode_push(secret: bytes, name: str, group_id: bytes) -> bytes:
    body = _LENGTHS.pack(len(name.encode()), len(group_id)) + name.encode() + group_id
    return hmac.digest(secret, body, "sha256") + body


def decode_push(secret: bytes, data: bytes) -> tuple[str, bytes] | None:
    """The name and id, or None for half a frame. ValueError if it is not from this attempt."""
    signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
    if len(body) < _LENGTHS.size:
        return None
    name_length, id_length = _LENGTHS.unpack_from(body)
    name_end = _LENGTHS.size + name_length
    if len(body) < name_end + id_length:
        return None
    if not hmac.compare_digest(signature, hmac.digest(secret, body, "sha256")):
        raise ValueError("wrong signature")
    return body[_LENGTHS.size : name_end].decode(), body[name_end:]


class LegacyBootstrap:
    def __init__(self, endpoints: Sequence[str], rank: int, secret: bytes) -> None:
        self._endpoints, self._secret = endpoints, secret
        self._listener = _listen(endpoints[rank])
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._partial: dict[socket.socket, bytes] = {}
        # Where groups overlap, an id can come before this rank asks for it.
        self._arrived: dict[str, tuple[bytes, socket.socket]] = {}

    def share(self, spec: GroupSpec, group_id: bytes | None) -> bytes:
        deadline = Deadline(spec.timeout)
        if group_id is None:
            return self._take(spec, deadline)
        others = {self._endpoints[rank]: rank for rank in spec.ranks[1:]}
        try:
            probe_until_ready(others, spec.timeout)
        except BootstrapTimeout as probe:
            absent = [others[str(endpoint)] for endpoint in probe.missing]
            raise BootstrapTimeout(f"{spec.timed_out(absent)}. Endpoints {probe}", absent) from None
        frame = encode_push(self._secret, spec.name, group_id)
        missing = []
        for start in range(1, len(spec.ranks), _OPEN_AT_ONCE):
            missing += self._push(frame, spec.ranks[start : start + _OPEN_AT_ONCE], deadline)
        if missing:
            raise spec.timed_out(missing)
        return group_id

    def close(self) -> None:
        self._selector.close()
        for connection in (self._listener, *self._partial, *(pusher for _, pusher in self._arrived.values())):
            connection.close()

    def _push(self, frame: bytes, ranks: Sequence[int], deadline: Deadline) -> list[int]:
        """Returns the ranks that had not taken the id by the deadline."""
        missing = []
        with contextlib.ExitStack() as stack:
            connections = {}
            try:
                for rank in ranks:
                    address = split_host_port(self._endpoints[rank])
                    connections[rank] = stack.enter_context(
                        socket.create_connection(address, _left(deadline))
                    )
                    connections[rank].sendall(frame)
                for rank, connection in connections.items():
                    connection.settimeout(_left(deadline))
                    try:
                        if connection.recv(1) != _TAKEN:
                            raise ConnectionError("it closed the connection")
                    except TimeoutError:
                        missing.append(rank)
            except OSError as error:
                raise CommunicationError(
                    f"cannot hand a group's id to rank {rank} at {self._endpoints[rank]}: {error}"
                ) from None
        return missing

    def _take(self, spec: GroupSpec, deadline: Deadline) -> bytes:
        while not self._is_offered(spec.name):
            for key, _ in self._selector.select(min(_left(deadline), 3600)):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data in self._partial:
                    self._read(key.data)
            if spec.name not in self._arrived and not deadline.left:
                raise spec.timed_out(spec.ranks[:1])
        group_id, pusher = self._arrived.pop(spec.name)
        with pusher, contextlib.suppress(OSError):  # if the first rank has died, the launcher says so
            pusher.send(_TAKEN)
        return group_id

    def _is_offered(self, name: str) -> bool:
        """An id is dropped if its sender has hung up: that rank has timed out, and will make another."""
        if name in self._arrived:
            try:
                self._arrived[name][1].recv(1)
            except BlockingIOError:
                return True
            except OSError:
                pass
            self._arrived.pop(name)[1].close()
        return False

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if len(self._partial) >= _OPEN_AT_ONCE:
            self._forget(next(iter(self._partial))).close()  # the longest silent; a real push comes at once
        connection.setblocking(False)
        self._partial[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(65536)
            self._partial[connection] += data
            push = decode_push(self._secret, self._partial[connection])
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data, push = b"", None
        if push and not self._is_offered(push[0]):
            self._arrived[push[0]] = push[1], self._forget(connection)
        elif push or not data:  # a repeat, a probe or another program
            self._forget(connection).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._partial[connection]
        return connection


@functools.cache
def process_bootstrap(endpoints: tuple[str, ...], rank: int, secret: bytes) -> LegacyBootstrap:
    """It outlives a closed world, since a quicker rank may already have pushed the next world's id to it."""
    bootstrap = LegacyBootstrap(endpoints, rank, secret)
    atexit.register(bootstrap.close)
    return bootstrap


def _listen(endpoint: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(*split_host_port(endpoint), type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)  # sets SO_REUSEADDR
    except OSError as error:
        raise CommunicationError(f"cannot listen on this rank's endpoint {endpoint}: {error}") from None
    listener.setblocking(False)
    return listener


def _left(deadline: Deadline) -> float:
    return max(deadline.left, 0.001)  # to a socket, 0 means non-blocking
