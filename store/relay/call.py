"""A request that the relay has taken from a rank."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.forecast import Forecast
from dlaunch.store.tcp.protocol import Code

OnReply = Callable[[int, Sequence[bytes]], None]


class Call:
    """Its code, fields and reply are those of the TCP protocol, but the timeout is apart."""

    __slots__ = ("_on_reply", "began", "caller", "code", "fields", "forecast", "is_open", "timeout", "timer")

    def __init__(
        self, caller: Caller | None, code: int, fields: Sequence[bytes], timeout: float, on_reply: OnReply
    ) -> None:
        """Without a `caller` it is never held back for other ranks."""
        self.caller, self.code, self.fields, self.timeout = caller, code, fields, timeout
        self.began = time.monotonic()
        self.is_open = True
        self.forecast: Forecast | None = None
        self.timer: asyncio.TimerHandle | None = None
        self._on_reply = on_reply

    def finish(self, code: int, fields: Sequence[bytes]) -> None:
        self.is_open = False
        if self.timer:
            self.timer.cancel()
        if self.forecast:
            self.forecast.end(is_barrier=self.code == Code.BARRIER)
        self._on_reply(code, fields)
