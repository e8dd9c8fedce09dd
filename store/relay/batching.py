"""Holds a request back while other ranks are about to make the same, so that one can be sent for all."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Hashable

from dlaunch.store.relay.call import Call
from dlaunch.store.relay.forecast import Forecaster

Send = Callable[[list[Call]], None]

# How long after the last arrival a guess is given up. A rank that polls must not be slowed to another's pace.
PATIENCE, REPEAT_PATIENCE = 0.02, 0.001
# Waiting in vain is paid for from savings, which grow with time and with each request that a hold has spared.
_MOST_SAVINGS, _SHARE_OF_TIME, _PER_SPARED = 0.1, 0.02, 0.0005
_MOST_WORLDS = 256


class _Batch:
    __slots__ = ("calls", "is_complete", "last_arrival", "patience", "ranks", "send", "timer")

    def __init__(self, send: Send) -> None:
        self.send = send
        self.calls: dict[Call, None] = {}
        self.ranks = 0
        self.last_arrival = 0.0
        self.patience = 0.0  # if it is held on a guess
        self.is_complete: Callable[[], bool]
        self.timer: asyncio.TimerHandle


class Batcher:
    """Equal requests have the same topic. The first in a batch sets its terms."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._batches: dict[Hashable, _Batch] = {}
        self._forecasters: dict[tuple[int, int], Forecaster] = {}
        self._savings, self._saved_at = PATIENCE, time.monotonic()

    def note(self, call: Call, topic: Hashable, key: bytes = b"") -> None:
        """Once, for each call that other ranks might share."""
        if caller := call.caller:
            forecaster = self._forecaster(caller.world, caller.local_size)
            call.forecast = forecaster.begin(caller.local_rank, call.code, topic, key)

    def note_write(self, call: Call) -> None:
        if caller := call.caller:
            self._forecaster(caller.world, caller.local_size).note_write(caller.local_rank, call.fields[0])

    def hold_on_guess(self, topic: Hashable, call: Call, send: Send) -> None:
        if topic in self._batches:
            self._add(self._batches[topic], call)
            return
        forecast = call.forecast
        if not forecast or not forecast.likely(forecast.bit):
            send([call])
            return
        patience = min(REPEAT_PATIENCE if forecast.is_repeat else PATIENCE, self._save(0))
        if patience < REPEAT_PATIENCE:
            send([call])
            return
        self.hold(topic, call, send, patience, lambda: not forecast.likely(batch.ranks))
        batch = self._batches[topic]
        batch.patience = patience

    def hold(
        self, topic: Hashable, call: Call, send: Send, seconds: float, is_complete: Callable[[], bool]
    ) -> None:
        """Until `review` finds it complete, and for `seconds` at most."""
        if not (batch := self._batches.get(topic)):
            batch = self._batches[topic] = _Batch(send)
            batch.is_complete, batch.timer = is_complete, self._loop.call_later(seconds, self._expire, topic)
        self._add(batch, call)

    def review(self) -> None:
        """After any new call: its rank may be the last to come, or now be unable to."""
        for topic, batch in list(self._batches.items()):
            if batch.is_complete():
                self._save(_PER_SPARED * (len(batch.calls) - 1))
                self.release(topic)

    def release(self, topic: Hashable) -> None:
        if batch := self._batches.pop(topic, None):
            batch.timer.cancel()
            if batch.calls:
                batch.send(list(batch.calls))

    def drop(self, topic: Hashable, call: Call) -> None:
        if batch := self._batches.get(topic):
            batch.calls.pop(call, None)
            if not batch.calls:
                self.release(topic)

    def _add(self, batch: _Batch, call: Call) -> None:
        batch.calls[call] = None
        batch.last_arrival = time.monotonic()
        batch.ranks |= call.forecast.bit if call.forecast else 0

    def _expire(self, topic: Hashable) -> None:
        batch = self._batches[topic]
        if (left := batch.last_arrival + batch.patience - time.monotonic()) > 0:
            batch.timer = self._loop.call_later(left, self._expire, topic)
        else:
            self._save(-batch.patience)
            self.release(topic)

    def _save(self, seconds: float) -> float:
        now = time.monotonic()
        saved = min(self._savings + _SHARE_OF_TIME * (now - self._saved_at), _MOST_SAVINGS)
        self._savings, self._saved_at = saved + seconds, now
        return self._savings

    def _forecaster(self, world: int, local_size: int) -> Forecaster:
        if not (forecaster := self._forecasters.get((world, local_size))):
            if len(self._forecasters) > _MOST_WORLDS:  # a job may spawn one after another
                self._forecasters.clear()
            forecaster = self._forecasters[world, local_size] = Forecaster(local_size)
        return forecaster
