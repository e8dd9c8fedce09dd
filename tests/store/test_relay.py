"""What a relay adds to the contract: the store sees nodes, and the ranks see no difference."""

import asyncio
import contextlib
import random
import socket
import struct

import pytest

from dlaunch.launcher.torch_store import protocol as torch_protocol
from dlaunch.launcher.torch_store.session import Keyspace, Session
from dlaunch.store import StoreDenied, StoreError, StoreTimeout, StoreUnavailable, connect
from dlaunch.store.redis import backend as redis_backend
from dlaunch.store.relay import barriers, batching
from dlaunch.store.relay.client import connect_through
from dlaunch.store.relay.view import RelayView
from dlaunch.store.store import among
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import Code
from dlaunch.store.torch_keys import AsyncTorchKeys, TorchKeys
from support.jobs import eventually
from support.proxy import Proxy
from support.relays import Node


@pytest.fixture(params=["tcp", "redis"])
def served(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def patient(monkeypatch):
    """So that counts do not depend on the machine's load."""
    for name in ("PATIENCE", "_MOST_SAVINGS"):
        monkeypatch.setattr(batching, name, 20)
    monkeypatch.setattr(barriers, "REPORT_SECONDS", 20)


def node_of(served, ranks, world_size):
    """It has `link`, its way to the store, and `stores`, by rank."""
    link = served.stack.enter_context(contextlib.closing(Proxy(served.port)))
    node = served.stack.enter_context(Node(served.login(link.url), served.token, ranks, world_size))
    node.link, node.stores = link, {rank: node.connect(rank) for rank in ranks}
    node.stores[ranks[0]].delete("connected")
    return node


def test_a_node_of_16_sends_at_most_twice_the_packets_of_a_node_of_2(served, threads, patient):
    nodes = root, large, small = [
        node_of(served, ranks, 19) for ranks in (range(1), range(1, 17), range(17, 19))
    ]
    stores = root.stores | large.stores | small.stores

    def play(rank):
        for turn in range(20):
            if rank == 0:
                stores[0].set(f"id{turn}", b"%d" % turn)
            assert stores[rank].get(f"id{turn}", 30) == b"%d" % turn
            stores[rank].barrier("met", rank, 19, 30)

    list(threads.map(play, stores))
    assert large.link.packets <= 2 * small.link.packets
    assert max(node.link.connections for node in nodes) <= (1 if served.token else 3)


def test_waits_for_one_key_are_one_and_waits_for_many_take_no_more_connections(served, threads):
    node = node_of(served, range(8), 8)
    own = [threads.submit(store.get, f"own{rank}") for rank, store in node.stores.items()]
    shared = [threads.submit(store.wait, ["late"]) for store in node.stores.values()]
    eventually(lambda: node.waiting() == 16)
    assert node.ask(lambda relay: len(relay._reads._sent)) == 9
    writer = served.connect()
    for key in ("late", *(f"own{rank}" for rank in range(8))):
        writer.set(key, key.encode())
    assert [each.result(30) for each in own + shared] == [b"own%d" % rank for rank in range(8)] + [None] * 8
    assert node.link.connections <= (1 if served.token else 3)


@pytest.mark.parametrize("had_to_wait", [False, True])
def test_a_read_does_not_share_a_reply_that_left_the_store_before_it_began(served, threads, had_to_wait):
    node, writer = node_of(served, range(2), 2), served.connect()
    if not had_to_wait:
        writer.set("k", b"stale")
        node.link.passes_replies.clear()
    first = threads.submit(node.stores[0].get, "k")
    if had_to_wait:
        served.expect_waiting(1)
        node.link.passes_replies.clear()
        writer.set("k", b"stale")
    eventually(lambda: b"stale" in node.link.carried or (had_to_wait and not served.token))
    writer.set("k", b"fresh")
    second = threads.submit(node.stores[1].get, "k")
    eventually(lambda: node.waiting() == 2)
    node.link.passes_replies.set()
    assert first.result(30) in (b"stale", b"fresh")
    assert second.result(30) == b"fresh"


def test_no_rank_reads_less_than_a_sum_that_was_already_returned(served, threads):
    stores, returned = node_of(served, range(4), 6).stores | node_of(served, range(4, 6), 6).stores, [0]

    def play(store):
        sums = []
        for _ in range(40):
            sums.append(total := store.add("n", 1))
            returned.append(total)
            least = max(returned)
            assert int(store.get("n")) >= least
        return sums

    assert sorted(each for sums in threads.map(play, stores.values()) for each in sums) == [*range(1, 241)]


def test_barriers_and_additions_stay_exact_through_cuts_and_timeouts(served, threads, monkeypatch):
    monkeypatch.setattr(barriers, "REPORT_SECONDS", 0.004)
    monkeypatch.setattr(barriers, "ROLL_CALL_SECONDS", 0.005)
    nodes = [node_of(served, ranks, 6) for ranks in (range(3), range(3, 6))]

    def play(rank):
        node, chance = nodes[rank // 3], random.Random(rank)
        store = node.stores[rank]
        for turn in range(50):
            if chance.random() < 0.1:
                node.link.cut()
            store.add(f"came{turn}")
            try:
                store.barrier("b", rank, 6, chance.choice([0, 0.002, 30]))
            except StoreTimeout:
                store.barrier("b", rank, 6, 30)
            assert store.get(f"came{turn}") == b"6"

    list(threads.map(play, range(6)))


def test_additions_that_go_together_are_refused_one_by_one(served, threads, patient):
    stores = node_of(served, range(4), 4).stores
    stores[0].set("n", b"%d" % ((1 << 63) - 3))
    tries = [threads.submit(store.add, "n", 1) for store in stores.values()]
    assert sorted(each.result() for each in tries if not each.exception(60)) == [(1 << 63) - 2, (1 << 63) - 1]


def test_a_timeout_names_no_rank_that_waits_for_its_nodes_other_ranks(served, threads, monkeypatch):
    monkeypatch.setattr(barriers, "_LONGEST_HOLD", 60)
    monkeypatch.setattr(barriers, "ROLL_CALL_SECONDS", 1.5)
    here, there = node_of(served, range(2), 6), node_of(served, range(2, 6), 6)
    waiting = [threads.submit(there.stores[2].barrier, "b", 2, 6)]
    eventually(lambda: there.waiting() == 1)
    waiting += [threads.submit(there.stores[rank].barrier, "b", rank, 6) for rank in (3, 5)]
    eventually(lambda: there.at_barriers() == 3)
    assert there.waiting() == 1
    with pytest.raises(StoreTimeout, match="ranks 1, 4 of 6"):
        here.stores[0].barrier("b", 0, 6, timeout=0)
    stores = here.stores | there.stores
    waiting += [threads.submit(stores[rank].barrier, "b", rank, 6) for rank in (0, 1, 4)]
    assert [each.result(30) for each in waiting] == [None] * 6


def test_a_rank_leaves_its_nodes_party_alone_when_its_time_is_up_or_it_hangs_up(served, threads, patient):
    node, other = node_of(served, range(3), 4), served.connect()
    stays, hangs_up = (threads.submit(node.stores[rank].barrier, "b", rank, 4) for rank in (0, 1))
    eventually(lambda: node.at_barriers() == 2)
    with pytest.raises(StoreTimeout, match="rank 3 of 4"):
        node.stores[2].barrier("b", 2, 4, timeout=0.01)
    node.stores[1].close()
    assert isinstance(hangs_up.exception(30), StoreUnavailable)
    eventually(lambda: node.at_barriers() == 1)
    with pytest.raises(StoreTimeout, match="ranks 1, 2 of 4"):
        other.barrier("b", 3, 4, timeout=0)
    node.link.cut()
    list(threads.map(lambda rank: other.barrier("b", rank, 4, 30), (1, 2, 3)))
    stays.result(30)


def test_only_the_rank_that_another_node_has_claimed_is_refused(served, threads, patient):
    node, other = node_of(served, range(2), 3), served.connect()
    claimed = threads.submit(other.barrier, "b", 1, 3)
    served.expect_waiting(1)
    fine, refused = (threads.submit(node.stores[rank].barrier, "b", rank, 3) for rank in (0, 1))
    assert "two callers claim to be rank 1" in str(refused.exception(30))
    other.barrier("b", 2, 3, 30)
    assert [fine.result(30), claimed.result(30)] == [None, None]


def test_a_groups_ranks_on_a_node_enter_as_one_while_its_others_are_elsewhere(tcp, threads, patient):
    node, members = node_of(tcp, range(8), 16), (6, 12, 1, 3)
    before = node.link.packets
    waiting = [
        threads.submit(among(node.stores[rank], members).barrier, "b", members.index(rank), 4)
        for rank in (1, 3, 6)
    ]
    tcp.connect().barrier("b", 1, 4, 10)
    assert [each.result(30) for each in waiting] == [None] * 3
    assert node.link.packets == before + 1


def test_a_change_takes_effect_once_when_the_ranks_own_connection_is_lost(served, stack, threads):
    node = node_of(served, range(1), 1)
    to_relay = stack.enter_context(contextlib.closing(Proxy(node.relay.port)))
    access = node.access()._replace(port=int(to_relay.url.rpartition(":")[2]))
    store = stack.enter_context(connect_through(access, node.relay.token, node.url, ""))
    to_relay.replies_to_lose = 1
    assert store.add("n", 1) == 1
    node.link.passes_replies.clear()  # this time the relay itself does not know the outcome yet
    adding = threads.submit(store.add, "n", 1)
    eventually(lambda: served.connect().get("n") == b"2")
    to_relay.cut()
    eventually(lambda: to_relay.connections == 3)
    node.link.passes_replies.set()
    assert (adding.result(30), store.get("n")) == (2, b"2")


def test_waits_on_redis_outlast_their_rounds_and_the_loss_of_their_streams(redis, threads, monkeypatch):
    monkeypatch.setattr(redis_backend, "_ROUND", 0.05)
    node, other = node_of(redis, range(2), 3), redis.connect()
    waiting = [threads.submit(node.stores[rank].barrier, "b", rank, 3) for rank in (0, 1)]
    value = threads.submit(node.stores[0].get, "k")
    eventually(lambda: len(redis.server.call("KEYS", "dlaunch:[vb]*bell")) == 2)
    redis.server.call("FLUSHALL")
    other.set("k", b"v")
    other.barrier("b", 2, 3, 30)
    assert [each.result(30) for each in (value, *waiting)] == [b"v", None, None]


def test_torchs_wait_for_a_queue_outlasts_an_item_that_came_and_went_unseen(tcp, stack, monkeypatch):
    node, others, look = node_of(tcp, range(1), 1), TorchKeys(tcp.connect()), AsyncTorchKeys.awaited

    async def look_and_be_overtaken(keys, names):
        monkeypatch.undo()
        awaited = await look(keys, names)
        for item in (b"for another", b"for this client"):
            others.queue_push(b"q", item)
        others.queue_pop(b"q")
        return awaited

    others.queue_push(b"another queue", b"")
    monkeypatch.setattr(AsyncTorchKeys, "awaited", look_and_be_overtaken)
    client, served = map(stack.enter_context, socket.socketpair())
    served.setblocking(False)
    client.settimeout(30)
    session = node.ask(
        lambda relay: asyncio.ensure_future(Session(served, Keyspace(RelayView(relay), 1), None, print).run())
    )
    wait = torch_protocol.Code.VALIDATE, torch_protocol.MAGIC, torch_protocol.Code.WAIT, 1
    client.sendall(struct.pack("=BIBQ", *wait) + torch_protocol.string(b"q"))
    assert client.recv(1) == torch_protocol.STOP_WAITING
    client.close()
    eventually(session.done)


def test_it_asks_for_a_token_even_where_the_store_has_none(redis):
    with pytest.raises(StoreDenied, match="asks for a token"):
        connect(f"127.0.0.1:{node_of(redis, range(1), 1).relay.port}", token="")


def test_ranks_that_stop_reading_or_send_nonsense_hold_up_no_other(tcp):
    node = node_of(tcp, range(2), 2)
    node.stores[0].set("large", bytes(32 << 20))
    for code, *fields in [(Code.GET, b"0", b"large"), (Code.SET, b"k"), (Code.ADD, b"k", b"x"), (200,)]:
        sock = node.connect(1)._backend._pool._idle[0].socket
        sock.settimeout(30)
        sock.sendall(b"".join(protocol.encode(code, 1, fields)))
        assert sock.recv(9)[8] == (Code.OK if code == Code.GET else Code.ERROR)
    assert node.stores[0].add("k", 1) == 1
    assert node.link.connections == 1


def test_errors_are_the_stores_own_and_name_it(serve, threads):
    served = serve(memory_limit=1 << 20)
    store = served.stack.enter_context(Node(served.url, served.token)).connect()
    with pytest.raises(StoreError, match="is full"):
        store.set("k", bytes(2 << 20))
    waiting = threads.submit(store.get, "never")
    served.expect_waiting(1)
    served.server.close()
    for error in (waiting.exception(30), threads.submit(store.add, "n").exception(30)):
        assert (error.reason, f"the store at {served.url} is gone" in str(error)) == ("gone", True)


def test_a_server_that_knows_no_relays_is_named(tcp, monkeypatch):
    encode = protocol.encode
    monkeypatch.setattr(
        protocol, "encode", lambda code, number, fields: encode(code, number * (code != 1), fields)
    )
    with pytest.raises(StoreError, match="served by an older dlaunch"):
        tcp.stack.enter_context(Node(tcp.url, tcp.token)).connect().add("n")


def test_a_rank_that_cannot_reach_the_relay_goes_to_the_store_itself(tcp):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        access = node_of(tcp, range(1), 1).access()._replace(port=unused.getsockname()[1])
        with connect_through(access, "token", tcp.url, tcp.token) as store:
            assert store.add("n") == 1
