"""The listener and the prober over real sockets: on loopback, and between pretend hosts."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time

import pytest

from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.health.findings import Link
from dlaunch.launcher.health.links import wire
from dlaunch.launcher.health.links.endpoints import parse_endpoints, probe_endpoints
from dlaunch.launcher.health.links.listener import Listener
from dlaunch.launcher.health.links.prober import probe, probe_round
from dlaunch.launcher.health.links.schedule import Round
from support import needs
from support.hosts import Cluster
from support.programs import program

LONG_TIMEOUT = 30


@pytest.fixture
def listener():
    with Listener("secret") as listener:
        yield listener


def reach(port, secret="secret", timeout=LONG_TIMEOUT):
    return probe("a", "b", ("127.0.0.1", port), secret, bandwidth=False, timeout=timeout)


def dial(listener):
    return socket.create_connection(("127.0.0.1", listener.port), LONG_TIMEOUT)


def rest_of(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while part := connection.recv(4096):
            data += part
    return data


def nonce_of(connection):
    greeting = wire.receive(connection, len(wire.GREETING) + wire.NONCE_SIZE, time.monotonic() + LONG_TIMEOUT)
    return greeting[-wire.NONCE_SIZE :]


def test_a_probe_measures_latency_bandwidth_and_the_clock():
    with Listener("secret", clock=lambda: time.time() + 100) as listener:
        link = probe("a", "b", ("127.0.0.1", listener.port), "secret", timeout=LONG_TIMEOUT)
    assert link.state == "ok" and link.latency > 0 and link.bandwidth > 0
    assert link.clock_offset == pytest.approx(100, abs=link.clock_error + 1e-3)


def test_a_host_runs_only_its_own_probes_of_a_round(listener, closed_port):
    listeners = {"b": ("127.0.0.1", listener.port), "c": ("127.0.0.1", closed_port)}
    round_ = Round([("a", "b"), ("b", "a"), ("a", "c")], bandwidth=False)
    links = probe_round(round_, "a", listeners, "secret", LONG_TIMEOUT)
    assert [(link.target, link.state, link.fault, link.bandwidth) for link in links] == [
        ("b", "ok", None, None),
        ("c", "broken", "refused", None),
    ]


def test_a_peer_without_the_secret_is_not_served(listener):
    assert reach(listener.port, "another").fault == "stranger"
    with dial(listener) as connection:
        nonce_of(connection)
        connection.sendall(wire.PING * 100)
        assert rest_of(connection) == b""


def test_stray_connections_harm_nothing(listener):
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(200):
            idle.append(stack.enter_context(dial(listener)))
            nonce_of(idle[-1])
        for words in (b"", b"\0", b"GET / HTTP/1.1\r\n\r\n", bytes(5000)):
            with dial(listener) as connection:
                connection.sendall(words)
        assert reach(listener.port).state == "ok"
        assert rest_of(idle[0]) == b""


def test_a_talk_is_bounded(listener):
    with dial(listener) as connection:
        for byte in wire.proof("secret", nonce_of(connection)):
            connection.sendall(bytes([byte]))
        connection.sendall(wire.PING * 1000)
        assert len(rest_of(connection)) <= 1 + (wire.MOST_PINGS + 1) * wire.TIME.size


def test_a_closed_listener_frees_its_port(listener):
    listener.close()
    assert reach(listener.port).fault == "refused"


def test_a_frozen_listener_is_told_from_another_service():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.sendall(b"220 a mail server, at your service\r\n")

        thread = threading.Thread(target=answer)
        thread.start()
        assert reach(server.getsockname()[1]).fault == "stranger"
        thread.join()
        assert reach(server.getsockname()[1], timeout=0.2).fault == "stalled"


def test_each_fault_of_a_real_network_is_named(tmp_path):
    tc = needs.program("tc")
    with Cluster(2, tmp_path) as cluster:
        near, far = cluster.hosts

        def start(host, script):
            command = [*host.wrap, sys.executable, program(script)]
            return cluster.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )

        prober, port = start(near, "health/probe.py"), int(start(far, "health/listen.py").stdout.readline())

        def measure(address=far.address, timeout=LONG_TIMEOUT):
            print(json.dumps([[address, port], timeout]), file=prober.stdin, flush=True)
            return Link(**json.loads(prober.stdout.readline()))

        assert [measure().state, measure(far.address6).state] == ["ok", "ok"]
        assert measure("unlisted").fault == "unresolved"
        near.sh("ip route add unreachable 10.77.0.99")
        assert measure("10.77.0.99").fault == "no-route"
        for rule, timeout, fault in [
            (f"tcp dport {port} reject with tcp reset", LONG_TIMEOUT, "refused"),
            (f"tcp dport {port} drop", 0.2, "silent"),
            ("meta length gt 1000 drop", 1.5, "large-packets"),
        ]:
            cluster.filter(far, rule)
            assert measure(timeout=timeout).fault == fault
            far.sh("nft flush ruleset")

        near.sh(f"{tc} qdisc add dev {near.interface} root tbf rate 1mbit burst 4k latency 200ms")
        throttled = measure()
        assert throttled.state == "ok" and throttled.bandwidth < 250_000


def test_endpoints_are_reachable_or_say_why_not(closed_port):
    with socket.create_server(("127.0.0.1", 0)) as server:
        up, down = f"localhost:{server.getsockname()[1]}", f"127.0.0.1:{closed_port}"
        findings = probe_endpoints(parse_endpoints(f"{up}, {down},{up},a..b:1"), LONG_TIMEOUT)
    assert (findings.hosts, findings.bad_nodes) == ([up, down, "a..b:1"], [down, "a..b:1"])
    working, refused, unresolved = findings.checks
    assert working.status == "ok" and "connected in" in working.detail
    assert "refused" in refused.detail and str(closed_port) in refused.fix
    assert "does not resolve" in unresolved.detail


def test_an_ipv6_endpoint_goes_in_brackets():
    assert parse_endpoints("[::1]:80,db:5432") == [("::1", 80), ("db", 5432)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" , ", "no endpoint"),
        ("db", "no port"),
        ("::1:80", "brackets"),
        ("db:0", "port 0"),
        ("db:x", "number"),
    ],
)
def test_a_bad_endpoint_is_a_usage_error(text, words):
    with pytest.raises(RequestError, match=f"--endpoints.*{words}"):
        parse_endpoints(text)
