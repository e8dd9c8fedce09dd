"""The store for code that runs on the relay's own event loop, such as the server of torch's store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from dlaunch.store.backend import Missing
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.relay import Relay
from dlaunch.store.store import checked_timeout, checked_value, full_key, keys_timeout
from dlaunch.store.tcp.client import raise_if_refused
from dlaunch.store.tcp.protocol import Code


class RelayView:
    """As `Store`, for one caller. Cancelling a wait withdraws it."""

    def __init__(self, relay: Relay, prefix: bytes = b"", caller: Caller | None = None) -> None:
        self._relay, self._prefix, self._caller = relay, prefix, caller

    def prefixed(self, prefix: str) -> RelayView:
        return RelayView(self._relay, self._key(prefix) + b"/", self._caller)

    def used_by(self, caller: Caller | None) -> RelayView:
        return RelayView(self._relay, self._prefix, caller)

    async def gather(self, name: str) -> None:
        """Waits briefly for the node's other ranks to call it too, so that all go on together."""
        await self._call(Code.BARRIER, [self._key(name)], start=self._relay.gather)

    async def set(self, key: str, value: bytes) -> None:
        await self._call(Code.SET, (self._key(key), checked_value(value)))

    async def append(self, key: str, value: bytes) -> None:
        await self._call(Code.APPEND, (self._key(key), checked_value(value)))

    async def multi_get(self, keys: Sequence[str], timeout: float) -> list[bytes]:
        return await self._read(Code.GET, keys, timeout)

    async def wait(self, keys: Sequence[str], timeout: float) -> None:
        await self._read(Code.WAIT, keys, timeout)

    async def add(self, key: str, amount: int = 1) -> int:
        return int((await self._call(Code.ADD, (self._key(key), b"%d" % amount)))[1][0])

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        values = map(checked_value, [value] if expected is None else [value, expected])
        code, present = await self._call(Code.COMPARE_SET, (self._key(key), *values))
        return value if code == Code.OK else next(iter(present), None)

    async def delete(self, key: str) -> bool:
        return (await self._call(Code.DELETE, [self._key(key)]))[1][0] == b"1"

    async def keys(self, prefix: str) -> list[bytes]:
        return list((await self._call(Code.KEYS, [self._key(prefix)]))[1])

    def _key(self, key: str) -> bytes:
        return full_key(self._prefix, key)

    async def _read(self, code: int, keys: Sequence[str], timeout: float) -> list[bytes]:
        try:
            return list((await self._call(code, [*map(self._key, keys)], checked_timeout(timeout)))[1])
        except Missing as missing:
            raise keys_timeout(keys, missing, timeout) from None

    async def _call(
        self,
        code: int,
        fields: Sequence[bytes],
        timeout: float = 0,
        start: Callable[[Call], None] | None = None,
    ) -> tuple[int, Sequence[bytes]]:
        future: asyncio.Future[tuple[int, Sequence[bytes]]] = asyncio.get_running_loop().create_future()

        def on_reply(code: int, fields: Sequence[bytes]) -> None:
            if not future.done():
                future.set_result((code, fields))

        call = Call(self._caller, code, fields, timeout, on_reply)
        (start or self._relay.start)(call)
        try:
            reply = await future
        except asyncio.CancelledError:
            if not start:
                self._relay.cancel(call)
            raise
        raise_if_refused(*reply)
        return reply
