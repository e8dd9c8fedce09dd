"""Restarts, changes of membership and preemption, with real processes."""

import json
import re
import signal

import psutil
import pytest

from support import needs
from support.jobs import alive, eventually, pids, run, write_script
from support.programs import program
from support.redis import RedisServer
from support.sshd import Logins

EMBEDDED = "tcp://node0:29400"
WORKER = program("recovery/obey_files.py")


class Site:
    """Pretend hosts, a store, and the options that all nodes of one job share."""

    def __init__(self, cluster, store, *options, env=None):
        self.cluster, self.folder, self._env = cluster, cluster.folder, env
        url = EMBEDDED
        if store == "redis":
            url = cluster.enter_context(RedisServer(self.folder, cluster.infra)).url
        elif store == "served":
            cluster.launch(cluster.infra, "store", "serve").expect("tcp://")
            url = "tcp://infra:29400"
        self._command = ["--store", url, "--job-id", "j", "--nproc", 1, "--node-timeout", 3, *options]
        self._command.append(WORKER)

    def start(self, index):
        return self.cluster.launch(self.cluster.hosts[index], *self._command, env=self._env)

    def start_in_order(self, count):
        """The first node is the coordinator, since it is alone at the election."""
        first = self.start(0)
        first.expect("nodes here")
        nodes = [first, *map(self.start, range(1, count))]
        for rank, node in enumerate(nodes):
            node.expect(f"rank {rank} of {count}, restart 0")
        return nodes

    def finish(self, *nodes):
        (self.folder / "finish").touch()
        assert [node.wait() for node in nodes] == [0] * len(nodes), "".join(node.output for node in nodes)


@pytest.mark.parametrize("library", ["torch", "mpi4py", "dlaunch"])
def test_a_script_recovers_with_fresh_keys_and_ports_and_a_log_for_each_attempt(tmp_path, library):
    needs.package(library)
    script = program(f"recovery/with_{library}.py")
    job = run("--nproc", 3, "--max-restarts", 2, "--log-dir", "logs", "--report", "r", script, cwd=tmp_path)
    assert re.search(r"attempt 1 failed: rank 1 on \S+ was killed by SIGKILL", job.stderr), job.stderr
    assert re.search(r"attempt 2 failed: rank 2 on \S+ raised ValueError: a bad batch", job.stderr)
    assert json.loads((tmp_path / "r").read_text())["attempts"] == 3
    (logs,) = (tmp_path / "logs").iterdir()
    ports = []
    for attempt in range(3):
        texts = [(logs / f"attempt-{attempt}" / f"rank-{rank}.log").read_text() for rank in range(3)]
        assert all(f"rank {rank} restart {attempt} sum 3 " in text for rank, text in enumerate(texts))
        ports += set(re.findall(r"sum 3 port (\d+)", "".join(texts)))
    assert len(ports) == 3
    assert ports[0] != ports[1] != ports[2]


@pytest.mark.slow
def test_a_job_that_fails_at_once_backs_off(tmp_path):
    script = write_script(tmp_path, "import time; print(time.monotonic()); raise SystemExit(3)")
    job = run("--nproc", 1, "--max-restarts", 4, script, expect=3)
    _, second, third, fourth, fifth = map(float, job.stdout.split())
    assert third - second >= 0.5
    assert fourth - third >= 1
    assert fifth - fourth >= 2


@pytest.mark.parametrize("source", ["def broken(:", "import broken"])
def test_a_syntax_error_is_not_retried(tmp_path, source):
    write_script(tmp_path, "def broken(:", "broken.py")
    options = ["--nproc", 2, "--max-restarts", 5, "--report", "r"]
    job = run(*options, write_script(tmp_path, source), cwd=tmp_path, expect=1)
    assert "SyntaxError" in job.stderr
    assert json.loads((tmp_path / "r").read_text())["attempts"] == 1


def test_nodes_share_one_budget_and_keep_their_ranks(make_cluster, tmp_path):
    options = ["--nnodes", 3, "--max-restarts", 2, "--node-timeout", "5m"]  # no node is to be lost
    nodes = Site(make_cluster(3), "embedded", *options).start_in_order(3)
    for restart, failing in enumerate([2, 0, 1]):
        for rank, node in enumerate(nodes):
            node.expect(f"rank {rank} of 3, restart {restart}")
        (tmp_path / f"fail-{failing}-{restart}").touch()
    for node in nodes:
        assert node.wait() == 7
        assert "job j failed: rank 1 on node1" in node.stderr
        assert len(pids(node.stdout)) == 3


@pytest.mark.parametrize("store", ["redis", "served"])
def test_a_spare_takes_the_seat_of_the_first_node(make_cluster, store):
    site = Site(make_cluster(3), store, "--nnodes", 2, "--max-restarts", 1)
    first, second = site.start_in_order(2)
    spare = site.start(2)
    spare.expect("stands by")
    first.process.kill()
    spare.expect("rank 0 of 2, restart 1")
    second.expect("rank 1 of 2, restart 1")
    assert "attempt 1 failed: node node0 was lost" in second.stderr
    site.finish(second, spare)


def test_growth_is_free_and_a_node_that_is_cut_off_stops_its_ranks_and_is_dropped(make_cluster):
    site = Site(make_cluster(3), "redis", "--nnodes", "2:3", "--last-call", 0.5, "--max-restarts", 1)
    nodes = site.start_in_order(2)
    nodes.append(site.start(2))
    for rank, node in enumerate(nodes):
        node.expect(f"rank {rank} of 3, restart 0")
    first, cut_off, last = nodes
    site.cluster.isolate(site.cluster.hosts[1])
    first.expect("rank 0 of 2, restart 1")
    assert not any(map(alive, pids(cut_off.stdout)))
    last.expect("rank 1 of 2, restart 1")
    assert cut_off.wait() == 125
    assert "node1 lost the store" in cut_off.stderr
    site.finish(first, last)


def test_the_ranks_of_a_frozen_node_are_fenced_out(make_cluster, tmp_path):
    """Nothing can stop them while their agent sleeps, so they must be harmless, even without its relay."""
    site = Site(make_cluster(3), "served", "--nnodes", 2, "--max-restarts", 1, "--env", "NO_RELAY=1")
    first, frozen = site.start_in_order(2)
    frozen.process.send_signal(signal.SIGSTOP)
    spare = site.start(2)
    spare.expect("rank 1 of 2, restart 1")
    (tmp_path / "write-0").touch()
    eventually((tmp_path / "written-0").exists)
    (tmp_path / "write-1").touch()
    for node in (first, spare):
        node.expect("the key holds restart 1")
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.wait() == 125
    assert "the job went on without node1" in frozen.stderr
    assert not any(map(alive, pids(frozen.stdout)))
    site.finish(first, spare)


@pytest.mark.parametrize("fault", ["killed", "cut off"])
@pytest.mark.parametrize("starter", ["by hand", "--hosts"])
def test_losing_the_embedded_stores_host_ends_the_job_and_names_the_remedy(make_cluster, starter, fault):
    cluster = make_cluster(3)
    # Only a cut needs the timeout to be found.
    options = ["--nnodes", "2:3", "--max-restarts", 3, "--node-timeout", 3 if fault == "cut off" else "5m"]
    if starter == "by hand":
        host, *survivors = nodes = Site(cluster, "embedded", *options).start_in_order(3)
        agent = host.process
    else:
        env = cluster.enter_context(Logins(cluster)).env
        command = ["--hosts", "node[0-2]", "--nproc", 1, *options, WORKER]
        survivors = nodes = [cluster.launch(cluster.infra, *command, env=env)]
        nodes[0].expect("of 3, restart 0", 3)
        rank = psutil.Process(int(re.search(r"rank 0 of .* pid (\d+)", nodes[0].stdout)[1]))
        agent = next(p for p in rank.parents() if p.cmdline()[-1].endswith("remote.node"))
    if fault == "killed":
        agent.kill()
    else:
        cluster.isolate(cluster.hosts[0])
    for node in survivors:
        assert node.wait(30) == 125
        assert "Redis, or `dlaunch store serve`" in node.stderr.rpartition("failed")[2], node.stderr
    eventually(lambda: not any(alive(pid) for node in nodes for pid in pids(node.stdout)))


def test_term_removes_only_its_node_after_all_ranks_have_saved(make_cluster):
    # Saving outlasts both the node timeout and the time that ranks get after a failure.
    options = ["--nnodes", "2:3", "--last-call", 2, "--max-restarts", 0]
    site = Site(make_cluster(3), "redis", *options, env={"SAVE_TIME": "4"})
    preempted, *others = nodes = site.start_in_order(3)
    preempted.process.terminate()
    others[0].expect("rank 1 of 2, restart 0")
    others[1].expect("rank 0 of 2, restart 0")
    assert preempted.wait() == 143
    assert all(f"saved {rank} of 3" in node.stdout for rank, node in enumerate(nodes))
    site.finish(*others)
