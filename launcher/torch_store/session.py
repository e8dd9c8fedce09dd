"""Answers one of torch's clients."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Awaitable, Callable, Iterator

from dlaunch.launcher.tasks import first_of
from dlaunch.launcher.torch_store import protocol
from dlaunch.launcher.torch_store.protocol import I64, Code, Request, string
from dlaunch.store import StoreError
from dlaunch.store.connection import READ_BYTES
from dlaunch.store.errors import ProtocolError
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.view import RelayView
from dlaunch.store.torch_keys import AsyncTorchKeys

# NCCL's monitor asks for this key each second in every rank. The store is asked once for the whole node.
_POLLED_KEY, _POLL_SECONDS = [b"/exception_dump"], 1.0


class Keyspace:
    """The keys of one initialisation, and what this node's clients of them share."""

    def __init__(self, store: RelayView, size: int) -> None:
        self.store, self.size = store, size
        self.polled_key_absent_until = 0.0


class Session:
    """It answers each request before it reads the next, which keeps them in order."""

    def __init__(
        self, sock: socket.socket, space: Keyspace, caller: Caller, on_refusal: Callable[[Exception], None]
    ) -> None:
        self._socket, self._space, self._on_refusal = sock, space, on_refusal
        self._store = space.store.used_by(caller)
        self._keys = AsyncTorchKeys(self._store)
        self._loop = asyncio.get_running_loop()
        self._waiting: asyncio.Task[None] | None = None

    async def run(self) -> None:
        parser = protocol.Parser()
        with self._socket, self._ending_on_error():
            try:
                while data := await self._loop.sock_recv(self._socket, READ_BYTES):
                    parser.feed(data)
                    while request := parser.request():
                        if reply := await self._answer(request):
                            await self._loop.sock_sendall(self._socket, reply)
                    await asyncio.sleep(0)  # a client that never pauses must not starve the others
            finally:
                self._cancel_wait()

    async def _answer(self, request: Request) -> bytes:
        keys, key, values = self._keys, b"".join(request.keys[:1]), request.values
        if values and request.keys == _POLLED_KEY:
            self._space.polled_key_absent_until = 0.0
        match request.code:
            case Code.PING:
                return protocol.U32.pack(request.number)
            case Code.SET | Code.MULTI_SET:
                for pair in zip(request.keys, values, strict=True):
                    await keys.set(*pair)
            case Code.GET | Code.MULTI_GET:
                return b"".join(map(string, await keys.get(request.keys)))
            case Code.COMPARE_SET:
                return string(await keys.compare_set(key, *values))
            case Code.ADD:
                return I64.pack(await keys.add(key, request.number))
            case Code.APPEND:
                await keys.append(key, *values)
            case Code.DELETE:
                return I64.pack(await keys.delete(key))
            case Code.CHECK:
                return protocol.READY if await self._check(request.keys) else protocol.NOT_READY
            case Code.NUM_KEYS:
                return I64.pack(len(await keys.list_keys()))
            case Code.LIST_KEYS:
                found = await keys.list_keys()
                return b"".join([I64.pack(len(found)), *map(string, found)])
            case Code.QUEUE_PUSH:
                await keys.queue_push(key, *values)
            case Code.QUEUE_POP:
                item = await keys.queue_pop(key)
                return I64.pack(0) if item is None else I64.pack(1) + string(item)
            case Code.QUEUE_LEN:
                return I64.pack(await keys.queue_len(key))
            case Code.WAIT:
                if not (awaited := await keys.awaited(request.keys)):
                    return protocol.STOP_WAITING
                self._begin_wait(lambda: self._await_keys(request.keys, awaited))
            case Code.BARRIER:
                if request.number == self._space.size:
                    await self._store.gather(f"barrier/{hash(key)}")
                if (passed := await keys.arrive(key, request.number)) is None:
                    return protocol.STOP_WAITING
                self._begin_wait(lambda: self._store.wait([passed], math.inf))
            case Code.CANCEL_WAIT:
                self._cancel_wait()
                return protocol.WAIT_CANCELED
        return b""

    async def _check(self, keys: list[bytes]) -> bool:
        if keys != _POLLED_KEY:
            return not await self._keys.awaited(keys)
        if (now := time.monotonic()) < self._space.polled_key_absent_until:
            return False
        # It says nothing of what the rank's main thread will ask.
        if is_absent := bool(await AsyncTorchKeys(self._space.store).awaited(keys)):
            self._space.polled_key_absent_until = now + _POLL_SECONDS
        return not is_absent

    async def _await_keys(self, keys: list[bytes], awaited: list[str]) -> None:
        while awaited:
            patience = asyncio.sleep(self._keys.patience(awaited))
            await first_of(patience, *(self._store.wait([key], math.inf) for key in awaited))
            awaited = await self._keys.awaited(keys, in_turn=len(keys) == 1)

    def _begin_wait(self, wait: Callable[[], Awaitable[None]]) -> None:
        async def wait_and_reply() -> None:
            with self._ending_on_error():
                await wait()
                self._socket.send(protocol.STOP_WAITING)

        self._cancel_wait()
        self._waiting = self._loop.create_task(wait_and_reply())

    def _cancel_wait(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """The only way to refuse a request, as in torch's own server."""
        try:
            yield
        except (StoreError, ProtocolError, OSError) as error:
            if isinstance(error, StoreError | ProtocolError):
                self._on_refusal(error)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
