"""What is particular to Redis: logging in, TLS, expiry, and what it costs the server."""

import concurrent.futures
import signal
import threading
import time

import pytest

from dlaunch.store import StoreDenied, StoreError, StoreTimeout, StoreUnavailable, connect
from dlaunch.store.housekeeping import addresses, purge
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.redis import backend as redis_backend
from support.jobs import eventually
from support.redis import RedisServer, free_port, make_certificate


@pytest.fixture
def start(stack, tmp_path):
    return lambda **options: stack.enter_context(RedisServer(tmp_path, **options))


def refusal(kind, text, url, **options):
    with pytest.raises(kind, match=text) as caught:
        connect(url, **{"timeout": 3600, **options})
    assert "hunter2" not in str(caught.value)
    return caught.value


def blocking_reads(redis):
    count = redis.server.call("INFO", "commandstats").partition(b"cmdstat_xread:calls=")[2]
    return int(count.partition(b",")[0] or 0)


def test_a_password_may_hold_any_character_and_is_not_shown(start):
    server = start(password="hunter2 @:/?#%é")
    with connect(server.url) as store:
        assert store.add("n", 1) == 1
        assert "hunter2" not in repr(store)


def test_a_login_that_fails_is_denied_without_retrying(start, redis):
    place = f"127.0.0.1:{start(password='right').port}"
    refusal(StoreDenied, "asks for a password", f"redis://{place}")
    refusal(StoreDenied, "refused the user or the password", f"redis://:hunter2@{place}")
    refusal(StoreDenied, "refused the user or the password", f"redis://nobody:hunter2@{place}")
    refusal(StoreDenied, "has no password", f"redis://:hunter2@127.0.0.1:{redis.port}")
    refusal(StoreError, "takes no token", redis.url, token="hunter2")


@pytest.mark.parametrize("change", ["-@scripting", "-@write", "resetkeys"])
def test_a_user_with_too_few_rights_is_told_which_it_needs(redis, change):
    redis.server.call("ACL", "SETUSER", "trainer", change)
    error = refusal(StoreDenied, "grant it", f"redis://trainer:hunter2@127.0.0.1:{redis.port}")
    assert all(right in str(error) for right in redis.RIGHTS if right != "resetchannels")


def test_databases_are_apart(redis):
    redis.connect(f"{redis.url}/3").set("k", b"v")
    assert [redis.connect(redis.url + path).delete("k") for path in ("", "?db=3")] == [False, True]
    refusal(StoreError, "no database 99", f"{redis.url}/99")


def test_ipv6_works(redis):
    assert addresses(redis.connect(f"redis://[::1]:{redis.port}")) == ("::1", "::1")


def test_a_server_of_the_wrong_kind_is_named(tcp, redis, start):
    refusal(StoreDenied, "is not Redis", f"redis://127.0.0.1:{tcp.port}")
    refusal(StoreDenied, "not a dlaunch store", f"tcp://127.0.0.1:{redis.port}")
    cluster = start(options=["--cluster-enabled", "yes", "--cluster-port", free_port()])
    refusal(StoreError, "not in cluster mode", cluster.url)


def test_tls_checks_both_sides(start, tmp_path, threads):
    certificate, key = make_certificate(tmp_path)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    server = start(tls=True, password="hunter2", options=files)
    trusting = f"{server.url}?ssl_ca_certs={certificate}"
    proving = f"{trusting}&ssl_certfile={certificate}&ssl_keyfile={key}"
    with connect(proving) as store:
        store.set("k", bytes(1 << 20))
        assert store.get("k") == bytes(1 << 20)
        waiting = threads.submit(store.get, "never")
        eventually(lambda: b"blocked_clients:1" in server.call("INFO", "clients"))
    assert waiting.exception(30).reason == "gone"
    refusal(StoreDenied, "not trusted", server.url)
    refusal(StoreDenied, "not trusted", proving.replace("127.0.0.1", "localhost"))
    refusal(StoreDenied, "ssl_certfile=FILE", trusting)
    refusal(StoreError, "cannot load absent.pem", f"{server.url}?ssl_ca_certs=absent.pem")
    refusal(StoreUnavailable, "speaks only TLS", server.url.replace("rediss", "redis"), timeout=0)
    server.call("CONFIG", "SET", "tls-auth-clients", "no")
    with connect(trusting) as store:
        assert store.delete("k")


def test_a_redis_that_stopped_may_come_back(start, stack, threads):
    server = start(options=["--appendonly", "yes", "--appendfsync", "always"])
    hasty, patient = (stack.enter_context(connect(server.url, timeout=timeout)) for timeout in (0, 60))
    assert hasty.add("n", 1) == 1
    waiting = threads.submit(patient.get, "k")
    eventually(lambda: b"blocked_clients:1" in server.call("INFO", "clients"))
    server.stop()
    with pytest.raises(StoreUnavailable) as caught:
        hasty.add("n", 1)
    assert caught.value.reason == "refused"
    server.start()
    assert hasty.add("n", 1) == 2
    hasty.set("k", b"v")
    assert waiting.result(20) == b"v"


def test_changes_apply_once_while_connections_are_killed(redis, threads):
    store, done = redis.connect(), threading.Event()

    def kill():
        killed = 0
        while killed < 100:
            killed += redis.server.call("CLIENT", "KILL", "USER", "trainer")
            time.sleep(0.005)
        done.set()

    def count(_):
        sums = []
        while not done.is_set():
            sums.append(store.add("n", 1))
        return sums

    killer = threads.submit(kill)
    sums = sorted(total for part in threads.map(count, range(4)) for total in part)
    killer.result()
    assert sums == list(range(1, int(store.get("n")) + 1))


def test_a_change_that_was_overtaken_by_its_repeat_does_nothing(redis):
    store = redis.connect()
    store.set("k", b"first")
    store.set("k", b"second")
    connection = store._backend._pool._idle[0]
    late = (connection._session, connection.sequence - 1, connection._tries - 1, b"dlaunch:value:k", b"first")
    connection.run("set", 60, late, 30)
    assert store.get("k") == b"second"


def test_a_full_redis_says_so_and_still_lets_keys_go(redis):
    store = redis.connect()
    store.set("k", b"v")
    redis.server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match="is full"):
        store.set("more", b"v")
    assert store.delete("k")


def test_keys_live_while_a_client_that_may_need_them_is_open(redis):
    def exists(key):
        return redis.server.call("EXISTS", f"dlaunch:value:{key}")

    url = f"{redis.url}?expiry=2"
    with redis.connect(url) as writer:
        for number in range(600):  # more than one batch
            writer.prefixed("job").prefixed("attempt").set(str(number), b"")
        keeper = redis.connect(url)
        job = keeper.prefixed("job")
        keeper.set("plain", b"")
        writer.prefixed("other").set("k", b"")
    eventually(lambda: not exists("other/k"))
    job.prefixed("attempt").wait(map(str, range(600)), timeout=0)
    assert exists("plain")
    keeper.close()
    eventually(lambda: not redis.server.call("KEYS", "dlaunch:value:*"))


def test_the_index_forgets_keys_that_have_expired(redis):
    store = redis.connect().prefixed("job")
    for number in range(500):
        store.set(str(number), b"")
        redis.server.call("DEL", f"dlaunch:value:job/{number}")
    assert redis.server.call("ZCARD", "dlaunch:index") < 20


def test_purge_costs_only_its_own_keys(redis):
    store = redis.connect()
    redis.server.call("EVAL", "for i = 1, 20000 do redis.call('SET', i, '', 'EX', 600) end", 0)
    for number in range(1200):
        store.prefixed("job").set(str(number), b"")
    before = redis.calls()
    purge(store.prefixed("job"))
    assert redis.calls() - before < 50
    assert redis.server.call("KEYS", "dlaunch:value:*") == []


def test_waits_send_nothing_until_they_are_woken(redis, threads):
    store = redis.connect()
    waits = [(store.get, "k"), (store.barrier, "b", 0, 2), (Mailboxes(store).receive, "box")]
    futures = [threads.submit(*wait) for wait in waits]
    redis.expect_waiting(3)
    assert redis.server.keys_without_expiry() == []
    before = redis.calls()
    assert not concurrent.futures.wait(futures, timeout=0.5).done
    assert redis.calls() - before == 1  # the count's own


def test_a_wait_for_many_keys_is_not_woken_by_each(redis, threads):
    store, keys = redis.connect(), [str(number) for number in range(300)]
    waiting = threads.submit(store.wait, keys)
    for key in keys:
        redis.expect_waiting(1)
        store.set(key, b"")
    waiting.result(30)
    assert blocking_reads(redis) < 40


def test_a_rank_stays_at_a_barrier_over_many_rounds(redis, threads, monkeypatch):
    monkeypatch.setattr(redis_backend, "_ROUND", 0.05)
    store = redis.connect()
    waiting = threads.submit(store.barrier, "b", 0, 2)
    eventually(lambda: blocking_reads(redis) > 3)
    store.barrier("b", 1, 2, timeout=0)
    assert waiting.result(30) is None


def test_a_rank_that_died_at_a_barrier_stops_counting(redis, threads, monkeypatch):
    monkeypatch.setattr(redis_backend, "_ROUND", 0.5)
    monkeypatch.setattr(redis_backend, "_BARRIER_GRACE", 0.1)
    doomed, store = redis.connect(), redis.connect()
    waiting = threads.submit(doomed.barrier, "b", 0, 3)
    redis.expect_waiting(1)
    doomed.close()
    assert waiting.exception(30).reason == "gone"

    def missing():
        with pytest.raises(StoreTimeout) as caught:
            store.barrier("b", 1, 3, timeout=0)
        return caught.value.missing

    eventually(lambda: missing() == [0, 2])


def test_a_rank_that_is_interrupted_leaves_its_barrier(redis, threads, stack):
    store, main = redis.connect(), threading.get_ident()
    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
    threads.submit(lambda: (redis.expect_waiting(1), signal.pthread_kill(main, signal.SIGUSR1)))
    with pytest.raises(KeyboardInterrupt):
        store.barrier("b", 0, 2)
    with pytest.raises(StoreTimeout, match="rank 0 of 2"):
        store.barrier("b", 1, 2, timeout=0)
