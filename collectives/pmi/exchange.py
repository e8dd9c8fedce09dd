"""Passes what ranks put between their nodes, through the store. A node fetches only what its ranks get.

    keys/KEY       the last value that was put, with the number of the barrier that published it
    nodes/NODE     all that the node's ranks have put, for a node that wants everything
    came/N/NODE    how many keys it has; node 0 waits for these, and then sets passed/N to their sum

A node may publish for the next barrier while another still reads. So nodes/NODE keeps the earlier values too,
and readers ignore the later. Every write may be repeated.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import threading
from collections.abc import Iterable, Mapping

from dlaunch.store import Store, StoreTimeout, StoreUnavailable
from dlaunch.store.retry import persist

_Entry = tuple[str, int, str]  # a key, the barrier, and the value

_WAIT_ROUND = 5.0
_FEWEST_SINGLE_FETCHES = 4


class PmiExchange:
    """One node's side. `pass_barrier` and `fetch` block, and no two calls may overlap."""

    def __init__(self, store: Store, node: int, nnodes: int) -> None:
        self._store, self._node, self._nnodes = store, node, nnodes
        self.cancelled = threading.Event()
        self._passed = 0
        self._own: dict[str, _Entry] = {}
        # Since the last barrier:
        self._known: dict[str, _Entry] = {}
        self._settled: set[str] = set()  # those keys need no fetch, though they may be absent
        self._has_all = True
        self._single_fetches_left = 0

    def pass_barrier(self, put: Mapping[str, str]) -> None:
        """It blocks as long as the slowest node takes to get here; the stall monitor covers that."""
        number = self._passed + 1
        if put or number == 1:
            self._publish([(key, number, value) for key, value in put.items()])
        total = len(set(map(_stem, self._own)))
        if self._node:
            self._set(f"came/{number}/{self._node}", total)
            total = int(self._await([f"passed/{number}"])[0])
        else:
            total += sum(map(int, self._await([f"came/{number}/{node}" for node in range(1, self._nnodes)])))
            self._set(f"passed/{number}", total)
        # Another node may have replaced what this one put earlier.
        self._passed, self._known, self._settled = number, dict(self._own), set(put)
        self._has_all = self._nnodes == 1 or not total
        self._single_fetches_left = max(_FEWEST_SINGLE_FETCHES, math.isqrt(total))

    def knows(self, key: str) -> bool:
        """Whether `value` is right without a `fetch`."""
        return self._has_all or key in self._settled

    def value(self, key: str) -> str | None:
        return self._known[key][2] if key in self._known else None

    def fetch(self, key: str) -> None:
        """An MPI that has asked for many will ask for all, and gets them at once."""
        if self.knows(key) or (self._single_fetches_left and self._fetch_single(key)):
            return
        others = [f"nodes/{node}" for node in range(self._nnodes) if node != self._node]
        for entries in self._read(others, 0):
            self._learn(json.loads(entries))
        self._has_all = True

    def _fetch_single(self, key: str) -> bool:
        """False if what is stored for it is too new to tell."""
        try:
            entries = json.loads(self._read([_stem_key(key)], 0)[0])
        except StoreTimeout:
            self._settled.add(key)
            return True
        self._single_fetches_left -= 1
        self._settled.update(self._learn(entries))
        return key in self._settled

    def _learn(self, entries: Iterable[_Entry]) -> list[str]:
        """Returns the keys of those that are visible by now."""
        visible = [entry for entry in entries if entry[1] <= self._passed]
        for key, number, value in visible:
            if key not in self._known or self._known[key][1] < number:
                self._known[key] = key, number, value
        return [key for key, _, _ in visible]

    def _publish(self, entries: list[_Entry]) -> None:
        self._set(f"nodes/{self._node}", [*self._own.values(), *entries])
        by_stem: dict[str, list[_Entry]] = {}
        for entry in entries:
            self._own[entry[0]] = entry
            by_stem.setdefault(_stem_key(entry[0]), []).append(entry)
        for key, together in by_stem.items():
            self._set(key, together)

    def _set(self, key: str, value: object) -> None:
        persist(functools.partial(self._store.set, key, json.dumps(value).encode()), self.cancelled)

    def _read(self, keys: list[str], timeout: float) -> list[bytes]:
        return persist(functools.partial(self._store.multi_get, keys, timeout), self.cancelled)

    def _await(self, keys: list[str]) -> list[bytes]:
        while not self.cancelled.is_set():
            with contextlib.suppress(StoreTimeout):
                return self._read(keys, _WAIT_ROUND)
        raise StoreUnavailable("the attempt has ended", "gone")


def _stem(key: str) -> str:
    """MPICH cuts a long value into KEY-seg-1/9 and so on. They are stored and fetched together."""
    return key.partition("-seg-")[0]


def _stem_key(key: str) -> str:
    return "keys/" + hashlib.sha256(_stem(key).encode()).hexdigest()[:24]  # a key may be too long for ours
