"""A store that comes back empty or out of date, and a store's node that freezes or restarts."""

import json
import signal

import pytest

from support.jobs import Job, alive, eventually, pids
from support.programs import program
from support.redis import RedisServer

pytestmark = pytest.mark.slow
WORKER = program("recovery/obey_files.py")


class Site:
    """Two pretend hosts and their store. Only a test that needs the node timeout has a short one."""

    def __init__(self, cluster, store, node_timeout="5m"):
        self.cluster, self.folder, self._server = cluster, cluster.folder, None
        self.redis = None
        url = "tcp://node0:29400" if store == "embedded" else "tcp://infra:29400"
        if store == "redis":
            self.redis = cluster.enter_context(RedisServer(self.folder, cluster.infra))
            url = self.redis.url
        elif store == "served":
            self.restart_store()
        self._options = ["--store", url, "--job-id", "j", "--nproc", 1, "--node-timeout", node_timeout]

    def restart_store(self):
        if self.redis:
            self.redis.stop()
            self.redis.start()
            return
        if self._server:
            self._server.process.kill()
            self._server.wait()
        self._server = self.cluster.launch(self.cluster.infra, "store", "serve")
        self._server.expect("tcp://")

    def start(self, index, nnodes=2) -> Job:
        options = [*self._options, "--nnodes", nnodes, "--max-restarts", 3, "--report", f"report-{index}"]
        return self.cluster.launch(self.cluster.hosts[index], *options, WORKER)

    def start_all(self):
        nodes = [self.start(0), self.start(1)]
        for node in nodes:
            node.expect("of 2, restart 0")
        return nodes

    def causes(self, nodes):
        assert [node.wait(60) for node in nodes] == [125, 125], "".join(node.output for node in nodes)
        assert not any(alive(pid) for node in nodes for pid in pids(node.stdout))
        return [json.loads((self.folder / f"report-{index}").read_text())["cause"] for index in range(2)]

    def finish(self, *nodes):
        (self.folder / "finish").touch()
        assert [node.wait() for node in nodes] == [0] * len(nodes), "".join(node.output for node in nodes)


@pytest.mark.parametrize("fault", ["flush", "restart", "old snapshot", "served"])
def test_a_store_that_loses_the_jobs_keys_gives_all_nodes_one_verdict(make_cluster, fault):
    site = Site(make_cluster(2), "served" if fault == "served" else "redis")
    nodes = site.start_all()
    if fault == "old snapshot":
        site.redis.call("SAVE")
        (site.folder / "fail-0-0").touch()
        for node in nodes:
            node.expect("of 2, restart 1")
    if fault == "flush":
        site.redis.call("FLUSHALL")
    else:
        site.restart_store()
    first, second = site.causes(nodes)
    expected = "its server has stopped" if fault == "served" else "no longer has the job's keys"
    assert (first["kind"], first["host"]) == (second["kind"], second["host"]) == ("store-lost", None)
    assert first["message"] == second["message"] and expected in first["message"]
    left = 2 if fault == "old snapshot" else 3
    assert all(f"{left} restarts cancelled" in node.stderr for node in nodes), nodes[0].stderr


def test_a_stores_node_that_wakes_too_late_says_that_it_was_frozen(make_cluster):
    site = Site(make_cluster(2), "embedded", node_timeout=4)
    frozen, other = nodes = site.start_all()
    frozen.process.send_signal(signal.SIGSTOP)
    other.wait()
    frozen.process.send_signal(signal.SIGCONT)
    own, others = site.causes(nodes)
    assert own["kind"] == others["kind"] == "store-lost", frozen.stderr
    assert "lost the store on node0: that node was frozen for" in own["message"]
    assert "lost the store on node0" in others["message"]
    assert "node1 was lost" not in frozen.stderr


@pytest.mark.parametrize("store", ["embedded", "served", "redis"])
def test_a_store_that_restarts_during_the_rendezvous_is_waited_for(make_cluster, store):
    site = Site(make_cluster(3), store)
    nodes = [site.start(0, nnodes=3), site.start(1, nnodes=3)]
    nodes[1].expect("2 of 3 nodes here")
    if store == "embedded":
        nodes[0].process.kill()
        nodes[1].expect("nothing listens on that port")
        nodes[0] = site.start(0, nnodes=3)
    else:
        site.restart_store()
    nodes.append(site.start(2, nnodes=3))
    for node in nodes:
        eventually(lambda node=node: "restart 0" in node.stdout or node.process.poll() is not None, 60)
    site.finish(*nodes)
