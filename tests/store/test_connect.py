"""Reaching a store, or being told why not."""

import errno
import socket

import pytest

from dlaunch.store import StoreDenied, StoreUnavailable, connect, pool
from dlaunch.store.housekeeping import addresses
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import Code


@pytest.fixture
def other_server(stack, threads):
    """Starts a server that says each of its lines after hearing something."""

    def start(*lines):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def talk():
            with listener.accept()[0] as connection:
                for line in lines:
                    connection.recv(1024)
                    connection.sendall(line)
                connection.recv(1024)

        threads.submit(talk)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    return start


@pytest.fixture(params=["tcp://", "redis://"])
def scheme(request):
    return request.param


def reason_for(url):
    with pytest.raises(StoreUnavailable) as caught:
        connect(url, token="", timeout=0)
    return caught.value.reason


def test_a_closed_port_is_refused(scheme, closed_port):
    assert reason_for(f"{scheme}127.0.0.1:{closed_port}") == "refused"


def test_an_unknown_name_is_unresolvable(scheme, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert reason_for(f"{scheme}node0") == "unresolvable"


def test_a_host_without_a_route_is_unreachable(scheme, monkeypatch, closed_port):
    monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: errno.EHOSTUNREACH)
    assert reason_for(f"{scheme}127.0.0.1:{closed_port}") == "unreachable"


def test_a_listener_that_says_nothing_is_unreachable(monkeypatch, other_server):
    monkeypatch.setattr(pool, "LEAST_TIMEOUT", 0.1)
    assert reason_for(other_server(b"")) == "unreachable"


def test_a_store_that_starts_late_is_waited_for(monkeypatch, serve, closed_port):
    pause = pool.Pool._pause
    started = []

    def start_after_a_refusal(backend, seconds):
        if seconds and not started:
            started.append(serve(port=closed_port, token="", initial={"k": b"v"}))
        pause(backend, seconds)

    monkeypatch.setattr(pool.Pool, "_pause", start_after_a_refusal)
    with connect(f"localhost:{closed_port}", token="") as store:
        assert store.get("k", timeout=0) == b"v"


def test_ipv6_works(serve):
    assert addresses(serve(host="::1").connect()) == ("::1", "::1")


@pytest.mark.parametrize(
    ("servers", "clients", "text"),
    [("a", "b", "refused the token"), ("a", "", "asks for a token"), ("", "a", "cannot prove")],
)
def test_tokens_that_differ_are_denied_without_retrying(serve, servers, clients, text):
    with pytest.raises(StoreDenied, match=text):
        serve(token=servers).connect(token=clients, timeout=3600)


@pytest.mark.parametrize("backend", ["tcp"], indirect=True)
def test_the_token_never_crosses_the_wire(tcp, proxy):
    tcp.connect(proxy.url).set("visible", b"")
    assert b"visible" in proxy.carried
    assert tcp.token.encode() not in proxy.carried


def test_a_server_that_only_claims_the_token_is_denied(other_server):
    challenge = protocol.greeting() + protocol.encode(Code.CHALLENGE, 0, [bytes(16), bytes(16), b"1"])[0]
    with pytest.raises(StoreDenied, match="could not prove"):
        connect(other_server(challenge, protocol.encode(Code.WELCOME, 0, [bytes(32)])[0]), token="t")


def test_another_version_is_denied_naming_both(other_server):
    with pytest.raises(StoreDenied, match=f"version 99, and this dlaunch version {protocol.VERSION}"):
        connect(other_server(b"dlaunch-store 99\r\n"), token="")


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n", b"-ERR unknown command\r\n", b"\0\1"])
def test_another_kind_of_server_is_said_to_be_one(other_server, answer):
    with pytest.raises(StoreDenied, match="not a dlaunch store"):
        connect(other_server(answer), token="")


def test_a_store_that_stops_is_gone_at_once(tcp, threads):
    waiting = threads.submit(tcp.connect(timeout=3600).get, "k")
    tcp.expect_waiting(1)
    tcp.server.close()
    assert waiting.exception(30).reason == "gone"


def test_a_new_store_on_the_same_port_is_not_taken_for_the_old(tcp, serve):
    store = tcp.connect(timeout=3600)
    tcp.server.close()
    serve(port=tcp.port)
    with pytest.raises(StoreUnavailable, match="another server") as caught:
        store.add("n", 1)
    assert caught.value.reason == "gone"


@pytest.mark.parametrize("backend", ["tcp", "redis"], indirect=True)
def test_retrying_ends_when_the_link_keeps_dropping(backend, proxy):
    store = backend.connect(proxy.url, timeout=0.2)
    proxy.replies_to_lose = 1_000_000
    with pytest.raises(StoreUnavailable) as caught:
        store.add("n", 1)
    assert caught.value.reason == "dropped"
