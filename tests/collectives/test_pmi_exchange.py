"""What nodes fetch of each other's PMI values."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlaunch.collectives.pmi.exchange import PmiExchange
from dlaunch.store import connect
from dlaunch.store.serve import serve
from support.jobs import eventually
from support.proxy import Proxy

NODES = 36


class Job(contextlib.ExitStack):
    """Node 1 reaches the store through `link`."""

    def __init__(self, size):
        super().__init__()
        self.threads = self.enter_context(ThreadPoolExecutor(size))
        port = self.enter_context(contextlib.closing(serve(""))).port
        self.link = self.enter_context(contextlib.closing(Proxy(port)))
        self.store, linked = (
            self.enter_context(connect(url, token="")) for url in (f"127.0.0.1:{port}", self.link.url)
        )
        self.nodes = [PmiExchange(linked if node == 1 else self.store, node, size) for node in range(size)]

    def barrier(self, puts):
        list(self.threads.map(PmiExchange.pass_barrier, self.nodes, puts))

    def get(self, node, key):
        self.nodes[node].fetch(key)
        return self.nodes[node].value(key)


def address(node):
    """As MPICH puts it."""
    key = f"-allgather-1-{8 * node}"
    return {key: "segments=9", **{f"{key}-seg-{part + 1}/9": f"<{node}>" * 100 for part in range(9)}}


@pytest.fixture
def job():
    with Job(NODES) as job:
        assert job.nodes[1].knows("PMI_hwloc_xmlfile")  # before any barrier, so it is absent
        job.barrier(map(address, range(NODES)))
        job.link.packets = 0
        yield job


def test_a_node_fetches_only_what_its_ranks_ask_for_and_only_once(job):
    for node in (0, 1, 2, 2):
        assert {key: job.get(1, key) for key in address(node)} == address(node)
    assert [job.get(1, "absent") for _ in range(2)] == [None, None]
    assert job.link.packets == 3
    job.barrier([{}] * NODES)
    assert [node for node in range(NODES) if b"<%d>" % node in job.link.carried] == [0, 1, 2]


def test_asking_for_all_takes_few_round_trips(job):
    for node in range(NODES):
        assert {key: job.get(1, key) for key in address(node)} == address(node)
    assert job.get(1, "absent") is None
    assert job.link.packets <= 7


def test_a_get_sees_the_last_put_before_its_own_barrier_on_whichever_node():
    with Job(2) as job:
        job.barrier([{"a": "first", "b": "first"}, {"own": "first"}])
        ahead = job.threads.submit(job.nodes[1].pass_barrier, {"a": "second", "own": "second", "new": ""})
        eventually(lambda: b"came/2/1" in job.link.carried)
        assert [job.get(0, key) for key in ("a", "own", "new")] == ["first", "first", None]
        job.nodes[0].pass_barrier({})
        ahead.result(30)
        for node in (0, 1):
            assert [job.get(node, key) for key in ("a", "b", "own", "new")] == [
                "second",
                "first",
                "second",
                "",
            ]
