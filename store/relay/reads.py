"""Equal reads and waits, made once. Nothing is cached.

A call takes a reply only if the store gave it after the call began. Otherwise the store is asked again, so no
read returns a value older than a write that had finished, on whichever node.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Sequence

from dlaunch.store.relay.batching import Batcher
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.link import Link, Request
from dlaunch.store.tcp.protocol import Code

_Topic = tuple[int, bool, tuple[bytes, ...]]  # the code, whether it waits, and the keys


class Reads:
    def __init__(self, link: Link, batcher: Batcher) -> None:
        self._link, self._batcher, self._loop = link, batcher, asyncio.get_running_loop()
        self._sent: dict[_Topic, tuple[Request, dict[Call, None]]] = {}

    def start(self, call: Call) -> None:
        topic = _topic(call)
        self._batcher.note(call, topic, call.fields[-1] if call.fields else b"")
        self._join(topic, call)
        if call.timeout:
            call.timer = self._loop.call_later(call.timeout, self._time_out, call)

    def cancel(self, call: Call) -> None:
        self._leave(call)
        call.finish(Code.MISSING, ())

    def _join(self, topic: _Topic, call: Call) -> None:
        if topic in self._sent:
            self._sent[topic][1][call] = None
        else:
            self._batcher.hold_on_guess(topic, call, self._send)

    def _leave(self, call: Call) -> None:
        topic = _topic(call)
        self._batcher.drop(topic, call)
        if sent := self._sent.get(topic):
            request, calls = sent
            calls.pop(call, None)
            if not calls:
                del self._sent[topic]
                if request.waits:
                    self._link.withdraw(request)

    def _time_out(self, call: Call) -> None:
        """One last look says which keys are missing."""
        self._leave(call)
        call.timeout, call.began = 0, time.monotonic()
        self._send([call])

    def _send(self, calls: list[Call]) -> None:
        code, waits, keys = topic = _topic(calls[0])
        if topic in self._sent:
            self._sent[topic][1].update(dict.fromkeys(calls))
            return
        takers = dict.fromkeys(calls)
        request = Request(code, keys, functools.partial(self._on_reply, topic, takers), waits=waits)
        self._sent[topic] = request, takers
        self._link.submit(request)

    def _on_reply(self, topic: _Topic, takers: dict[Call, None], code: int, fields: Sequence[bytes]) -> None:
        if not takers:  # it was withdrawn
            return
        as_of, late = self._sent.pop(topic)[0].as_of, []
        for call in takers:
            if call.began <= as_of or code in (Code.ERROR, Code.UNAVAILABLE):
                call.finish(code, fields)
            else:
                late.append(call)
        for call in late:
            self._join(topic, call)
        if late:
            self._batcher.review()


def _topic(call: Call) -> _Topic:
    return call.code, call.timeout > 0, tuple(call.fields)
