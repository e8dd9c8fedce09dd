"""What torch's stores do, in terms of ours, without torch.

Only a call that takes a timeout waits for other clients. The others return keys of `store` to wait for, which
lets one thread serve many clients.
"""

from __future__ import annotations

import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from urllib.parse import quote_from_bytes, unquote_to_bytes

from dlaunch.store import limits
from dlaunch.store.errors import StoreTimeout
from dlaunch.store.retry import Deadline
from dlaunch.store.store import Store, checked_value, full_key, unwrap

_VALUES = "values/"
_LONG_KEYS = "long/"  # by digest: keys that are too long to be ours
_HAS_QUEUES = "has-queues"
_DIGEST_MARK = "#"
_LONGEST_NAME = limits.KEY_BYTES - 64  # leaves room for a kind in front, and a number behind
_PLAIN = re.compile(rb"[\w/.~-]*")
# For a push that has taken its place in a queue, and has yet to store its value.
_PUSH_PATIENCE = 60.0
_ROUND = 1.0


class TorchKeys:
    """A key is any bytes. All that it touches stays under the prefix of `store`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    # Values

    def set(self, key: bytes, value: bytes) -> None:
        self.store.set(self._for_writing(key), value)

    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """An absent key reads as empty."""
        names = [_VALUES + _name(key) for key in keys]
        try:
            return self.store.multi_get(names, 0)
        except StoreTimeout:
            return [self._peek(name) or b"" for name in names]

    def peek(self, key: bytes) -> bytes | None:
        return self._peek(_VALUES + _name(key))

    def await_values(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        return self.store.prefixed(_VALUES[:-1]).multi_get(map(_name, keys), timeout)

    def add(self, key: bytes, amount: int) -> int:
        return self.store.add(self._for_writing(key), amount)

    def compare_set(self, key: bytes, expected: bytes, desired: bytes) -> bytes:
        """As in torch, an empty `expected` also matches an absent key, and any other is handed back."""
        name = self._for_writing(key)
        present = None if expected else self.store.compare_set(name, None, desired)
        if not present:
            present = self.store.compare_set(name, expected, desired)
        return expected if present is None else present

    def append(self, key: bytes, value: bytes) -> None:
        backend, prefix = unwrap(self.store)
        backend.append(full_key(prefix, self._for_writing(key)), checked_value(value))

    def delete(self, key: bytes) -> bool:
        name = _name(key)
        if name.startswith(_DIGEST_MARK):
            self.store.delete(_LONG_KEYS + name)
        return self.store.delete(_VALUES + name)

    def list_keys(self) -> list[bytes]:
        backend, prefix = unwrap(self.store)
        names = [name.decode() for name in backend.keys(full_key(prefix, _VALUES))]
        return [
            self._peek(_LONG_KEYS + name) or b"" if name.startswith(_DIGEST_MARK) else unquote_to_bytes(name)
            for name in names
        ]

    def awaited(self, keys: Sequence[bytes], *, in_turn: bool = False) -> list[str]:
        """Nothing, if each key has a value or a queued item. Else ask again once any of these exists.

        torch wakes one waiter for each push, so a caller that has had to wait asks `in_turn`.
        """
        names = [_name(key) for key in keys]
        missing = self._missing([_HAS_QUEUES, *(_VALUES + name for name in names)])
        # For one key at a time. In this order n keys take about log n rounds, in whichever they come.
        absent = sorted((name for name in names if _VALUES + name in missing), key=_checksum)
        for name in absent:
            if _HAS_QUEUES in missing:
                return [_VALUES + name, _HAS_QUEUES]
            head, tail = self._ends(name)
            places = range(head + 1, tail + 1)
            if not any(not in_turn or self._takes_turn(name, place) for place in places):
                return [_VALUES + name, f"items/{tail + 1}/{name}"]
        return []

    def arrive(self, key: bytes, size: int) -> str | None:
        """At a barrier, which is a counter. Returns the key to wait for, unless `size` callers have come."""
        name = _name(key)
        passings = self._number(f"passings/{name}")  # the counter may be deleted, and used again
        if self.add(key, 1) < size:
            return f"passed/{passings + 1}/{name}"
        self.store.set(f"passed/{self.store.add(f'passings/{name}')}/{name}", b"")
        return None

    # Queues. Items have places from 1; the head is the last that was popped, the tail the last pushed.

    def queue_push(self, key: bytes, value: bytes) -> None:
        name = _name(key)
        checked_value(value)
        place = self.store.add(f"tails/{name}")
        self.store.set(f"items/{place}/{name}", value)
        self.store.set(_HAS_QUEUES, b"")

    def queue_pop(self, key: bytes) -> bytes | None:
        name = _name(key)
        while True:
            before = self._peek(f"heads/{name}")
            place = _leading_number(before) + 1
            if place > self._number(f"tails/{name}"):
                return None
            claim = b"%d %s" % (place, os.urandom(12).hex().encode())  # tells whose swap it was
            if self.store.compare_set(f"heads/{name}", before, claim) == claim:
                value = self.store.get(f"items/{place}/{name}", _PUSH_PATIENCE)
                self.store.delete(f"items/{place}/{name}")
                self.store.delete(f"turns/{place}/{name}")
                return value

    def await_item(self, key: bytes, timeout: float) -> bytes:
        name, deadline = _name(key), Deadline(timeout)
        while True:
            tail = self._number(f"tails/{name}")
            if (value := self.queue_pop(key)) is not None:
                return value
            try:  # in rounds, since another may pop the item before this sees it
                self.store.wait([f"items/{tail + 1}/{name}"], min(deadline.left, _ROUND))
            except StoreTimeout:
                if not deadline.left:
                    raise StoreTimeout(f"timed out after {timeout:g}s waiting for queue {name!r}") from None

    def queue_len(self, key: bytes) -> int:
        head, tail = self._ends(_name(key))
        return tail - head

    def _ends(self, name: str) -> tuple[int, int]:
        return self._number(f"heads/{name}"), self._number(f"tails/{name}")

    def _takes_turn(self, name: str, place: int) -> bool:
        return self.store.add(f"turns/{place}/{name}") == 1 and self._number(f"heads/{name}") < place

    def _for_writing(self, key: bytes) -> str:
        name = _name(key)
        if name.startswith(_DIGEST_MARK):
            self.store.set(_LONG_KEYS + name, key)
        return _VALUES + name

    def _missing(self, names: Sequence[str]) -> frozenset[str]:
        try:
            self.store.wait(names, 0)
        except StoreTimeout as timeout:
            return frozenset(timeout.missing)
        return frozenset()

    def _number(self, name: str) -> int:
        return _leading_number(self._peek(name))

    def _peek(self, name: str) -> bytes | None:
        try:
            return self.store.get(name, 0)
        except StoreTimeout:
            return None


def _name(key: bytes) -> str:
    name = key.decode() if _PLAIN.fullmatch(key) else quote_from_bytes(key)
    return name if len(name) <= _LONGEST_NAME else _DIGEST_MARK + hashlib.sha256(key).hexdigest()


def _checksum(name: str) -> int:
    return zlib.crc32(name.encode())


def _leading_number(value: bytes | None) -> int:
    return int(value.partition(b" ")[0]) if value else 0
