"""What makes a change take effect once: a server remembers each session's last, across its connections."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from dlaunch.store import limits
from dlaunch.store.tcp.protocol import RELAY_MARK, RESERVE_MARK

W = TypeVar("W")


class Session(Generic[W]):
    """One sequence of requests. `wait` stands for the one that is not answered yet."""

    __slots__ = ("applied", "applied_reply", "is_relay", "name", "reserve", "sequence", "wait")

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.reserve = limits.RESERVE_BYTES if name.startswith(RESERVE_MARK) else 0
        self.is_relay = name.startswith(RELAY_MARK)
        self.sequence = 0
        self.applied = -1
        self.applied_reply: Sequence[bytes] = ()
        self.wait: W | None = None


Reply = tuple[Session[Any], int, Sequence[bytes]]  # with its code and fields


class Sessions(Generic[W]):
    def __init__(self) -> None:
        self._detached: OrderedDict[bytes, tuple[float, Session[W]]] = OrderedDict()

    def attach(self, name: bytes, now: float) -> Session[W]:
        while self._detached and next(iter(self._detached.values()))[0] < now:
            self._detached.popitem(last=False)
        known = self._detached.pop(name, None)
        return known[1] if known else Session(name)

    def detach(self, session: Session[W], now: float) -> None:
        """It is kept if its last request has changed something, or still may."""
        if session.applied == session.sequence or session.wait:
            self._detached[session.name] = (now + limits.SESSION_SECONDS, session)
