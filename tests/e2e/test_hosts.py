"""Jobs across pretend hosts, each node started by hand."""

import json
import os
import signal
import time

import pytest

from support import needs
from support.jobs import write_script
from support.programs import program
from support.redis import RedisServer

STORE = "tcp://node0:29400"
FLAG = "FLAGS_dynamic_static_unified_comm"


def everywhere(cluster, *args, store=STORE, **options):
    shape = ["--nnodes", len(cluster.hosts), "--store", store]
    return [cluster.launch(host, *shape, *args, **options) for host in cluster.hosts]


def statuses(jobs):
    return [job.wait() for job in jobs]


def told(job):
    return [json.loads(line.partition("] ")[2])["env"] for line in job.stdout.splitlines()]


@pytest.mark.parametrize(
    ("store", "unified", "frameworks"),
    [
        ("tcp", "true", ["torch", "paddle"]),
        ("tcp", "false", ["torch"]),
        ("redis", "true", ["torch"]),
        ("redis", "false", ["torch", "paddle"]),
        ("ipv6", "true", ["torch"]),
        ("ipv6", "false", []),
    ],
)
def test_every_library_works_across_hosts(make_cluster, tmp_path, store, unified, frameworks):
    for name in frameworks:
        needs.package(name)
    cluster = make_cluster(2)
    url = STORE
    if store == "redis":
        url = cluster.enter_context(RedisServer(tmp_path, host=cluster.infra)).url
    elif store == "ipv6":
        url = f"tcp://[{cluster.hosts[0].address6}]:29400"
        for host in cluster.hosts:
            host.sh(f"ip -4 address flush dev {host.interface}")
    script = program("hosts/sum_with_every_library.py")
    command = ["--nnodes", 2, "--store", url, "--job-id", "j", script, *frameworks]
    # The hosts share a kernel, so without UCX_TLS, UCX would take shared memory between them.
    env = {FLAG: unified, "UCX_TLS": "tcp,self"}
    jobs = [cluster.launch(cluster.hosts[index], "--nproc", 2 - index, *command, env=env) for index in (1, 0)]
    assert statuses(jobs) == [0, 0], "".join(job.output for job in jobs)
    assert "".join(job.stdout for job in jobs).count("sums" + " 6" * (2 + len(frameworks)) + "\n") == 3


def test_the_stores_host_comes_first_and_each_node_names_its_real_interface(make_cluster):
    cluster = make_cluster(3)
    cluster.hosts[0].sh("mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0/ports/1")
    cluster.hosts[0].sh("echo '4: ACTIVE' > /sys/class/infiniband/mlx5_0/ports/1/state")
    script = program("environment/show.py")
    jobs = everywhere(cluster, script, store="tcp://node2:29400", env={"BKCL_SOCKET_IFNAME": "mine"})
    assert statuses(jobs) == [0, 0, 0]
    for host, job, rank in zip(cluster.hosts, jobs, "120", strict=True):
        (env,) = told(job)
        assert (env["RANK"], env["MASTER_ADDR"]) == (rank, cluster.hosts[2].address)
        assert env["PADDLE_CURRENT_ENDPOINT"].startswith(host.address + ":")
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CCL_KVS_IFACE", "FI_TCP_IFACE")
        assert {env[name] for name in names} == {host.interface}
        assert env["BKCL_SOCKET_IFNAME"] == "mine"
        assert env.get("UCX_NET_DEVICES") == (None if host.name == "node0" else host.interface)


def test_node_ranks_are_honoured_and_the_store_outlasts_its_own_ranks(make_cluster):
    cluster = make_cluster(2)
    command = ["--nnodes", 2, "--store", STORE, program("hosts/write_to_store_late.py"), STORE]
    jobs = [
        cluster.launch(host, "--node-rank", 1 - index, *command) for index, host in enumerate(cluster.hosts)
    ]
    assert statuses(jobs) == [0, 0]
    assert [job.stdout for job in jobs] == ["[1] rank 1\n", "[0] rank 0\n"]


def test_a_waiting_node_says_why_and_joins_when_it_can(make_cluster, tmp_path):
    cluster = make_cluster(2)
    first, second = cluster.hosts
    names = cluster.hosts_file(second).read_text()
    cluster.hosts_file(second).write_text("127.0.0.1 localhost\n")
    command = ["--nnodes", 2, "--store", STORE, write_script(tmp_path, "")]
    early = cluster.launch(second, *command)
    early.expect("resolve")
    cluster.cut(first, second)
    cluster.hosts_file(second).write_text(names)
    early.expect("no answer")
    cluster.heal()
    early.expect("refused")
    assert statuses([cluster.launch(first, *command), early]) == [0, 0]


def test_the_roll_call_names_who_is_here_and_who_is_missing(make_cluster, tmp_path):
    cluster = make_cluster(2)
    command = [
        "--nnodes",
        4,
        "--store",
        STORE,
        "--join-timeout",
        4,
        "--report",
        "r.json",
        write_script(tmp_path, ""),
    ]
    jobs = [
        cluster.launch(host, "--node-rank", 2 * index, *command) for index, host in enumerate(cluster.hosts)
    ]
    assert statuses(jobs) == [124, 124]
    for job in jobs:
        waiting, _, verdict = job.stderr.partition("failed")
        for text in (waiting, verdict):
            assert "2 of 4 nodes here (node0, node1); 2 missing: node rank 1, node rank 3" in text
    assert json.loads((tmp_path / "r.json").read_text())["cause"]["kind"] == "startup"


def test_a_wrong_token_is_refused_at_once_and_harms_nobody(make_cluster, tmp_path):
    cluster = make_cluster(2)
    command = ["--nnodes", 2, "--store", STORE, write_script(tmp_path, "")]
    first = cluster.launch(cluster.hosts[0], *command)
    stranger = cluster.launch(cluster.hosts[1], *command, env={"DLAUNCH_TOKEN": "another"})
    assert stranger.wait(20) == 125
    assert "token" in stranger.stderr
    assert statuses([cluster.launch(cluster.hosts[1], *command), first]) == [0, 0]


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        (["--nnodes", 2], ["--nnodes", 3], "--nnodes"),
        (["--nnodes", 2, "--node-rank", 0], ["--nnodes", 2, "--node-rank", 0], "--node-rank"),
        (["--nnodes", 2], ["--nnodes", 2, "--env", f"{FLAG}=0"], FLAG),
    ],
)
def test_a_conflict_names_the_field_and_the_nodes(make_cluster, tmp_path, ours, theirs, field):
    cluster = make_cluster(2)
    script = write_script(tmp_path, "print('ran')")
    jobs = [
        cluster.launch(host, *own, "--store", STORE, script)
        for host, own in zip(cluster.hosts, (ours, theirs), strict=True)
    ]
    assert statuses(jobs) == [2, 2]
    for job in jobs:
        assert all(word in job.stderr.partition("failed")[2] for word in (field, "node0", "node1"))
        assert not job.stdout


def test_a_different_script_or_library_is_a_warning(make_cluster, tmp_path):
    cluster = make_cluster(2)
    (tmp_path / "old" / "numpy-1.0.dist-info").mkdir(parents=True)
    shape = ["--nnodes", 2, "--store", STORE]
    jobs = [
        cluster.launch(cluster.hosts[0], *shape, write_script(tmp_path, "1")),
        cluster.launch(
            cluster.hosts[1], *shape, write_script(tmp_path / "old", "2"), env={"PYTHONPATH": "old"}
        ),
    ]
    assert statuses(jobs) == [0, 0]
    for job in jobs:
        assert "warning: the script differs" in job.stderr
        assert "1.0 on node1" in job.stderr


@pytest.mark.parametrize(("ending", "status"), [("failure", 7), ("TERM", 143)])
def test_an_end_on_one_node_ends_all_with_one_status(make_cluster, tmp_path, ending, status):
    jobs = everywhere(make_cluster(3), program("ending/fail_on_file.py"))
    for job in jobs:
        job.expect("up")
    began = time.monotonic()
    if ending == "failure":
        (tmp_path / "fail").touch()
    else:
        os.kill(jobs[1].process.pid, signal.SIGTERM)
    assert statuses(jobs) == [status] * 3
    assert time.monotonic() - began < 10
    assert all("node1" in job.stderr.splitlines()[-1] + job.stderr.partition("failed")[2] for job in jobs)
