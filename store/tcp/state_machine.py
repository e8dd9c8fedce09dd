"""The TCP server's decisions, without sockets or a clock: requests and the time in, replies out.

Invariants:
- A session has at most one wait, and every request of an attached session gets exactly one reply.
  A relay's barrier may get CALLED before it, and LEFT for as long as any of its ranks remain.
- A request that changed something is remembered with its reply until the session's next change,
  so a client that repeats it after losing the connection gets the same reply and changes nothing.
- A change costs time in proportion to the waits on its own key, never to the number of clients.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable

from dlaunch.store import errors, limits
from dlaunch.store.errors import ProtocolError, StoreError
from dlaunch.store.tcp.keyspace import Keyspace
from dlaunch.store.tcp.protocol import Code, decode_ranks, decode_timeout, gaps
from dlaunch.store.tcp.session import Reply, Session, Sessions

_ABOUT_A_WAIT = (Code.WITHDRAW, Code.ROLL_CALL)


class _Wait:
    __slots__ = ("absent", "began", "code", "cursor", "names", "ranks", "session", "timer")

    def __init__(self, session: Session[_Wait], code: int, names: list[bytes], began: float) -> None:
        self.session = session
        self.code = code
        self.names = names  # the keys, or the one box or barrier
        self.began = began
        self.timer = -1
        # Each kind has one of these.
        self.absent: set[bytes]
        self.cursor: int
        self.ranks: list[int]


_Session = Session[_Wait]


class _Barrier:
    __slots__ = ("_unseen", "is_called", "seen", "size", "waiting")

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_called = False
        self.waiting: dict[int, _Wait] = {}
        self.seen: set[int] = set()  # so that the first rank to time out is not blamed by the rest
        self._unseen: tuple[int, list[bytes]] = (0, [])  # when so many were seen; every node may ask

    def missing(self) -> list[bytes]:
        if len(self.seen) == self.size:
            return gaps(sorted(self.waiting), self.size)
        if self._unseen[0] != len(self.seen):
            self._unseen = len(self.seen), gaps(sorted(self.seen), self.size)
        return self._unseen[1]


class StateMachine:
    def __init__(self, keyspace: Keyspace) -> None:
        self.replies: list[Reply] = []
        self._keyspace = keyspace
        self._sessions: Sessions[_Wait] = Sessions()
        # Dicts as ordered sets: the first to wait is the first woken.
        self._key_waits: dict[bytes, dict[_Wait, None]] = {}
        self._box_waits: dict[bytes, dict[_Wait, None]] = {}
        self._barriers: dict[bytes, _Barrier] = {}
        self._deadlines: list[tuple[float, int]] = []
        self._timers: dict[int, _Wait] = {}
        self._timer_numbers = itertools.count()
        self._handlers: dict[int, Callable[[_Session, int, list[bytes], float], None]] = {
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

    def attach(self, name: bytes, now: float) -> _Session:
        return self._sessions.attach(name, now)

    def detach(self, session: _Session, now: float) -> None:
        if session.wait:
            self._withdraw(session.wait)
        self._sessions.detach(session, now)

    def request(self, session: _Session, code: int, sequence: int, fields: list[bytes], now: float) -> None:
        handler = self._handlers.get(code)
        try:
            if handler and not session.wait:
                session.sequence = sequence
                if sequence == session.applied:
                    self.replies.append((session, Code.OK, session.applied_reply))
                else:
                    handler(session, code, fields, now)
            elif code not in _ABOUT_A_WAIT:
                raise ProtocolError("an unknown request, or one made before the last was answered")
            elif session.wait and sequence == session.sequence:
                self._change_wait(session.wait, code, fields)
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

    def _set(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        key, value = fields
        self._keyspace.set(key, value, session.reserve)
        self._wake(key, now)
        self._applied(session)

    def _add(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        key, amount = fields
        total = self._keyspace.add(key, int(amount), session.reserve)
        self._wake(key, now)
        self._applied(session, total)

    def _compare_set(self, session: _Session, code: int, fields: list[bytes], now: float) -> None:
        key, value, *expected = fields
        present = [self._keyspace.values[key]] if key in self._keyspace.values else []
        if present == expected:
            self._set(session, code, [key, value], now)
        else:
            self.replies.append((session, Code.DIFFERS, present))

    def _append(self, session: _Session, code: int, fields: list[bytes], now: float) -> None:
        key, value = fields
        present = self._keyspace.values.get(key, b"")
        if len(present) + len(value) > limits.VALUE_BYTES:
            raise errors.too_long(key)
        self._set(session, code, [key, present + value], now)

    def _keys(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        prefix = fields[0]
        found = [key[len(prefix) :] for key in self._keyspace.values if key.startswith(prefix)]
        self.replies.append((session, Code.OK, found))

    def _delete(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        self._applied(session, b"%d" % self._keyspace.delete(fields[0]))

    def _purge(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        self._applied(session, b"%d" % self._keyspace.purge(fields[0]))

    def _post(self, session: _Session, _: int, fields: list[bytes], now: float) -> None:
        boxes = fields[::2]
        self._keyspace.post(list(zip(boxes, fields[1::2], strict=True)), now, session.reserve)
        for box in dict.fromkeys(boxes):
            for wait in list(self._box_waits.get(box, ())):
                if self._deliver(wait.session, box, wait.cursor, now):
                    self._withdraw(wait)
        self._applied(session)

    def _get(self, session: _Session, code: int, fields: list[bytes], now: float) -> None:
        keys = fields[1:]
        if not self._answer(session, code, keys):
            wait = _Wait(session, code, keys, now)
            self._begin(wait, decode_timeout(fields[0]))
            self._watch_absent(wait)

    def _answer(self, session: _Session, code: int, keys: list[bytes], waited: float = 0) -> bool:
        """Reply if all of the keys exist."""
        values, found = self._keyspace.values, []
        for key in keys:
            if key not in values:
                return False
            found.append(values[key])
        fields = found if code == Code.GET else ()
        if waited and session.is_relay:
            self.replies.append((session, Code.WOKEN, (b"%d" % (waited * 1e6), *fields)))
        else:
            self.replies.append((session, Code.OK, fields))
        return True

    def _receive(self, session: _Session, code: int, fields: list[bytes], now: float) -> None:
        milliseconds, box, cursor = fields
        timeout, wait = decode_timeout(milliseconds), _Wait(session, code, [box], now)
        wait.cursor = int(cursor)
        if not self._deliver(session, box, wait.cursor, now):
            self._begin(wait, timeout)
            self._box_waits.setdefault(box, {})[wait] = None

    def _barrier(self, session: _Session, code: int, fields: list[bytes], now: float) -> None:
        timeout, name, size = decode_timeout(fields[0]), fields[1], int(fields[3])
        ranks = decode_ranks(fields[2])
        arrivals = dict.fromkeys(ranks, wait := _Wait(session, code, [name], now))
        if not 0 <= min(ranks) <= max(ranks) < size <= limits.BARRIER_RANKS or len(arrivals) < len(ranks):
            raise ValueError("a rank or the size is out of range")
        barrier = self._barriers.get(name) or self._barriers.setdefault(name, _Barrier(size))
        if size != barrier.size:
            raise errors.other_size(name, ranks[0], size, barrier.size)
        if not barrier.waiting.keys().isdisjoint(ranks):
            raise errors.rank_twice(name, min(barrier.waiting.keys() & ranks))
        barrier.waiting.update(arrivals)
        barrier.seen.update(ranks)
        wait.ranks = ranks
        self._begin(wait, timeout)
        if len(barrier.waiting) == size:
            del self._barriers[name]
            for each in dict.fromkeys(barrier.waiting.values()):
                del self._timers[each.timer]
                each.session.wait = None
                self._applied(each.session)
        elif barrier.is_called and session.is_relay:
            self.replies.append((session, Code.CALLED, ()))

    def _change_wait(self, wait: _Wait, code: int, fields: list[bytes]) -> None:
        if wait.code != Code.BARRIER:
            self._time_out(wait)
            return
        barrier = self._barriers[wait.names[0]]
        if code == Code.WITHDRAW:
            self.replies.append((wait.session, Code.LEFT, (fields[0], *barrier.missing())))
            leaving = set(decode_ranks(fields[0])).intersection(wait.ranks)
            wait.ranks = [rank for rank in wait.ranks if rank not in leaving]
            for rank in leaving:
                del barrier.waiting[rank]
            if not wait.ranks:
                self._withdraw(wait)
        elif not barrier.is_called:
            barrier.is_called = True
            sessions = (each.session for each in dict.fromkeys(barrier.waiting.values()))
            self.replies += [(session, Code.CALLED, ()) for session in sessions if session.is_relay]

    def _applied(self, session: _Session, *reply: bytes) -> None:
        session.applied, session.applied_reply = session.sequence, reply
        self.replies.append((session, Code.OK, reply))

    def _deliver(self, session: _Session, box: bytes, cursor: int, now: float) -> bool:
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

    def _wake(self, key: bytes, now: float) -> None:
        for wait in self._key_waits.pop(key, ()):
            wait.absent.remove(key)
            if wait.absent:
                continue
            if self._answer(wait.session, wait.code, wait.names, now - wait.began):
                self._withdraw(wait)
            else:  # a key that came earlier has been deleted since
                self._watch_absent(wait)

    def _begin(self, wait: _Wait, timeout: float) -> None:
        wait.session.wait = wait
        wait.timer = timer = next(self._timer_numbers)
        self._timers[timer] = wait
        if timeout < limits.WAIT_SECONDS or not wait.session.is_relay:  # a relay keeps its own deadlines
            heapq.heappush(self._deadlines, (wait.began + timeout, timer))

    def _withdraw(self, wait: _Wait) -> None:
        wait.session.wait = None
        del self._timers[wait.timer]
        if wait.code == Code.BARRIER:
            waiting = self._barriers[wait.names[0]].waiting
            for rank in wait.ranks:
                del waiting[rank]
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
            missing = self._barriers[wait.names[0]].missing()
        elif wait.code == Code.RECEIVE:
            missing = []
        else:
            present = [position for position, key in enumerate(wait.names) if key in self._keyspace.values]
            missing = gaps(present, len(wait.names))
        self._withdraw(wait)
        self.replies.append((wait.session, Code.MISSING, missing))
