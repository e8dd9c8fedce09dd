"""One client, however it behaves, harms no other."""

import contextlib
import os
import select
import socket
import sys

import psutil
import pytest

from dlaunch.store import StoreError, StoreTimeout, connect
from dlaunch.store.tcp import clients, protocol, server
from dlaunch.store.tcp.protocol import Code
from support.jobs import Job, eventually
from support.programs import program

OVERSIZED = (1 << 40).to_bytes(8, "big") + bytes(9)


def frame(code, *fields):
    return b"".join(protocol.encode(code, 1, fields))


def admitted_socket(tcp):
    connection = tcp.connect()._backend._pool._idle[0].socket
    connection.settimeout(30)
    return connection


def expect_hang_up(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass


@pytest.fixture
def lone_server():
    """A server with few descriptors, in a process of its own."""
    with Job(program("store/serve_with_few_descriptors.py"), command=[sys.executable]) as job:
        job.expect("\n")
        yield psutil.Process(job.process.pid), int(job.stdout)
        assert job.process.poll() is None, job.output


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"dlaunch-store 99\r\n",
        protocol.greeting() + OVERSIZED,
        protocol.greeting() + frame(Code.SET, b"k", bytes(1000))[:17],
        protocol.greeting() + frame(Code.SET, b"k", b"v"),
        protocol.greeting() + frame(Code.PROOF),
        protocol.greeting()
        + frame(Code.PROOF, bytes(16), bytes(16), bytes(32))
        + frame(Code.SET, b"k", b"v"),
    ],
    ids=["http", "version", "huge", "large", "no proof", "empty proof", "wrong proof"],
)
def test_a_client_without_the_token_is_dropped_having_changed_nothing(tcp, monkeypatch, data):
    monkeypatch.setattr(clients, "HANDSHAKE_SECONDS", 3600)
    store, stranger = tcp.connect(), tcp.dial()
    stranger.sendall(data)
    expect_hang_up(stranger)
    assert store.delete("k") is False


@pytest.mark.parametrize(
    "data",
    [
        OVERSIZED,
        frame(200),
        frame(Code.SET, b"k"),
        frame(Code.ADD, b"k", b"many"),
        frame(Code.GET, b"soon", b"k"),
        frame(Code.GET, b"9" * 400, b"k"),
        frame(Code.BARRIER, b"0", b"b", b"5", b"2"),
        frame(Code.POST, b"box"),
        frame(Code.GET, b"9000", b"k") * 2,
    ],
)
def test_a_malformed_request_ends_only_its_own_connection(tcp, data):
    store, broken = tcp.connect(), admitted_socket(tcp)
    broken.sendall(data)
    expect_hang_up(broken)
    assert store.add("k", 1) == 1
    tcp.expect_waiting(0)


def test_half_frames_and_unread_replies_hold_up_nobody(tcp):
    store = tcp.connect()
    store.set("large", bytes(32 << 20))
    admitted_socket(tcp).sendall(frame(Code.SET, b"k", b"value")[:-2])
    tcp.dial().sendall(b"dlaunch-")
    for _ in range(8):
        slow = admitted_socket(tcp)
        slow.sendall(frame(Code.GET, b"0", b"large"))
        slow.recv(1)
    assert store.compare_set("k", None, b"ours") == b"ours"


def test_the_handshake_has_a_deadline_and_an_admitted_client_none(tcp, monkeypatch):
    admitted = admitted_socket(tcp)
    monkeypatch.setattr(clients, "HANDSHAKE_SECONDS", 0.05)
    expect_hang_up(tcp.dial())
    admitted.sendall(frame(Code.SET, b"k", b"v"))
    assert admitted.recv(64) == frame(Code.OK)


def test_a_full_store_refuses_until_something_is_deleted(serve):
    store = serve(memory_limit=1 << 20).connect()
    store.set("a", bytes(600_000))
    store.set("a", bytes(700_000))
    with pytest.raises(StoreError, match=r"store is full.*1 MiB"):
        store.set("b", bytes(600_000))
    store.delete("a")
    assert store.compare_set("b", None, bytes(600_000)) == bytes(600_000)


@pytest.mark.parametrize("has_epoll", [True, False])
def test_replies_of_every_size_and_timeouts_of_every_length_work_with_either_poll(
    serve, monkeypatch, has_epoll
):
    if not has_epoll:
        monkeypatch.delattr(select, "epoll", raising=False)
    store = serve().connect()
    for size in (*range(420, 436), 65_535, 65_536, 8 << 20):
        store.set("k", value := os.urandom(size))
        assert store.get("k") == store.get("k", timeout=float("inf")) == value
    with pytest.raises(StoreTimeout):
        store.get("absent", timeout=0.05)


def test_a_lingering_server_serves_until_its_last_client_leaves(tcp, threads):
    store = tcp.connect()
    tcp.dial()
    closing = threads.submit(tcp.server.close, linger=3600)
    eventually(lambda: tcp.server._close_by)
    assert store.add("n", 1) == 1
    assert not closing.done()
    store.close()
    closing.result(30)


def test_lingering_has_a_deadline(tcp):
    tcp.connect()
    tcp.server.close(linger=0.05)
    with pytest.raises(ConnectionRefusedError):
        tcp.dial()


def test_a_server_that_never_started_gives_back_its_descriptors():
    before = set(os.listdir("/proc/self/fd"))
    server.StoreServer(socket.create_server(("127.0.0.1", 0)), "").close()
    assert set(os.listdir("/proc/self/fd")) <= before


def test_idle_strangers_that_use_up_the_descriptors_lock_nobody_out(lone_server, stack):
    process, port = lone_server
    early = stack.enter_context(connect(f"127.0.0.1:{port}", token="t"))
    for _ in range(50):
        stack.enter_context(socket.create_connection(("127.0.0.1", port)))
    eventually(lambda: process.num_fds() == 40)
    assert early.add("n", 1) == 1
    with connect(f"127.0.0.1:{port}", token="t") as late:
        assert late.add("n", 1) == 2


def test_an_idle_server_is_never_woken(lone_server, stack, threads):
    process, port = lone_server
    store = stack.enter_context(connect(f"127.0.0.1:{port}", token="t"))
    waiting = threads.submit(store.get, "k")

    def sleeps_through_a_second():
        before = process.num_ctx_switches()
        with pytest.raises(psutil.TimeoutExpired):
            process.wait(1.1)
        return process.num_ctx_switches() == before

    eventually(sleeps_through_a_second)
    store.set("k", b"v")
    assert waiting.result() == b"v"
