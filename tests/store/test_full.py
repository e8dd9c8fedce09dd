"""A full store, the launcher's reserve, and purges of many keys."""

import contextlib
import itertools

import pytest

from dlaunch.store import StoreError, StoreTimeout
from dlaunch.store.housekeeping import connect_with_reserve, purge, purge_batch
from dlaunch.store.mailbox import Mailboxes


@pytest.fixture(params=["tcp", "redis"])
def small(request):
    if request.param == "tcp":
        return request.getfixturevalue("serve")(memory_limit=1 << 20)
    redis = request.getfixturevalue("redis")
    redis.server.call("CONFIG", "SET", "maxmemory", "3mb")
    return redis


def fill(store):
    with pytest.raises(StoreError, match="is full"):
        for number in itertools.count():
            store.set(str(number), bytes(50))


def test_a_full_store_refuses_only_its_users_writes(small, stack):
    user = small.connect()
    fill(user)
    launcher = stack.enter_context(connect_with_reserve(small.url, token=small.token))
    launcher.set("state", bytes(200_000))
    assert launcher.add("count") == 1
    assert launcher.compare_set("lead", None, b"me") == b"me"
    Mailboxes(launcher).post([("box", b"status")])
    assert Mailboxes(launcher).receive("box")[1] == [b"status"]
    with pytest.raises(StoreError, match="is full"):
        user.set("more", b"")
    assert user.compare_set("lead", None, b"you") == b"me"
    user.barrier("alone", 0, 1)
    with pytest.raises(StoreTimeout):
        user.get("absent", timeout=0.01)


def test_keys_that_are_being_purged_make_room_at_once(small):
    store = small.connect()
    store.set("kept", b"v")
    fill(store.prefixed("old"))
    assert purge_batch(store.prefixed("old"))
    store.set("new", bytes(1_000_000 if small.token else 300_000))
    purge(store.prefixed("old"))
    assert (store.get("kept"), store.delete("old/0")) == (b"v", False)


def test_a_purge_leaves_nothing_of_waits_and_barriers_in_redis(redis, threads):
    with redis.connect() as store:
        view = store.prefixed("attempt")
        waits = [threads.submit(view.get, "absent"), threads.submit(view.barrier, "b", 0, 2)]
        redis.expect_waiting(2)
    for wait in waits:
        with contextlib.suppress(StoreError):
            wait.result()
    assert len(redis.server.call("KEYS", "*attempt/*")) >= 4
    purge(redis.connect().prefixed("attempt"))
    assert redis.server.call("KEYS", "*attempt/*") == []
