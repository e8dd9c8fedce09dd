"""Brings the ranks of one `init_process_group` to the same keys, or all to the server in rank 0.

- A rank's nth join of a size belongs to the nth initialisation of that size. A timeout is not counted.
- The way is decided once, by compare-and-set: our store when all ranks have joined; rank 0's server when that
  shows a rank which did not ask us, and so never will.
"""

from __future__ import annotations

import asyncio
import contextlib
import math

from dlaunch.launcher.tasks import first_of
from dlaunch.launcher.torch_store import protocol
from dlaunch.store import StoreTimeout
from dlaunch.store.relay.barriers import ROLL_CALL_SECONDS
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.view import RelayView
from dlaunch.store.retry import backoff

_OURS, _THEIRS = b"dlaunch", b"rank 0"
_JOINED_KEY = b"init/"  # where torch's own rendezvous counts the ranks
_FIRST_LOOK, _LONGEST_PAUSE, _LOOK_PATIENCE = 0.3, 2.0, 5.0


class Joins:
    def __init__(self, store: RelayView, master: tuple[str, int]) -> None:
        self._store, self._master = store, master
        self._looking = asyncio.Lock()

    async def join(self, caller: Caller, rank: int, size: int, timeout: float) -> str | None:
        """The initialisation's name, or None for rank 0's server. `StoreTimeout` has the missing ranks."""
        store, turns = self._store.used_by(caller), f"turns/{size}/{rank}"
        if size >= caller.local_size:
            await store.gather(str(size))
        turn = await self._store.add(turns, 0)
        name = f"{size}.{turn}"
        way = f"{name}/way"
        await asyncio.shield(self._come(store, name, rank, size))  # whole, even if the rank hangs up
        patience = asyncio.sleep(timeout + ROLL_CALL_SECONDS)  # other nodes may still be gathering ranks
        await first_of(store.wait([way], math.inf), self._look_for_strays(way), patience)
        try:
            is_ours = await self._store.multi_get([way], 0) == [_OURS]
        except StoreTimeout:
            await self._raise_for_missing(name, size)
            is_ours = await store.compare_set(way, None, _OURS) == _OURS  # the last has just come
        await store.set(turns, b"%d" % (turn + 1))
        return name if is_ours else None

    async def _come(self, store: RelayView, name: str, rank: int, size: int) -> None:
        if await self._store.add(f"{name}/came/{rank}") == 1 and await store.add(f"{name}/count") == size:
            await store.compare_set(f"{name}/way", None, _OURS)

    async def _raise_for_missing(self, name: str, size: int) -> None:
        try:
            await self._store.wait([f"{name}/came/{rank}" for rank in range(size)], 0)
        except StoreTimeout as timeout:
            raise StoreTimeout("", [int(key.rpartition("/")[2]) for key in timeout.missing]) from None

    async def _look_for_strays(self, way: str) -> None:
        async with self._looking:  # one for the node
            for pause in backoff(_FIRST_LOOK, _LONGEST_PAUSE):
                await asyncio.sleep(pause)
                with contextlib.suppress(OSError, asyncio.TimeoutError):
                    if await asyncio.wait_for(self._has_stray(), _LOOK_PATIENCE):
                        break
        await self._store.compare_set(way, None, _THEIRS)

    async def _has_stray(self) -> bool:
        reader, writer = await asyncio.open_connection(*self._master)
        with contextlib.closing(writer):
            # Dialling a local port on which nothing listens can, by chance, connect a socket to itself.
            if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
                return False
            writer.write(protocol.check_request([_JOINED_KEY]))
            return await reader.read(1) == protocol.READY
