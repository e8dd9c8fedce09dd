"""The server's decisions, driven with a made-up clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.store import StoreError, limits
from dlaunch.store.tcp.keyspace import Contents
from dlaunch.store.tcp.protocol import SESSION_SECONDS, Code, ProtocolError
from dlaunch.store.tcp.state_machine import Service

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
def test_every_request_gets_one_reply_and_leaves_nothing_behind(schedule):
    contents = Contents(1 << 20)
    service = Service(contents)
    sessions = [service.attach(bytes([number]), 0) for number in range(4)]
    owed = set()

    def settle(now):
        service.expire(now)
        for session, _, _ in service.replies:
            owed.remove(session)
        service.replies.clear()

    for step, (number, (code, fields)) in enumerate(schedule):
        session, now = sessions[number], step / 10
        try:
            service.request(session, code, step + 1, list(fields), now)
            owed.add(session)
        except ProtocolError:
            service.detach(session, now)
            owed.discard(session)
            sessions[number] = service.attach(session.name, now)
        settle(now)
    settle(1e6)
    contents.purge(b"")
    assert not owed
    assert contents.memory_used == 0
    assert not (service._key_waits or service._box_waits or service._barriers or service._deadlines)


def test_waits_that_have_ended_leave_no_deadlines_to_wake_for_or_to_keep():
    service = Service(Contents(1 << 20))
    first, reader, writer = (service.attach(name, 0) for name in (b"f", b"r", b"w"))
    service.request(first, Code.GET, 1, [b"5000", b"last"], 0)
    for turn in range(1000):
        service.request(reader, Code.GET, turn, [b"9000", b"%d" % turn], 0)
        service.request(writer, Code.SET, turn, [b"%d" % turn, b""], 0)
    assert service.expire(0) == 5
    assert len(service._deadlines) < 100
    service.request(writer, Code.SET, 1000, [b"last", b""], 0)
    assert service.expire(0) is None


def test_a_lost_session_is_remembered_for_a_time_and_no_longer():
    service = Service(Contents(1 << 20))
    session = service.attach(b"s", 0)
    service.request(session, Code.ADD, 1, [b"n", b"1"], 0)
    service.detach(session, 0)
    assert service.attach(b"s", SESSION_SECONDS - 1) is session
    service.detach(session, 0)
    assert service.attach(b"s", SESSION_SECONDS + 1) is not session


def test_a_box_keeps_its_newest_messages():
    contents = Contents(1 << 30)
    contents.post([(b"box", b"%d" % number) for number in range(limits.BOX_MESSAGES + 5)], 0)
    messages = contents.read(b"box", 0, 0)[1]
    assert (len(messages), messages[0]) == (limits.BOX_MESSAGES, b"5")


def test_only_a_box_that_nobody_reads_is_dropped():
    contents, hour = Contents(1 << 20), limits.BOX_UNREAD_SECONDS
    contents.post([(b"read", b"1"), (b"unread", b"2")], 0)
    contents.read(b"read", 0, hour - 1)
    contents.post([(b"other", b"3")], hour + 1)
    assert [contents.read(box, 0, hour + 2)[1] for box in (b"read", b"unread")] == [[b"1"], []]


def test_a_post_that_does_not_fit_delivers_nothing():
    contents = Contents(1000)
    with pytest.raises(StoreError, match="full"):
        contents.post([(b"a", b"small"), (b"b", bytes(1000))], 0)
    assert contents.read(b"a", 0, 0) == (0, [])
