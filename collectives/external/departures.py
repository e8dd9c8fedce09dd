"""Which ranks have ended, under a launcher that leaves the others running, as torchrun does across nodes.

MPI does not tell, so a rank would wait for one of them until its timeout. The store daemon knows, since each
rank's connection to it closes.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from dlaunch.store import Store, StoreError, StoreUnavailable

# What a rank has sent may still be on its way for this long.
SETTLE_SECONDS = 2.0
_PAUSE = 1.0


class _Departure(NamedTuple):
    heard: float
    finished: dict[str, int]


def announce(store: Store, rank: int) -> None:
    """In the store daemon."""
    store.set(f"ended/{store.add('ended')}", b"%d" % rank)


class Departures:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ended: dict[int, _Departure] = {}
        self._thread: threading.Thread | None = None
        self.finished: dict[str, int] = {}  # this rank's number of collectives in each closed group

    def watch(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._listen, name="dlaunch-departures", daemon=True)
            self._thread.start()

    def leave(self, rank: int) -> None:
        """A peer may need long for a collective that this rank has finished, so it is told of those."""
        if self.finished:
            self._store.set(f"finished/{rank}", json.dumps(self.finished).encode())

    def among(self, ranks: Iterable[int], began: float | None, group: str = "", call: int = 1) -> list[int]:
        """Those for which a wait since `began` is in vain. None is for a call that is yet to begin.

        For a collective, `call` counts from 1.
        """
        settled = time.monotonic() - (0 if began is None else SETTLE_SECONDS)
        if not self._ended or (began or 0) > settled:
            return []
        return [
            rank
            for rank in ranks
            if (ended := self._ended.get(rank))
            and ended.heard <= settled
            and ended.finished.get(group, 0) < call
        ]

    def _listen(self) -> None:
        while True:
            try:
                rank, finished = int(self._store.get(f"ended/{len(self._ended) + 1}")), b"{}"
                with contextlib.suppress(StoreError):  # Slurm ends the daemon with its node's last task
                    finished = self._store.get(f"finished/{rank}", timeout=0)
                self._ended[rank] = _Departure(time.monotonic(), json.loads(finished))
            except StoreError as error:
                if isinstance(error, StoreUnavailable) and error.reason == "gone":
                    return
                time.sleep(_PAUSE)
