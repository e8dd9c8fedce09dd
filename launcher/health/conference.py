"""How the probers of a check work in step through the store, though any of them may freeze.

One prober conducts: it gives numbered orders, and collects the answers. Each order, and the list of those
who answered it, is fixed by compare-and-set. So when the conductor falls silent another replays the same
inquiry from the store and carries on, and two at once do no harm.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dlaunch.launcher import codec
from dlaunch.launcher.health.findings import CheckProgress
from dlaunch.store import Store, StoreError, StoreTimeout

T = TypeVar("T")

LAST = "findings"  # the task of the order that ends the conference
_OUT_OF_TIME = "out of time"
_BEAT = 0.5
_CONDUCTOR = "conductor"


@dataclass(frozen=True)
class Order:
    task: str
    progress: CheckProgress
    parts: dict[str, str] = field(default_factory=dict)  # JSON, for each prober that is to answer
    allowance: float = 0.0  # seconds
    findings: str = ""


class OutOfTime(Exception):
    """The check's time limit allows no further order."""


class Conductor:
    """`silent` holds the probers that once failed to answer, and at what. They are not asked again."""

    def __init__(self, keys: Store, patience: float, deadline: float) -> None:
        self._keys, self._patience, self._deadline = keys, patience, deadline
        self._step = 0
        self.silent: dict[int, str] = {}
        self.was_cut_short = False  # the last order had less time than it asked for

    def ask(
        self, task: str, parts: Mapping[int, Any], answer: type[T], progress: CheckProgress, allowance: float
    ) -> dict[int, T]:
        """The answers of those that gave one. Each has `allowance` for its part, if the limit leaves that."""
        left = self._deadline - time.monotonic()
        encoded = {
            str(who): codec.dumps(part).decode() for who, part in parts.items() if who not in self.silent
        }
        order = Order(task, progress, encoded, min(allowance, left))
        order = self._fix("order", order if left > 0 else Order(_OUT_OF_TIME, progress))
        if order.task == _OUT_OF_TIME:
            self._step += 1
            raise OutOfTime
        self.was_cut_short = order.allowance < allowance
        asked = [int(who) for who in order.parts]
        answered = self._fix("answered", _Roll(self._await(asked, order.allowance))).probers
        self.silent.update(dict.fromkeys(set(asked) - set(answered), progress.stage))
        answers = self._keys.multi_get([f"answer/{self._step}/{who}" for who in answered]) if answered else []
        self._step += 1
        return {who: codec.loads(answer, data) for who, data in zip(answered, answers, strict=True)}

    def conclude(self, findings: object) -> None:
        self._fix("order", Order(LAST, CheckProgress("done", 1, 1), findings=codec.dumps(findings).decode()))

    def _fix(self, what: str, value: T) -> T:
        """`value`, unless another conductor was first."""
        stored = self._keys.compare_set(f"{what}/{self._step}", None, codec.dumps(value))
        return codec.loads(type(value), stored or b"")

    def _await(self, asked: list[int], allowance: float) -> list[int]:
        waiting = {f"answer/{self._step}/{who}": _Pulse(self._keys, str(who)) for who in asked}
        end, answered = time.monotonic() + allowance + self._patience, set()
        while waiting and time.monotonic() < end:
            missing = set()
            try:
                self._keys.wait(list(waiting), timeout=_BEAT)
            except StoreTimeout as timeout:
                missing = set(timeout.missing)
            answered |= {int(pulse.who) for key, pulse in waiting.items() if key not in missing}
            waiting = {key: waiting[key] for key in missing if waiting[key].silence() < self._patience}
        return sorted(answered)


@dataclass(frozen=True)
class _Roll:
    probers: list[int]


class _Pulse:
    """Counts looks rather than seconds, so that a pause of our own is not held against another."""

    def __init__(self, keys: Store, who: str) -> None:
        self._keys, self.who = keys, who
        self._seen, self._looks = -1, 0

    def silence(self) -> float:
        """Call this once a beat."""
        beats = self._keys.add(f"beats/{self.who}", 0)
        self._seen, self._looks = beats, self._looks + 1 if beats == self._seen else 0
        return self._looks * _BEAT


class Attendant:
    """One prober's side. `conduct` runs on a thread, should it fall to this prober."""

    def __init__(self, keys: Store, me: int, patience: float, conduct: Callable[[], None]) -> None:
        self._keys, self._me, self._conduct = keys, me, conduct
        self._patience = patience + _BEAT * me  # so that they take over one at a time
        self._error: Exception | None = None
        self._step = 0
        self.conducts = False
        if me == 0:
            self._take_over()
        threading.Thread(target=self._beat, daemon=True).start()

    def orders(self) -> Iterator[tuple[Order, Any]]:
        """Each order with our part in it, or None, up to and including the last."""
        while True:
            order = self._next_order()
            yield order, json.loads(order.parts.get(str(self._me), "null"))
            if order.task == LAST:
                return
            self._step += 1

    def answer(self, value: object) -> None:
        self._keys.set(f"answer/{self._step}/{self._me}", codec.dumps(value))

    def _next_order(self) -> Order:
        pulse = _Pulse(self._keys, _CONDUCTOR)
        while True:
            with contextlib.suppress(StoreTimeout):
                return codec.loads(Order, self._keys.get(f"order/{self._step}", timeout=_BEAT))
            if self._error:
                raise self._error
            if not self.conducts and pulse.silence() >= self._patience:
                self._take_over()

    def _take_over(self) -> None:
        def conduct() -> None:
            try:
                self._conduct()
            except Exception as error:
                self._error = error

        self.conducts = True
        threading.Thread(target=conduct, daemon=True).start()

    def _beat(self) -> None:
        while True:
            with contextlib.suppress(StoreError):  # the agent sees to a store that is lost
                self._keys.add(f"beats/{self._me}")
                if self.conducts:
                    self._keys.add(f"beats/{_CONDUCTOR}")
            time.sleep(_BEAT / 2)
