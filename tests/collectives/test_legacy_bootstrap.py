import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch import DlaunchError, wait_server_ready
from dlaunch.collectives.bootstrap.legacy import LegacyBootstrap, decode_push, encode_push
from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.store.address import split_host_port

SECRET = b"secret"


@pytest.fixture
def endpoints():
    """Three ports held as the agent holds them: bound, not listening."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(3)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]


@pytest.fixture
def ranks(endpoints):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(LegacyBootstrap(endpoints, rank, SECRET))) for rank in range(3)]


def test_wait_server_ready_returns_at_once_when_unified(monkeypatch, endpoints):
    monkeypatch.setenv(UNIFIED_COMM, "1")
    assert wait_server_ready(endpoints, timeout=0) is None


def test_wait_server_ready_lists_only_the_endpoints_not_ready(monkeypatch, endpoints):
    monkeypatch.setenv(UNIFIED_COMM, "0")
    with socket.create_server(split_host_port(endpoints[1])), pytest.raises(TimeoutError) as caught:
        wait_server_ready(endpoints, timeout=0.1)
    assert caught.value.missing == [endpoints[0], endpoints[2]]
    assert f"{endpoints[0]}, {endpoints[2]}" in str(caught.value)


def test_wait_server_ready_keeps_probing(monkeypatch, endpoints):
    monkeypatch.setenv(UNIFIED_COMM, "0")
    with ThreadPoolExecutor() as pool, socket.create_server(split_host_port(endpoints[0])) as early:
        waiting = pool.submit(wait_server_ready, endpoints[:2], timeout=30)
        early.accept()[0].close()
        assert not waiting.done()
        with socket.create_server(split_host_port(endpoints[1])):
            assert waiting.result() is None


@pytest.mark.parametrize("bad", ["127.0.0.1:1", ["127.0.0.1"], [80], None])
def test_bad_endpoints_are_refused(monkeypatch, bad):
    monkeypatch.setenv(UNIFIED_COMM, "0")
    with pytest.raises(DlaunchError, match=r"(?i)host:port"):
        wait_server_ready(bad)


@given(st.text(), st.binary(min_size=1), st.data())
def test_a_push_is_read_only_when_whole_and_signed(name, group_id, data):
    frame = encode_push(SECRET, name, group_id)
    assert decode_push(SECRET, frame) == (name, group_id)
    assert decode_push(SECRET, frame[: data.draw(st.integers(0, len(frame) - 1))]) is None
    with pytest.raises(ValueError, match="signature"):
        decode_push(b"another job", frame)


def test_ids_reach_their_own_groups_past_idle_and_stale_connections(endpoints, ranks):
    first, second = GroupSpec("first", (0, 2), 30), GroupSpec("second", (1, 2), 30)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        for noise in (b"", b"half", encode_push(b"an earlier attempt", "first", b"stale")):
            stack.enter_context(socket.create_connection(split_host_port(endpoints[2]))).sendall(noise)
        early = stack.enter_context(socket.create_connection(split_host_port(endpoints[2])))
        early.sendall(encode_push(SECRET, second.name, b"B"))
        pushing = pool.submit(ranks[0].share, first, b"A")
        assert (ranks[2].share(first, None), ranks[2].share(second, None)) == (b"A", b"B")
        assert pushing.result() == b"A"


def test_a_member_that_listens_but_never_asks_is_named(ranks):
    with pytest.raises(TimeoutError) as caught:
        ranks[0].share(GroupSpec("group", (0, 1, 2), 0.2), b"id")
    assert caught.value.missing == [1, 2]
