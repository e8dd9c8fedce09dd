"""A node's ranks enter a barrier together, as one request.

A rank that is held back here is unknown to the store, yet must not be reported as missing. So:
- A node tells the store of its first ranks within `REPORT_SECONDS`. From then on it hears of a roll call.
- A rank that is out of time first has the roll called, and gives all nodes time to report before it leaves.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Sequence

from dlaunch.store import limits
from dlaunch.store.relay.batching import Batcher
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.link import Link, Request
from dlaunch.store.tcp.protocol import Code, decode_ranks

REPORT_SECONDS = 0.2
ROLL_CALL_SECONDS = REPORT_SECONDS + 0.05
# In case fewer come than were announced, because the barrier's ranks are not the world's.
_LONGEST_HOLD = 5.0
_LARGEST_PARTY = 1024  # Redis's Lua takes only so many arguments


class _Meeting:
    """One barrier, as far as it is on this node."""

    def __init__(self, name: bytes, size: int) -> None:
        self.name, self.size, self.topic = name, size, (Code.BARRIER, name)
        self.ranks: dict[Call, int] = {}  # all that wait
        self.taken: set[int] = set()
        self.requests: dict[Call, Request] = {}  # of those that the store knows
        self.leaving: set[Call] = set()
        self.is_called = False


class Barriers:
    def __init__(self, link: Link, batcher: Batcher, *, has_other_nodes: bool) -> None:
        self._link, self._batcher, self._has_other_nodes = link, batcher, has_other_nodes
        self._loop = asyncio.get_running_loop()
        self._meetings: dict[bytes, _Meeting] = {}

    def start(self, call: Call) -> None:
        """Its fields are the name, the rank, the size, and how many are on this node, or 0 if not known."""
        name, (rank, size, here) = call.fields[0], map(int, call.fields[1:])
        if not 0 <= rank < size <= limits.BARRIER_RANKS:
            raise ValueError("the rank or the size is out of range")
        meeting = self._meetings.get(name) or self._meetings.setdefault(name, _Meeting(name, size))
        self._batcher.note(call, meeting.topic)
        is_odd = size != meeting.size or rank in meeting.taken
        meeting.ranks[call] = rank
        meeting.taken.add(rank)
        call.timer = self._loop.call_later(call.timeout, self._time_out, meeting, call)
        send = functools.partial(self._enter, meeting)
        if is_odd:  # the store refuses it, unless it is for the barrier's next use
            self._batcher.release(meeting.topic)
            send([call])
            return
        if here:
            seconds = _LONGEST_HOLD if meeting.requests and not meeting.is_called else REPORT_SECONDS
            self._batcher.hold(meeting.topic, call, send, seconds, lambda: len(meeting.ranks) >= here)
        else:
            self._batcher.hold_on_guess(meeting.topic, call, send)
        if len(meeting.ranks) >= size or len(meeting.ranks) - len(meeting.requests) >= _LARGEST_PARTY:
            self._batcher.release(meeting.topic)

    def cancel(self, call: Call) -> None:
        """It may yet pass, if the barrier has opened already."""
        meeting = self._meetings[call.fields[0]]
        if call in meeting.requests:
            self._leave(meeting, [call])
        else:
            self._batcher.drop(meeting.topic, call)
            self._finish(meeting, [call], Code.MISSING, ())

    def _enter(self, meeting: _Meeting, calls: list[Call]) -> None:
        party = {meeting.ranks[call]: call for call in calls}
        on_reply = functools.partial(self._on_reply, meeting, party)
        request = Request(
            Code.BARRIER, (meeting.name, calls[0].fields[2]), on_reply, waits=True, ranks={*party}
        )
        meeting.requests.update(dict.fromkeys(calls, request))
        self._link.submit(request)

    def _time_out(self, meeting: _Meeting, call: Call) -> None:
        self._batcher.release(meeting.topic)
        if not self._has_other_nodes:
            self._leave(meeting, [call])
            return
        if not meeting.is_called:
            meeting.is_called = True
            self._link.call_roll(meeting.requests[call])
        call.timer = self._loop.call_later(ROLL_CALL_SECONDS, self._give_up, meeting, call)

    def _give_up(self, meeting: _Meeting, call: Call) -> None:
        """With those whose time was up a moment later."""
        self._batcher.release(meeting.topic)
        by = time.monotonic() - REPORT_SECONDS
        self._leave(
            meeting, [each for each in meeting.ranks if each is call or each.began + each.timeout < by]
        )

    def _leave(self, meeting: _Meeting, calls: list[Call]) -> None:
        ranks: dict[Request, list[int]] = {}
        for call in calls:
            if call not in meeting.leaving:
                meeting.leaving.add(call)
                ranks.setdefault(meeting.requests[call], []).append(meeting.ranks[call])
        for request, leaving in ranks.items():
            self._link.withdraw(request, leaving)

    def _on_reply(
        self, meeting: _Meeting, party: dict[int, Call], code: int, fields: Sequence[bytes]
    ) -> None:
        if code == Code.CALLED:
            meeting.is_called = True
            self._batcher.release(meeting.topic)
        elif code == Code.LEFT:
            calls = [party.pop(rank) for rank in decode_ranks(fields[0]) if rank in party]
            self._finish(meeting, calls, Code.MISSING, fields[1:])
        elif code == Code.ERROR and len(party) > 1:  # it may be the fault of only one
            for call in party.values():
                self._enter(meeting, [call])
                if call in meeting.leaving:
                    self._link.withdraw(meeting.requests[call], [meeting.ranks[call]])
        else:
            self._finish(meeting, list(party.values()), code, fields)

    def _finish(self, meeting: _Meeting, calls: list[Call], code: int, fields: Sequence[bytes]) -> None:
        if not calls:
            return
        was_known = bool(meeting.requests)
        for call in calls:
            meeting.taken.discard(meeting.ranks.pop(call))
            meeting.requests.pop(call, None)
            meeting.leaving.discard(call)
        if not meeting.ranks:
            del self._meetings[meeting.name]
        elif was_known and not meeting.requests:  # no roll call would reach the rest
            meeting.is_called = False
            self._batcher.release(meeting.topic)
        for call in calls:
            call.finish(code, fields)
