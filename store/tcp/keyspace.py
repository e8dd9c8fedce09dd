"""What the TCP server holds: values and boxes of messages, within a memory limit."""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Sequence

from dlaunch.store import errors, formatting, limits
from dlaunch.store.errors import StoreError

# Roughly what Python spends on one entry beyond its bytes, so that tiny entries count too.
_ENTRY_BYTES = 128
_BATCH_BYTES = 4 << 20
_BATCH_KEYS = 4096


class _Box:
    __slots__ = ("last_read", "messages")

    def __init__(self, now: float) -> None:
        self.last_read = now
        self.messages: deque[tuple[int, bytes]] = deque()


class Keyspace:
    """A change that is refused, with `StoreError`, changes nothing. Its `reserve` adds to the limit."""

    def __init__(self, memory_limit: int) -> None:
        self.values: dict[bytes, bytes] = {}
        self.memory_used = 0
        self._memory_limit = memory_limit
        self._boxes: OrderedDict[bytes, _Box] = OrderedDict()  # longest unread first; none is empty
        self._purges: dict[bytes, list[bytes]] = {}  # by prefix: the keys that are yet to be looked at
        self._last_message = 0  # numbered across boxes, so that a cursor outlives its box

    def set(self, key: bytes, value: bytes, reserve: int = 0) -> None:
        _check_entry(key, value)
        if self._purges:
            self._purge_for(_cost(key, value), reserve)
        old = self.values.get(key)
        growth = _cost(key, value) if old is None else len(value) - len(old)
        self._check_room(growth, reserve)
        self.memory_used += growth
        self.values[key] = value

    def add(self, key: bytes, amount: int, reserve: int = 0) -> bytes:
        old = self.values.get(key, b"0")
        if not re.fullmatch(rb"0|-?[1-9][0-9]{0,18}", old):
            raise errors.not_a_counter(key, old)
        total = int(old) + amount
        if total not in limits.COUNTER_RANGE:
            raise errors.overflow(key)
        self.set(key, b"%d" % total, reserve)
        return self.values[key]

    def delete(self, key: bytes) -> bool:
        old = self.values.pop(key, None)
        if old is not None:
            self.memory_used -= _cost(key, old)
        return old is not None

    def post(self, messages: Sequence[tuple[bytes, bytes]], now: float, reserve: int = 0) -> None:
        while self._boxes:
            name, stalest = next(iter(self._boxes.items()))
            if now - stalest.last_read < limits.BOX_UNREAD_SECONDS:
                break
            self._discard(name, self._last_message)
        for name, message in messages:
            _check_entry(name, message)
        growth = sum(_cost(name, message) for name, message in messages)
        self._purge_for(growth, reserve)
        self._check_room(growth, reserve)
        self.memory_used += growth
        for name, message in messages:
            box = self._boxes.get(name) or self._boxes.setdefault(name, _Box(now))
            self._last_message += 1
            box.messages.append((self._last_message, message))
            if len(box.messages) > limits.BOX_MESSAGES:
                self._discard(name, box.messages[0][0])

    def read(self, name: bytes, cursor: int, now: float) -> tuple[int, list[bytes]]:
        """Discard the box's messages up to `cursor`, and return a batch of the rest with its cursor."""
        self._discard(name, cursor)
        batch: list[bytes] = []
        if box := self._boxes.get(name):
            box.last_read = now
            self._boxes.move_to_end(name)
            room = _BATCH_BYTES
            for number, message in box.messages:
                cursor = number
                batch.append(message)
                room -= len(message)
                if room <= 0:
                    break
        return cursor, batch

    def purge(self, prefix: bytes) -> bool:
        """One batch, so that no client waits for millions of keys. Returns whether more is left."""
        if prefix not in self._purges:
            self._purges[prefix] = list(self.values)
            for name in [name for name in self._boxes if name.startswith(prefix)]:
                self._discard(name, self._last_message)
        keys, enough = self._purges[prefix], self.memory_used - _BATCH_BYTES
        for _ in range(min(len(keys), _BATCH_KEYS)):
            if (key := keys.pop()).startswith(prefix) and self.delete(key) and self.memory_used <= enough:
                break
        if not keys:
            del self._purges[prefix]
        return bool(keys)

    def _purge_for(self, growth: int, reserve: int) -> None:
        while self._purges and self.memory_used + growth > self._memory_limit + reserve:
            self.purge(next(iter(self._purges)))

    def _discard(self, name: bytes, cursor: int) -> None:
        if box := self._boxes.get(name):
            while box.messages and box.messages[0][0] <= cursor:
                self.memory_used -= _cost(name, box.messages.popleft()[1])
            if not box.messages:
                del self._boxes[name]

    def _check_room(self, growth: int, reserve: int) -> None:
        if growth > 0 and self.memory_used + growth > self._memory_limit + reserve:
            raise StoreError(
                f"the store is full: it holds {formatting.size(self.memory_used)}, and "
                f"{formatting.size(growth)} more would pass its limit of "
                f"{formatting.size(self._memory_limit)}. Delete keys that are no longer needed"
            )


def _cost(key: bytes, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_BYTES


def _check_entry(key: bytes, value: bytes) -> None:
    if len(key) > limits.PREFIX_BYTES + limits.KEY_BYTES or len(value) > limits.VALUE_BYTES:
        raise StoreError("the key or the value is over its limit")
