"""Redis behind real Sentinels: finding the master, and what a failover may not do to a client."""

import signal
import sys
import threading

import pytest

from dlaunch.store import StoreDenied, StoreError, StoreUnavailable, connect, connection
from dlaunch.store.redis.connection import RedisConnection
from dlaunch.store.redis.failover import MasterConnection
from dlaunch.store.redis.sentinel import read_master
from support.jobs import eventually
from support.redis import PASSWORD, SentinelGroup, free_port, make_certificate
from support.relays import Node

from .test_redis import refusal


@pytest.fixture
def start(stack, tmp_path):
    return lambda *args, **options: stack.enter_context(SentinelGroup(tmp_path, *args, **options))


def test_the_master_is_found_with_any_login_and_mistakes_are_named(start):
    group = start(sentinel_password=PASSWORD)
    plain, first = group.url.partition("?")[0], group.sentinels[0].port
    group.master.call("ACL", "SETUSER", "trainer", "on", ">hunter2", "~dlaunch:*", "+@read", "+@write")
    group.master.call("ACL", "SETUSER", "trainer", "+@scripting", "+time", "+select")
    as_trainer = group.url.replace("://:", "://trainer:")
    refusal(StoreDenied, r"grant it .* \+wait", as_trainer)
    group.master.call("ACL", "SETUSER", "trainer", "+wait")
    urls = [plain, as_trainer, plain.replace("@", f"@127.0.0.1:{free_port()},"), f"{plain}/3"]
    for url, total in zip(urls, [1, 2, 3, 1], strict=True):
        with connect(url) as store:
            assert store.add("n") == total
            assert "hunter2" not in repr(store)
    refusal(StoreDenied, "Sentinel at .* refused the login", f"{plain}?sentinel_password=hunter2x")
    refusal(StoreDenied, "refused the user or the password", group.url.replace(f":{PASSWORD}@", ":hunter2x@"))
    refusal(StoreError, "no master of that name", plain.replace(group.NAME, "other"))
    refusal(StoreError, "not a Sentinel", f"redis+sentinel://:{PASSWORD}@127.0.0.1:{group.master.port}/jobs")
    refusal(StoreError, r"write redis\+sentinel://", f"redis://:{PASSWORD}@127.0.0.1:{first}")
    refusal(StoreUnavailable, "no Sentinel of", f"redis+sentinel://127.0.0.1:{free_port()}/jobs", timeout=0)
    assert group.master.keys_without_expiry() == []


@pytest.mark.parametrize("fault", ["frozen", "deposed"])
def test_no_ticket_is_lost_or_given_twice_and_no_wait_is_left_behind(start, stack, threads, tmp_path, fault):
    """The old master closes no connection. A deposed one even goes on taking writes."""
    group = start(sentinel_password=None, tls=make_certificate(tmp_path) if fault == "frozen" else ())
    clients = [stack.enter_context(connect(group.url)) for _ in range(5)]
    old, tickets, enough = group.master, [], threading.Event()

    def take(store):
        while not enough.is_set():
            tickets.append(store.add("tickets"))

    stack.callback(enough.set)
    waits = [threads.submit(clients[3].get, "late"), threads.submit(clients[4].barrier, "all", 1, 2)]
    takers = [threads.submit(take, store) for store in clients[:3]]
    eventually(lambda: len(tickets) > 100)
    if fault == "frozen":
        old.process.send_signal(signal.SIGSTOP)
    else:
        group.sentinels[0].call("SENTINEL", "FAILOVER", group.NAME)
    group.await_successor(old)
    before = len(tickets)
    eventually(lambda: len(tickets) > before + 100 or any(taker.done() for taker in takers))
    enough.set()
    for taker in takers:
        taker.result(30)
    assert sorted(tickets) == list(range(1, int(clients[0].get("tickets")) + 1))
    clients[0].set("late", b"here")
    clients[0].barrier("all", 0, 2, timeout=20)
    assert [wait.result(20) for wait in waits] == [b"here", None]


@pytest.mark.parametrize("tls", [False, True])
def test_a_write_that_fills_a_frozen_masters_socket_goes_to_its_successor(
    start, stack, threads, tmp_path, monkeypatch, tls
):
    monkeypatch.delitem(connection._TCP_OPTIONS, "TCP_USER_TIMEOUT")  # or the kernel would end the wait, late
    group, value = start(tls=make_certificate(tmp_path) if tls else ()), bytes(range(256)) * (32 << 10)
    rank, old = stack.enter_context(Node(group.url, "")).connect(), group.master
    assert rank.add("n") == 1
    old.process.send_signal(signal.SIGSTOP)
    threads.submit(rank.set, "large", value).result(60)
    assert (rank.get("large") == value, rank.add("n"), group.master is not old) == (True, 2, True)


def test_nothing_is_seen_before_a_replica_has_it_and_a_loss_without_one_is_an_error(start, stack, threads):
    group = start()
    (master, replica), store = group.servers, stack.enter_context(connect(group.url))
    reader = stack.enter_context(connect(group.url))
    rank = stack.enter_context(Node(group.url, "")).connect(timeout=0)  # the wait outlasts its own limit
    assert store.add("n") == rank.add("relayed") == 1
    replica.process.send_signal(signal.SIGSTOP)
    adding, relayed = threads.submit(store.add, "n"), threads.submit(rank.add, "relayed")
    eventually(lambda: master.call("GET", "dlaunch:value:n") == b"2")
    assert reader.get("n") == b"2"
    listed = group.sentinels[0].call("SENTINEL", "REPLICAS", group.NAME)[0]
    assert b"s_down" in listed[listed.index(b"flags") + 1], "the read waited until the replica was out"
    assert adding.result(30) == relayed.result(30) == 2
    master.call("CLIENT", "KILL", "TYPE", "replica")
    assert store.add("n") == 3
    master.stop()
    replica.process.send_signal(signal.SIGCONT)
    with pytest.raises(StoreUnavailable, match="has lost changes that it had confirmed") as caught:
        store.add("n")
    assert caught.value.reason == "gone"
    assert int(replica.call("GET", "dlaunch:value:n")) < 3


def test_a_reply_that_breaks_off_is_asked_for_again_and_an_alarm_ends_a_wait(
    start, stack, threads, monkeypatch
):
    group, value = start(), bytes(32 << 20)  # more than the sockets hold
    for sentinel in group.sentinels:
        sentinel.call("SENTINEL", "SET", group.NAME, "down-after-milliseconds", 60_000)
    store, master = stack.enter_context(connect(group.url)), group.master.process

    def expire(*_):
        raise TimeoutError("the script's own")

    def interrupt(thread):
        eventually(lambda: b"cmd=xread" in group.master.call("CLIENT", "LIST"))
        eventually(lambda: sys._current_frames()[thread].f_code.co_name == "_await")
        signal.pthread_kill(thread, signal.SIGUSR1)

    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, expire))
    threads.submit(interrupt, threading.get_ident())
    with pytest.raises(TimeoutError, match="the script's own"):
        store.get("never", timeout=20)

    def signal_before(method, number):
        real, due, thread = getattr(RedisConnection, method), [number], threading.current_thread()

        def call(connection, timeout):
            if due and isinstance(connection, MasterConnection) and threading.current_thread() is thread:
                master.send_signal(due.pop())
            return real(connection, timeout)

        monkeypatch.setattr(RedisConnection, method, call)
        return due

    store.set("large", value)
    freeze, thaw = signal_before("_read", signal.SIGSTOP), signal_before("open", signal.SIGCONT)
    assert (store.get("large") == value, freeze, thaw) == (True, [], [])


def server(ping=100, **fields):
    usual = {"flags": "master", "ip": "a", "port": "1", "down-after-milliseconds": "5000"}
    usual |= {"master-host": "a", "master-link-status": "ok", "role-reported": "slave"}
    changed = {name.replace("_", "-"): value for name, value in fields.items()}
    return {**usual, "last-ok-ping-reply": str(ping), **changed}


UP, SILENT = server(), server(9000)
BEHIND = server(master_link_status="err")


@pytest.mark.parametrize(
    ("master", "replicas", "peers", "needed"),
    [
        pytest.param(UP, [UP, UP], [UP, UP], 2, id="all well"),
        pytest.param(UP, [UP, SILENT], [UP, SILENT], 1, id="a host is down"),
        pytest.param(UP, [BEHIND], [UP, UP], 0, id="a replica loads"),
        pytest.param(UP, [server(master_host="?")], [UP, UP], 0, id="the old master is not yet demoted"),
        pytest.param(SILENT, [BEHIND], [UP, UP], 1, id="the master is cut off"),
        pytest.param(UP, [{**BEHIND, "role-reported": "master"}], [UP, UP], 1, id="a replica is promoted"),
        pytest.param(UP, [UP, SILENT], [SILENT, SILENT], 2, id="on the smaller side of a partition"),
        pytest.param(server(flags="master,failover_in_progress"), [], [UP, UP], 1, id="in a failover"),
    ],
)
def test_every_replica_that_may_take_over_must_confirm(master, replicas, peers, needed):
    assert read_master(master, replicas, peers).replicas == needed
