"""The TCP server's decisions, without sockets or a clock: requests and the time in, replies out.

Invariants:
- A session has at most one wait, and every request of an attached session gets exactly one reply.
- A request that changed something is remembered with its reply until the session's next change,
  so a client that repeats it after losing the connection gets the same reply and changes nothing.
- A change costs time in proportion to the waits on its own key, never to the number of clients.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from dlaunch.store import errors, limits
from dlaunch.store.errors import ProtocolError, StoreError
from dlaunch.store.tcp.keyspace import Keyspace
from dlaunch.store.tcp.protocol import RESERVE_MARK, Code

_LONGEST_MILLISECONDS = int(limits.WAIT_SECONDS + 1) * 1000  # the client rounds up


class Session:
    """One client's sequence of requests, across its connections."""

    __slots__ = ("applied", "applied_reply", "name", "reserve", "sequence", "wait")

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.reserve = limits.RESERVE_BYTES if name.startswith(RESERVE_MARK) else 0
        self.sequence = 0
        self.applied = -1
        self.applied_reply: Sequence[bytes] = ()
        self.wait: _Wait | None = None


class _Wait:
    __slots__ = ("absent", "code", "names", "number", "session", "timer")

    def __init__(self, session: Session, code: int, names: list[bytes], number: int = 0) -> None:
        self.session = session
        self.code = code
        self.names = names  # the keys, or the one box or barrier
        self.number = number  # the cursor in the box, or the rank in the barrier
        self.absent: set[bytes]  # only a wait for keys has it
        self.timer = -1


class _Barrier:
    __slots__ = ("seen", "size", "waiting")

    def __init__(self, size: int) -> None:
        self.size = size
        self.waiting: dict[int, Session] = {}
        self.seen: set[int] = set()  # so that the first rank to time out is not blamed by the rest


class StateMachine:
    def __init__(self, keyspace: Keyspace) -> None:
        self.replies: list[tuple[Session, int, Sequence[bytes]]] = []
        self._keyspace = keyspace
        self._detached: OrderedDict[bytes, tuple[float, Session]] = OrderedDict()
        # Dicts as ordered sets: the first to wait is the first woken.
        self._key_waits: dict[bytes, dict[_Wait, None]] = {}
        self._box_waits: dict[bytes, dict[_Wait, None]] = {}
        self._barriers: dict[bytes, _Barrier] = {}
        self._deadlines: list[tuple[float, int]] = []
        self._timers: dict[int, _Wait] = {}
        self._timer_numbers = itertools.count()
        self._handlers: dict[int, Callable[[Session, int, list[bytes], float], None]] = {
            Code.GET: self._get,
            Code.WAIT: self._get,
            Code.BARRIER: self._barrier,
            Code.RECEIVE: self._receive,
            Code.SET: self._set,
            Code.ADD: self._add,
            Code.COMPARE_SET: self._compare_set,
            Code.DELETE: self._delete,
            Code.POST: self._post,
            Code.PURGE: self._purge,
            Code.APPEND: self._append,
            Code.KEYS: self._keys,
        }

    def attach(self, name: bytes, now: float) -> Session:
        while self._detached and next(iter(self._detached.values()))[0] < now:
            self._detached.popitem(last=False)
        known = self._detached.pop(name, None)
        return known[1] if known else Session(name)

    def detach(self, session: Session, now: float) -> None:
        if session.wait:
            self._withdraw(session.wait)
        if session.applied == session.sequence:
            self._detached[session.name] = (now + limits.SESSION_SECONDS, session)

    def request(self, session: Session, code: int, sequence: int, fields: list[bytes], now: float) -> None:
        handler = self._handlers.get(code)
        if handler is None or session.wait:
            raise ProtocolError("an unknown request, or one made before the last was answered")
        session.sequence = sequence
        if sequence == session.applied:
            self.replies.append((session, Code.OK, session.applied_reply))
            return
        try:
            handler(session, code, fields, now)
        except StoreError as error:
            self.replies.append((session, Code.ERROR, (str(error).encode(),)))
        except (ValueError, IndexError) as error:
            raise ProtocolError(f"a malformed request: {error}") from None

    def expire(self, now: float) -> float | None:
        """Answer the waits that are overdue, and return the next deadline."""
        if len(self._deadlines) > 2 * len(self._timers) + 64:  # mostly those of waits that have ended
            self._deadlines = sorted([entry for entry in self._deadlines if entry[1] in self._timers])
        while self._deadlines:
            deadline, timer = self._deadlines[0]
            wait = self._timers.get(timer)
            if wait and deadline > now:
                return deadline
            heapq.heappop(self._deadlines)
            if wait:
                self._time_out(wait)
        return None

    def _set(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        key, value = fields
        self._keyspace.set(key, value, session.reserve)
        self._wake(key)
        self._applied(session)

    def _add(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        key, amount = fields
        total = self._keyspace.add(key, int(amount), session.reserve)
        self._wake(key)
        self._applied(session, total)

    def _compare_set(self, session: Session, code: int, fields: list[bytes], now: float) -> None:
        key, value, *expected = fields
        present = [self._keyspace.values[key]] if key in self._keyspace.values else []
        if present == expected:
            self._set(session, code, [key, value], now)
        else:
            self.replies.append((session, Code.DIFFERS, present))

    def _append(self, session: Session, code: int, fields: list[bytes], now: float) -> None:
        key, value = fields
        present = self._keyspace.values.get(key, b"")
        if len(present) + len(value) > limits.VALUE_BYTES:
            raise errors.too_long(key)
        self._set(session, code, [key, present + value], now)

    def _keys(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        prefix = fields[0]
        found = [key[len(prefix) :] for key in self._keyspace.values if key.startswith(prefix)]
        self.replies.append((session, Code.OK, found))

    def _delete(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        self._applied(session, b"%d" % self._keyspace.delete(fields[0]))

    def _purge(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        self._applied(session, b"%d" % self._keyspace.purge(fields[0]))

    def _post(self, session: Session, _: int, fields: list[bytes], now: float) -> None:
        boxes = fields[::2]
        self._keyspace.post(list(zip(boxes, fields[1::2], strict=True)), now, session.reserve)
        for box in dict.fromkeys(boxes):
            for wait in list(self._box_waits.get(box, ())):
                if self._deliver(wait.session, box, wait.number, now):
                    self._withdraw(wait)
        self._applied(session)

    def _get(self, session: Session, code: int, fields: list[bytes], now: float) -> None:
        keys = fields[1:]
        if not self._answer(session, code, keys):
            wait = _Wait(session, code, keys)
            self._begin(wait, _deadline(fields[0], now))
            self._watch_absent(wait)

    def _answer(self, session: Session, code: int, keys: list[bytes]) -> bool:
        """Reply if all of the keys exist."""
        values, found = self._keyspace.values, []
        for key in keys:
            if key not in values:
                return False
            found.append(values[key])
        self.replies.append((session, Code.OK, found if code == Code.GET else ()))
        return True

    def _receive(self, session: Session, code: int, fields: list[bytes], now: float) -> None:
        timeout, box, cursor = fields
        deadline, wait = _deadline(timeout, now), _Wait(session, code, [box], int(cursor))
        if not self._deliver(session, box, wait.number, now):
            self._begin(wait, deadline)
            self._box_waits.setdefault(box, {})[wait] = None

    def _barrier(self, session: Session, code: int, fields: list[bytes], now: float) -> None:
        deadline, name, rank, size = _deadline(fields[0], now), fields[1], int(fields[2]), int(fields[3])
        if not 0 <= rank < size <= limits.BARRIER_RANKS:
            raise ValueError("the rank or the size is out of range")
        barrier = self._barriers.get(name) or self._barriers.setdefault(name, _Barrier(size))
        if size != barrier.size:
            raise errors.other_size(name, rank, size, barrier.size)
        if rank in barrier.waiting:
            raise errors.rank_twice(name, rank)
        barrier.waiting[rank] = session
        barrier.seen.add(rank)
        self._begin(_Wait(session, code, [name], rank), deadline)
        if len(barrier.waiting) == size:
            del self._barriers[name]
            for member in barrier.waiting.values():
                assert member.wait
                del self._timers[member.wait.timer]
                member.wait = None
                self._applied(member)

    def _applied(self, session: Session, *reply: bytes) -> None:
        session.applied, session.applied_reply = session.sequence, reply
        self.replies.append((session, Code.OK, reply))

    def _deliver(self, session: Session, box: bytes, cursor: int, now: float) -> bool:
        cursor, messages = self._keyspace.read(box, cursor, now)
        if messages:
            self.replies.append((session, Code.OK, [b"%d" % cursor, *messages]))
        return bool(messages)

    def _watch_absent(self, wait: _Wait) -> None:
        wait.absent = set()
        for key in wait.names:
            if key not in self._keyspace.values:
                wait.absent.add(key)
                self._key_waits.setdefault(key, {})[wait] = None

    def _wake(self, key: bytes) -> None:
        for wait in self._key_waits.pop(key, ()):
            wait.absent.remove(key)
            if wait.absent:
                continue
            if self._answer(wait.session, wait.code, wait.names):
                self._withdraw(wait)
            else:  # a key that came earlier has been deleted since
                self._watch_absent(wait)

    def _begin(self, wait: _Wait, deadline: float) -> None:
        wait.session.wait = wait
        wait.timer = timer = next(self._timer_numbers)
        self._timers[timer] = wait
        heapq.heappush(self._deadlines, (deadline, timer))

    def _withdraw(self, wait: _Wait) -> None:
        wait.session.wait = None
        del self._timers[wait.timer]
        if wait.code == Code.BARRIER:
            waiting = self._barriers[wait.names[0]].waiting
            del waiting[wait.number]
            if not waiting:
                del self._barriers[wait.names[0]]
            return
        on_box = wait.code == Code.RECEIVE
        waits = self._box_waits if on_box else self._key_waits
        for name in wait.names if on_box else wait.absent:
            del waits[name][wait]
            if not waits[name]:
                del waits[name]

    def _time_out(self, wait: _Wait) -> None:
        if wait.code == Code.BARRIER:
            barrier = self._barriers[wait.names[0]]
            present = sorted(barrier.seen if len(barrier.seen) < barrier.size else barrier.waiting)
            missing = _gaps(present, barrier.size)
        elif wait.code == Code.RECEIVE:
            missing = []
        else:
            present = [position for position, key in enumerate(wait.names) if key in self._keyspace.values]
            missing = _gaps(present, len(wait.names))
        self._withdraw(wait)
        self.replies.append((wait.session, Code.MISSING, missing))


def _deadline(milliseconds: bytes, now: float) -> float:
    span = int(milliseconds)
    if 0 <= span <= _LONGEST_MILLISECONDS:
        return now + span / 1000
    raise ValueError("the timeout is out of range")


def _gaps(present: list[int], size: int) -> list[bytes]:
    """The starts and stops of the ranges below `size` that the sorted `present` leaves out."""
    pairs = itertools.pairwise([-1, *present, size])
    return [b"%d" % edge for before, after in pairs if after > before + 1 for edge in (before + 1, after)]
