"""The server's decisions, driven with a made-up clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.store import StoreError, limits
from dlaunch.store.errors import ProtocolError
from dlaunch.store.limits import SESSION_SECONDS
from dlaunch.store.tcp.keyspace import Keyspace
from dlaunch.store.tcp.protocol import Code
from dlaunch.store.tcp.state_machine import StateMachine

NAMES = st.sampled_from([b"a", b"b", b"c"])
NUMBERS = st.sampled_from([b"0", b"1", b"2", b"3000"])
REQUESTS = st.one_of(
    st.tuples(st.sampled_from([Code.GET, Code.WAIT]), st.tuples(NUMBERS, NAMES, NAMES)),
    st.tuples(st.just(Code.BARRIER), st.tuples(NUMBERS, NAMES, NUMBERS, st.just(b"2"))),
    st.tuples(st.just(Code.RECEIVE), st.tuples(NUMBERS, NAMES, NUMBERS)),
    st.tuples(st.sampled_from([Code.SET, Code.ADD, Code.POST, Code.DELETE]), st.tuples(NAMES, NUMBERS)),
    st.tuples(st.integers(15, 26), st.lists(NAMES | NUMBERS, max_size=4)),
)


@given(st.lists(st.tuples(st.integers(0, 3), REQUESTS), min_size=20, max_size=80))
@pytest.mark.slow
def test_every_request_gets_one_reply_and_leaves_nothing_behind(schedule):
    keyspace = Keyspace(1 << 20)
    machine = StateMachine(keyspace)
    sessions = [machine.attach(bytes([number]), 0) for number in range(4)]
    owed = set()

    def settle(now):
        machine.expire(now)
        for session, _, _ in machine.replies:
            owed.remove(session)
        machine.replies.clear()

    for step, (number, (code, fields)) in enumerate(schedule):
        session, now = sessions[number], step / 10
        try:
            machine.request(session, code, step + 1, list(fields), now)
            owed.add(session)
        except ProtocolError:
            machine.detach(session, now)
            owed.discard(session)
            sessions[number] = machine.attach(session.name, now)
        settle(now)
    settle(1e6)
    keyspace.purge(b"")
    assert not owed
    assert keyspace.memory_used == 0
    assert not (machine._key_waits or machine._box_waits or machine._barriers or machine._deadlines)


def test_waits_that_have_ended_leave_no_deadlines_to_wake_for_or_to_keep():
    machine = StateMachine(Keyspace(1 << 20))
    first, reader, writer = (machine.attach(name, 0) for name in (b"f", b"r", b"w"))
    machine.request(first, Code.GET, 1, [b"5000", b"last"], 0)
    for turn in range(1000):
        machine.request(reader, Code.GET, turn, [b"9000", b"%d" % turn], 0)
        machine.request(writer, Code.SET, turn, [b"%d" % turn, b""], 0)
    assert machine.expire(0) == 5
    assert len(machine._deadlines) < 100
    machine.request(writer, Code.SET, 1000, [b"last", b""], 0)
    assert machine.expire(0) is None


def test_a_lost_session_is_remembered_for_a_time_and_no_longer():
    machine = StateMachine(Keyspace(1 << 20))
    session = machine.attach(b"s", 0)
    machine.request(session, Code.ADD, 1, [b"n", b"1"], 0)
    machine.detach(session, 0)
    assert machine.attach(b"s", SESSION_SECONDS - 1) is session
    machine.detach(session, 0)
    assert machine.attach(b"s", SESSION_SECONDS + 1) is not session


def test_a_box_keeps_its_newest_messages():
    keyspace = Keyspace(1 << 30)
    keyspace.post([(b"box", b"%d" % number) for number in range(limits.BOX_MESSAGES + 5)], 0)
    messages = keyspace.read(b"box", 0, 0)[1]
    assert (len(messages), messages[0]) == (limits.BOX_MESSAGES, b"5")


def test_only_a_box_that_nobody_reads_is_dropped():
    keyspace, hour = Keyspace(1 << 20), limits.BOX_UNREAD_SECONDS
    keyspace.post([(b"read", b"1"), (b"unread", b"2")], 0)
    keyspace.read(b"read", 0, hour - 1)
    keyspace.post([(b"other", b"3")], hour + 1)
    assert [keyspace.read(box, 0, hour + 2)[1] for box in (b"read", b"unread")] == [[b"1"], []]


def test_a_post_that_does_not_fit_delivers_nothing():
    keyspace = Keyspace(1000)
    with pytest.raises(StoreError, match="full"):
        keyspace.post([(b"a", b"small"), (b"b", bytes(1000))], 0)
    assert keyspace.read(b"a", 0, 0) == (0, [])
