"""Takes the calls of a node's ranks, and makes as few requests of the store as will answer them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from dlaunch.store import limits
from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import StoreError
from dlaunch.store.relay import barriers
from dlaunch.store.relay.barriers import Barriers
from dlaunch.store.relay.batching import Batcher
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.link import Link, Request
from dlaunch.store.relay.reads import Reads
from dlaunch.store.relay.tcp_link import TcpLink
from dlaunch.store.tcp.client import check_size
from dlaunch.store.tcp.protocol import Code

# How many fields each has. The store would hang up on a malformed one, and so on all the node's ranks.
_PASSED_ON = {Code.SET: (2,), Code.APPEND: (2,), Code.COMPARE_SET: (2, 3), Code.DELETE: (1,), Code.KEYS: (1,)}


class Relay:
    """It lives on the event loop on which it is made, and connects in the background."""

    def __init__(self, url: str, token: str, *, has_other_nodes: bool) -> None:
        self._link = _link_to(StoreAddress.parse(url), token)
        self._batcher = Batcher()
        self._reads = Reads(self._link, self._batcher)
        self._barriers = Barriers(self._link, self._batcher, has_other_nodes=has_other_nodes)
        self.expect_flush, self.flush, self.close = (
            self._link.expect_flush,
            self._link.flush,
            self._link.close,
        )

    def start(self, call: Call) -> None:
        """Unless this raises `StoreError`, the call gets one reply."""
        code, fields = call.code, call.fields
        if len(fields) > 3:
            check_size(fields)
        try:
            if code in (Code.GET, Code.WAIT):
                self._reads.start(call)
            elif code == Code.BARRIER:
                self._barriers.start(call)
            elif code == Code.ADD:
                self._add(call)
            elif len(fields) in _PASSED_ON.get(code, ()):
                self._batcher.note_write(call)
                self._link.submit(Request(code, fields, call.finish))
            else:
                raise ValueError("it is none that ranks make")
        except (ValueError, IndexError) as error:
            raise StoreError(f"the node's relay refused a request: {error}") from None
        self._batcher.review()

    def cancel(self, call: Call) -> None:
        """Its caller has gone. It still gets a reply, and a change still takes effect."""
        if call.is_open and call.code in (Code.GET, Code.WAIT):
            self._reads.cancel(call)
        elif call.is_open and call.code == Code.BARRIER:
            self._barriers.cancel(call)

    def gather(self, call: Call) -> None:
        """Answers it with the same call of the node's other ranks, or soon. The store takes no part."""
        topic = tuple(call.fields)
        self._batcher.note(call, topic)
        forecast = call.forecast

        def answer(calls: list[Call]) -> None:
            for each in calls:
                each.finish(Code.OK, ())

        self._batcher.hold(
            topic, call, answer, barriers.REPORT_SECONDS, lambda: not (forecast and forecast.possible())
        )
        self._batcher.review()

    def _add(self, call: Call) -> None:
        key, amount = call.fields
        if int(amount) not in limits.COUNTER_RANGE:
            raise ValueError("the amount is out of range")
        if int(amount) < 0:  # with mixed signs, a sum that fits could hide a step that does not
            self._send_adds([call])
        else:
            self._batcher.note(call, (Code.ADD, key))
            self._batcher.hold_on_guess((Code.ADD, key), call, self._send_adds)

    def _send_adds(self, calls: list[Call]) -> None:
        """As one, and each caller gets the sum that it would have got had they come in turn."""
        total = sum(int(call.fields[1]) for call in calls)
        if total in limits.COUNTER_RANGE:
            fields = (calls[0].fields[0], b"%d" % total)
            self._link.submit(Request(Code.ADD, fields, functools.partial(self._on_added, calls, total)))
        else:
            self._add_singly(calls)

    def _on_added(self, calls: list[Call], total: int, code: int, fields: Sequence[bytes]) -> None:
        if code == Code.OK:
            amounts = itertools.accumulate(int(call.fields[1]) for call in calls)
            for call, so_far in zip(calls, amounts, strict=True):
                call.finish(code, [b"%d" % (int(fields[0]) - total + so_far)])
        elif code == Code.ERROR and len(calls) > 1:  # some may fit
            self._add_singly(calls)
        else:
            for call in calls:
                call.finish(code, fields)

    def _add_singly(self, calls: list[Call]) -> None:
        for call in calls:
            self._send_adds([call])


def _link_to(address: StoreAddress, token: str) -> Link:
    if address.redis:
        from dlaunch.store.relay.redis_link import RedisLink  # redis-py is slow to import

        return RedisLink(address, address.redis)
    return TcpLink(address, token)
