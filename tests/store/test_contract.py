"""What every backend must do, also through a node's relay."""

import itertools
import os
import pickle
import signal
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.store import StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.housekeeping import addresses, purge
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.torch_keys import TorchKeys

KEYS = st.sampled_from(["", "a", "a/b", "é", "\udcff", "*"])
VALUES = st.sampled_from([b"", b"1", b"-7", b"x", b"\0\xff"])
STEPS = st.tuples(st.sampled_from(["set", "add", "swap", "delete"]), KEYS, VALUES, st.none() | VALUES)
views = itertools.count()
# Boxes and purges are the launcher's, which has its own connection.
DIRECTLY = pytest.mark.parametrize("backend", ["tcp", "redis"], indirect=True)


@given(steps=st.lists(STEPS, max_size=20))
def test_the_store_behaves_as_a_dict(store, steps):
    store, model = store.prefixed(str(next(views))), {}
    for operation, key, value, expected in steps:
        if operation == "set":
            store.set(key, value)
            model[key] = value
        elif operation == "delete":
            assert store.delete(key) is (model.pop(key, None) is not None)
        elif operation == "swap":
            if model.get(key) == expected:
                model[key] = value
            assert store.compare_set(key, expected, value) == model.get(key)
        elif model.get(key, b"0").lstrip(b"-").isdigit():
            model[key] = b"%d" % (int(model.get(key, b"0")) + 3)
            assert store.add(key, 3) == int(model[key])
        else:
            with pytest.raises(StoreError, match="not an integer"):
                store.add(key, 3)
        assert store.multi_get(model, timeout=0) == list(model.values())


@pytest.mark.parametrize(
    "create", [lambda s: s.set("k", b"1"), lambda s: s.add("k", 1), lambda s: s.compare_set("k", None, b"1")]
)
def test_whatever_creates_a_key_wakes_a_thread_of_the_same_store(backend, store, threads, create):
    waiting = [threads.submit(store.get, "k") for _ in range(3)]
    backend.expect_waiting(3)
    create(store)
    assert [future.result() for future in waiting] == [b"1"] * 3


def test_a_wait_ends_only_when_all_its_keys_exist_at_once(backend, store, threads):
    waiting = threads.submit(store.multi_get, ["a", "b", "a"])
    backend.expect_waiting(1)
    store.set("a", b"early")
    store.delete("a")
    store.set("b", b"2")
    store.set("a", b"1")
    assert waiting.result() == [b"1", b"2", b"1"]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_names_the_missing_keys_as_the_caller_wrote_them(store, timeout):
    view = store.prefixed("job")
    view.set("here", b"")
    for wait in (view.wait, view.multi_get):
        with pytest.raises(StoreTimeout, match=r"keys 'x', 'y'$") as caught:
            wait(["x", "here", "y", "x"], timeout=timeout)
        assert caught.value.missing == ["x", "y"]
    with pytest.raises(TimeoutError, match=r"key 'x'$"):
        view.get("x", timeout=timeout)


def test_a_long_list_of_missing_keys_is_cut_in_the_message_only(store):
    keys = [str(number) for number in range(1000)]
    with pytest.raises(StoreTimeout, match="'15' and 984 more") as caught:
        store.wait(keys, timeout=0)
    assert pickle.loads(pickle.dumps(caught.value)).missing == keys


def test_concurrent_changes_are_atomic(store, threads):
    assert sorted(threads.map(lambda _: store.add("n", 1), range(200))) == list(range(1, 201))
    assert len(set(threads.map(lambda n: store.compare_set("winner", None, b"%d" % n), range(32)))) == 1


def test_a_barrier_lets_nobody_through_early_however_often_it_is_used(store, threads):
    def member(rank):
        for turn in range(20):
            store.add(f"arrived{turn}", 1)
            store.barrier("b", rank, 6)
            assert store.get(f"arrived{turn}") == b"6"

    list(threads.map(member, range(6)))


def test_a_barrier_timeout_names_only_the_ranks_that_never_came(backend, store, threads):
    threads.submit(store.barrier, "b", 3, 5)
    backend.expect_waiting(1)
    with pytest.raises(StoreTimeout, match="ranks 0, 2, 4 of 5"):
        store.barrier("b", 1, 5, timeout=0)
    with pytest.raises(StoreTimeout) as caught:
        store.barrier("b", 2, 5, timeout=0.05)
    assert caught.value.missing == [0, 4]


def test_a_rank_that_timed_out_does_not_count_as_present(store):
    for rank in (0, 1):
        with pytest.raises(StoreTimeout, match=f"rank {1 - rank} of 2"):
            store.barrier("b", rank, 2, timeout=0)


def test_a_barrier_refuses_a_rank_twice_and_another_size(backend, store, threads):
    first = threads.submit(store.barrier, "b", 0, 2)
    backend.expect_waiting(1)
    with pytest.raises(StoreError, match="two callers claim to be rank 0"):
        store.barrier("b", 0, 2)
    with pytest.raises(StoreError, match="size 3, others 2"):
        store.barrier("b", 1, 3)
    store.barrier("b", 1, 2)
    first.result()


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda s: s.set("k", "text"), "encode"),
        (lambda s: s.set("k", 5), "must be bytes, not int"),
        (lambda s: s.get(b"k"), "must be a str"),
        (lambda s: s.set("é" * 513, b""), "1 KiB"),
        (lambda s: s.set("k", bytes((64 << 20) + 1)), "64 MiB"),
        (lambda s: s.prefixed("p" * 600).prefixed("p" * 600), "prefixes"),
        (lambda s: s.wait("key"), "list of keys"),
        (lambda s: s.get("k", timeout=None), "number of seconds"),
        (lambda s: s.get("k", timeout=-1), "number of seconds"),
        (lambda s: s.get("k", timeout=float("nan")), "number of seconds"),
        (lambda s: s.add("k", 1.5), "must be an int"),
        (lambda s: s.add("k", 1 << 63), "64 bits"),
        (lambda s: [s.add("k", 1 << 62) for _ in range(2)], "64 bits"),
        (lambda s: s.barrier("b", 2, 2), "from 0 to 1"),
        (lambda s: s.barrier("b", 0, 0), "size must be"),
    ],
)
def test_misuse_is_refused_by_name_and_the_store_goes_on(store, misuse, text):
    with pytest.raises(StoreError, match=text):
        misuse(store)
    assert store.add("still", 1) == 1


def test_the_largest_key_and_value_fit_under_a_prefix(store):
    view, key, value = store.prefixed("p" * 1000), "k" * 1024, os.urandom(1 << 20) * 64
    view.set(key, value)
    assert view.compare_set(key, value, value[::-1]) is not None
    assert (view.get(key, timeout=float("inf")) == value[::-1]) is True


@DIRECTLY
def test_purge_removes_keys_and_boxes_under_its_prefix_alone(store):
    job, other = store.prefixed("job"), store.prefixed("job2")
    for view in (job, other):
        view.prefixed("inner").set("k", b"v")
        Mailboxes(view).post([("box", b"m")])
    purge(job)
    assert [store.delete("job/inner/k"), store.delete("job2/inner/k")] == [False, True]
    assert [Mailboxes(view).receive("box", timeout=0)[1] for view in (job, other)] == [[], [b"m"]]


@DIRECTLY
def test_a_box_repeats_its_messages_until_the_cursor_has_passed_them(backend, store, threads):
    boxes = Mailboxes(store)
    waiting = threads.submit(boxes.receive, "a")
    backend.expect_waiting(1)
    boxes.post([("a", b"1"), ("b", b"other"), ("a", b"")])
    cursor, messages = waiting.result()
    assert messages == [b"1", b""]
    assert boxes.receive("a", "", 0) == (cursor, messages)
    assert boxes.receive("a", cursor, 0.01) == (cursor, [])
    boxes.post([("a", b"3")])
    assert boxes.receive("a", cursor, 0)[1] == boxes.receive("a", "", 0)[1] == [b"3"]
    assert boxes.receive("b", "", 0)[1] == [b"other"]


def test_the_addresses_are_the_two_ends_of_the_connection(store):
    assert addresses(store) == ("127.0.0.1", "127.0.0.1")


def test_close_wakes_a_waiting_thread_and_ends_every_view(backend, store, threads):
    view = store.prefixed("p")
    waiting = threads.submit(view.get, "never")
    backend.expect_waiting(1)
    store.close()
    assert isinstance(waiting.exception(), StoreUnavailable)
    with pytest.raises(StoreUnavailable, match="closed"):
        view.set("k", b"")


def test_parent_and_child_both_use_a_store_after_a_fork(store):
    store.set("warm", b"")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the server's thread is in this process
        child = os.fork()
    status = 1
    try:
        for _ in range(200):
            store.add("n", 1)
        store.barrier("done", int(child == 0), 2, timeout=30)
        if child == 0:
            store.close()
        status = 0
    finally:
        if child == 0:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert store.get("n") == b"400"


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_wait_does_not_answer_the_next_request(backend, store, threads, stack, interruption):
    def interrupt(*_):
        raise interruption("from the handler")

    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
    threads.submit(lambda: (backend.expect_waiting(1), os.kill(os.getpid(), signal.SIGUSR1)))
    with pytest.raises(interruption, match="from the handler"):
        store.get("late")
    backend.connect().set("late", b"stale")
    assert store.add("n", 5) == 5


def test_a_change_whose_reply_was_lost_is_applied_once(backend, store, proxy):
    flaky = backend.connect(proxy.url)
    flaky.delete("a relay connects in the background")

    def losing_the_reply(operation, *args):
        proxy.replies_to_lose = 1
        result = operation(*args)
        assert proxy.replies_to_lose == 0
        return result

    assert losing_the_reply(flaky.add, "n", 1) == 1
    assert losing_the_reply(flaky.compare_set, "n", b"1", b"2") == b"2"
    assert losing_the_reply(flaky.delete, "n") is True
    if hasattr(backend, "served"):
        return
    losing_the_reply(Mailboxes(flaky).post, [("box", b"once")])
    assert losing_the_reply(Mailboxes(flaky).receive, "box", "", 0)[1] == [b"once"]


def test_a_barrier_whose_release_was_lost_is_not_entered_again(backend, store, proxy, threads):
    waiting = threads.submit(backend.connect(proxy.url).barrier, "b", 0, 2)
    backend.expect_waiting(1)
    proxy.replies_to_lose = 1
    store.barrier("b", 1, 2)
    waiting.result(30)
    assert proxy.replies_to_lose == 0


def test_waits_outlast_a_cut_connection(backend, store, proxy, threads):
    flaky = backend.connect(proxy.url)
    value, barrier = threads.submit(flaky.get, "k"), threads.submit(flaky.barrier, "b", 0, 2)
    backend.expect_waiting(2)
    proxy.cut()
    store.set("k", b"v")
    store.barrier("b", 1, 2)
    assert (value.result(), barrier.result()) == (b"v", None)


@pytest.mark.slow
def test_a_link_that_falls_silent_is_noticed(backend, proxy):
    flaky = backend.connect(proxy.url, timeout=0)
    proxy.silent = True
    with pytest.raises(StoreUnavailable, match="has not answered") as caught:
        flaky.get("k", timeout=0.1)
    assert caught.value.reason == "unreachable"


def test_appends_are_atomic_and_a_prefix_lists_only_its_own_values(store, threads, monkeypatch):
    keys = TorchKeys(store.prefixed("mine"))
    TorchKeys(store.prefixed("mine2")).set(b"other", b"")
    names = [b"%d" % number for number in range(520)]  # more than one of Redis's batches
    for name in names:
        keys.set(name, b"")
    with pytest.raises(StoreTimeout):
        keys.await_values([b"awaited"], 0.01)
    list(threads.map(lambda _: keys.append(b"log", b"x"), range(40)))
    assert keys.peek(b"log") == b"x" * 40
    assert sorted(keys.list_keys()) == sorted([*names, b"log"])
    monkeypatch.setattr("dlaunch.store.limits.VALUE_BYTES", 50)
    with pytest.raises(StoreError, match="would pass the limit"):
        keys.append(b"log", bytes(11))


def test_each_item_of_a_queue_is_popped_once(store, threads):
    keys, items = TorchKeys(store.prefixed("mine")), [b"%d" % number for number in range(24)]
    popped = [threads.submit(keys.await_item, b"queue", 60) for _ in items]
    list(threads.map(lambda item: keys.queue_push(b"queue", item), items))
    assert sorted(each.result() for each in popped) == sorted(items)
    assert (keys.queue_len(b"queue"), keys.queue_pop(b"queue")) == (0, None)
