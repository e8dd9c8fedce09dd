"""What torch's stores do, in terms of ours, without torch.

`AsyncTorchKeys` never waits for other clients: it returns keys of its store to wait for, so that one event
loop can serve many clients. `TorchKeys` is the same for a rank's own threads, with the waits.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
import zlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import quote_from_bytes, unquote_to_bytes

from dlaunch.store import limits
from dlaunch.store.async_store import AsyncStore, BlockingStore
from dlaunch.store.errors import StoreTimeout
from dlaunch.store.retry import Deadline
from dlaunch.store.store import Store, checked_value

P = ParamSpec("P")
T = TypeVar("T")

_VALUES = "values/"
_LONG_KEYS = "long/"  # by digest: keys that are too long to be ours
_HAS_QUEUES = "has-queues"
_DIGEST_MARK = "#"
_LONGEST_NAME = limits.KEY_BYTES - 64  # leaves room for a kind in front, and a number behind
_PLAIN = re.compile(rb"[\w/.~-]*")
# For a push that has taken its place in a queue, and has yet to store its value.
_PUSH_PATIENCE = 60.0
_ROUND = 1.0


class AsyncTorchKeys:
    """A key is any bytes. All that it touches stays under the prefix of `store`."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store

    # Values

    async def set(self, key: bytes, value: bytes) -> None:
        await self._store.set(await self._for_writing(key), value)

    async def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """An absent key reads as empty."""
        names = [_VALUES + _name(key) for key in keys]
        try:
            return await self._store.multi_get(names, 0)
        except StoreTimeout:
            return [await self._peek(name) or b"" for name in names]

    async def peek(self, key: bytes) -> bytes | None:
        return await self._peek(_VALUES + _name(key))

    async def add(self, key: bytes, amount: int) -> int:
        return await self._store.add(await self._for_writing(key), amount)

    async def compare_set(self, key: bytes, expected: bytes, desired: bytes) -> bytes:
        """As in torch, an empty `expected` also matches an absent key, and any other is handed back."""
        name = await self._for_writing(key)
        present = None if expected else await self._store.compare_set(name, None, desired)
        if not present:
            present = await self._store.compare_set(name, expected, desired)
        return expected if present is None else present

    async def append(self, key: bytes, value: bytes) -> None:
        await self._store.append(await self._for_writing(key), value)

    async def delete(self, key: bytes) -> bool:
        name = _name(key)
        if name.startswith(_DIGEST_MARK):
            await self._store.delete(_LONG_KEYS + name)
        return await self._store.delete(_VALUES + name)

    async def list_keys(self) -> list[bytes]:
        return [
            await self._peek(_LONG_KEYS + name) or b""
            if name.startswith(_DIGEST_MARK)
            else unquote_to_bytes(name)
            for name in map(bytes.decode, await self._store.keys(_VALUES))
        ]

    async def awaited(self, keys: Sequence[bytes], *, in_turn: bool = False) -> list[str]:
        """Nothing, if each key has a value or a queued item. Else ask again once any of these exists.

        torch wakes one waiter for each push, so a caller that has had to wait asks `in_turn`.
        """
        if not (names := [_name(key) for key in keys]):
            return []
        missing = await self._missing([_HAS_QUEUES, *(_VALUES + name for name in names)])
        # For one key at a time. In this order n keys take about log n rounds, in whichever they come.
        absent = sorted((name for name in names if _VALUES + name in missing), key=_checksum)
        for name in absent:
            if _HAS_QUEUES in missing:
                return [_VALUES + name, _HAS_QUEUES]
            head, tail = await self._ends(name)
            for place in range(head + 1, tail + 1):
                if not in_turn or await self._takes_turn(name, place):
                    break
            else:
                return [_VALUES + name, f"items/{tail + 1}/{name}"]
        return []

    @staticmethod
    def patience(awaited: Sequence[str]) -> float:
        """After which to ask again in any case, since another may pop an item before the caller sees it."""
        return math.inf if _HAS_QUEUES in awaited else _ROUND

    async def arrive(self, key: bytes, size: int) -> str | None:
        """At a barrier, which is a counter. Returns the key to wait for, unless `size` callers have come."""
        name = _name(key)
        passings = await self._number(f"passings/{name}")  # the counter may be deleted, and used again
        if await self.add(key, 1) < size:
            return f"passed/{passings + 1}/{name}"
        passings = await self._store.add(f"passings/{name}")
        await self._store.set(f"passed/{passings}/{name}", b"")
        return None

    # Queues. Items have places from 1; the head is the last that was popped, the tail the last pushed.

    async def queue_push(self, key: bytes, value: bytes) -> None:
        name = _name(key)
        checked_value(value)
        place = await self._store.add(f"tails/{name}")
        await self._store.set(f"items/{place}/{name}", value)
        await self._store.set(_HAS_QUEUES, b"")

    async def queue_pop(self, key: bytes) -> bytes | None:
        name = _name(key)
        while True:
            before = await self._peek(f"heads/{name}")
            place = _leading_number(before) + 1
            if place > await self._number(f"tails/{name}"):
                return None
            claim = b"%d %s" % (place, os.urandom(12).hex().encode())  # tells whose swap it was
            if await self._store.compare_set(f"heads/{name}", before, claim) == claim:
                (value,) = await self._store.multi_get([f"items/{place}/{name}"], _PUSH_PATIENCE)
                await self._store.delete(f"items/{place}/{name}")
                await self._store.delete(f"turns/{place}/{name}")
                return value

    async def queue_len(self, key: bytes) -> int:
        head, tail = await self._ends(_name(key))
        return tail - head

    async def next_item(self, key: bytes) -> str:
        """The key that the queue's next push sets."""
        name = _name(key)
        return f"items/{await self._number(f'tails/{name}') + 1}/{name}"

    async def _ends(self, name: str) -> tuple[int, int]:
        return await self._number(f"heads/{name}"), await self._number(f"tails/{name}")

    async def _takes_turn(self, name: str, place: int) -> bool:
        is_first = await self._store.add(f"turns/{place}/{name}") == 1
        return is_first and await self._number(f"heads/{name}") < place

    async def _for_writing(self, key: bytes) -> str:
        name = _name(key)
        if name.startswith(_DIGEST_MARK):
            await self._store.set(_LONG_KEYS + name, key)
        return _VALUES + name

    async def _missing(self, names: Sequence[str]) -> frozenset[str]:
        try:
            await self._store.wait(names, 0)
        except StoreTimeout as timeout:
            return frozenset(timeout.missing)
        return frozenset()

    async def _number(self, name: str) -> int:
        return _leading_number(await self._peek(name))

    async def _peek(self, name: str) -> bytes | None:
        try:
            return (await self._store.multi_get([name], 0))[0]
        except StoreTimeout:
            return None


def _blocking(
    method: Callable[Concatenate[AsyncTorchKeys, P], Coroutine[None, None, T]],
) -> Callable[Concatenate[TorchKeys, P], T]:
    def call(keys: TorchKeys, /, *arguments: P.args, **named: P.kwargs) -> T:
        try:
            method(keys._async, *arguments, **named).send(None)
        except StopIteration as done:
            return cast(T, done.value)
        raise AssertionError("over a store that blocks, nothing is ever suspended")

    return call


class TorchKeys:
    def __init__(self, store: Store) -> None:
        self.store, self._async = store, AsyncTorchKeys(BlockingStore(store))

    set = _blocking(AsyncTorchKeys.set)
    peek = _blocking(AsyncTorchKeys.peek)
    add = _blocking(AsyncTorchKeys.add)
    compare_set = _blocking(AsyncTorchKeys.compare_set)
    append = _blocking(AsyncTorchKeys.append)
    delete = _blocking(AsyncTorchKeys.delete)
    list_keys = _blocking(AsyncTorchKeys.list_keys)
    awaited = _blocking(AsyncTorchKeys.awaited)
    queue_push = _blocking(AsyncTorchKeys.queue_push)
    queue_pop = _blocking(AsyncTorchKeys.queue_pop)
    queue_len = _blocking(AsyncTorchKeys.queue_len)
    _next_item = _blocking(AsyncTorchKeys.next_item)

    def await_values(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        return self.store.prefixed(_VALUES[:-1]).multi_get(map(_name, keys), timeout)

    def await_item(self, key: bytes, timeout: float) -> bytes:
        deadline = Deadline(timeout)
        while True:
            next_item = self._next_item(key)
            if (value := self.queue_pop(key)) is not None:
                return value
            try:  # in rounds, since another may pop the item before this sees it
                self.store.wait([next_item], min(deadline.left, _ROUND))
            except StoreTimeout:
                if not deadline.left:
                    text = f"timed out after {timeout:g}s waiting for queue {_name(key)!r}"
                    raise StoreTimeout(text) from None


def _name(key: bytes) -> str:
    name = key.decode() if _PLAIN.fullmatch(key) else quote_from_bytes(key)
    return name if len(name) <= _LONGEST_NAME else _DIGEST_MARK + hashlib.sha256(key).hexdigest()


def _checksum(name: str) -> int:
    return zlib.crc32(name.encode())


def _leading_number(value: bytes | None) -> int:
    return int(value.partition(b" ")[0]) if value else 0
