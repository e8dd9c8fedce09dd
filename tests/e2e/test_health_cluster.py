"""`dlaunch health-check` on pretend hosts: each planted fault is blamed on the right thing and no other."""

import json
import signal

import psutil

from support.jobs import eventually
from support.programs import copy_program
from support.slurm import Slurm
from support.sshd import Logins

STORE_PORT = 29400


def start(cluster, host, *options, nnodes=None, env=None):
    place = ["--nnodes", nnodes or len(cluster.hosts), "--node-rank", cluster.hosts.index(host)]
    store = ["--store", f"tcp://node0:{STORE_PORT}"]
    return cluster.launch(host, "health-check", "--json", *place, *store, *options, env=env)


def planted(cluster, name, program=None):
    """The environment of a host whose every Python runs `program` first."""
    (folder := cluster.folder / name).mkdir()
    if program:
        copy_program(folder, program, "sitecustomize.py")
    return {"PYTHONPATH": str(folder)}


def common_report(jobs, expect=1):
    assert [job.wait() for job in jobs] == [expect] * len(jobs), "".join(job.output for job in jobs)
    first, *others = [json.loads(job.stdout) | {"seconds": 0} for job in jobs]
    assert others == [first] * len(others), "".join(job.output for job in jobs)
    assert all(found["fix"] for found in first["checks"] if found["status"] in ("warn", "fail"))
    return first


def hosts_with(report, status, name):
    return [found["host"] for found in report["checks"] if (found["status"], found["name"]) == (status, name)]


def failures(report):
    return {(found["name"], found["host"]) for found in report["checks"] if found["status"] == "fail"}


def test_healthy_hosts_raise_no_failure(make_cluster):
    cluster = make_cluster(4)
    report = common_report([start(cluster, host) for host in cluster.hosts], expect=0)
    names = [host.name for host in cluster.hosts]
    for name in ("all-reduce", "all-reduce-across", "versions"):
        assert hosts_with(report, "ok", name) == names
    assert (report["bad_nodes"], report["bad_links"]) == ([], [])


def test_a_dropped_link_a_throttled_one_a_tiny_shm_and_an_odd_version(make_cluster):
    cluster = make_cluster(4)
    node0, node1, node2, node3 = cluster.hosts
    cluster.cut(node1, node2)
    cluster.throttle(node0, node3)
    node2.sh("mount -o remount,size=1m /dev/shm")
    odd = planted(cluster, "odd")
    (info := cluster.folder / "odd" / "mpi4py-3.0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mpi4py\nVersion: 3.0.1\n")
    report = common_report(
        [start(cluster, host, env=odd if host is node3 else None) for host in cluster.hosts]
    )
    assert (report["bad_links"], report["slow_links"]) == ([["node1", "node2"]], [["node0", "node3"]])
    assert (report["bad_nodes"], hosts_with(report, "warn", "versions")) == (["node2"], ["node3"])
    # With so little shared memory the host's own all-reduce may fail too.
    assert failures(report) - {("all-reduce", "node2")} == {("links", "node1"), ("shared-memory", "node2")}
    assert hosts_with(report, "ok", "all-reduce-across") == ["node0", "node1", "node3"]


def test_a_host_that_accepts_only_the_store_and_one_that_spoils_sums(make_cluster):
    cluster = make_cluster(4)
    cluster.filter(cluster.hosts[3], f"tcp sport {STORE_PORT} accept", "meta l4proto tcp drop")
    wrong = {"node1": planted(cluster, "wrong", "health/wrong_share.py")}
    report = common_report([start(cluster, host, env=wrong.get(host.name)) for host in cluster.hosts])
    assert failures(report) == {("links", "node3"), ("all-reduce-across", "node1")}
    assert (report["bad_nodes"], report["bad_links"]) == (["node1", "node3"], [])
    assert hosts_with(report, "ok", "all-reduce-across") == ["node0", "node2"]


def test_a_frozen_agent_and_a_frozen_prober(make_cluster):
    cluster = make_cluster(4)
    frozen = {"node0": planted(cluster, "frozen", "health/freeze_amid_links.py")}
    jobs = [start(cluster, host, "--node-timeout", 4, env=frozen.get(host.name)) for host in cluster.hosts]
    agent = psutil.Process(jobs.pop(2).process.pid)
    eventually(lambda: len(agent.children(recursive=True)) > 1, what="the guardian and the prober")
    agent.send_signal(signal.SIGSTOP)
    report = common_report(jobs[1:])
    # The node whose prober is frozen has not heard the others' findings, but knows whom the job lost.
    assert failures(report) == failures(common_report(jobs[:1])) == {("node", "node0"), ("node", "node2")}
    assert (report["bad_nodes"], report["bad_links"]) == (["node0", "node2"], [])
    assert {"node1", "node3"} <= set(hosts_with(report, "ok", "all-reduce-across"))


def test_nodes_that_never_join_are_named_and_say_why(make_cluster):
    cluster = make_cluster(4)
    node0, node1, node2, node3 = cluster.hosts
    cluster.cut(node0, node3)
    refused = start(cluster, node2, "--join-timeout", 30, env={"DLAUNCH_TOKEN": "not the store's token"})
    *joined, cut_off = (start(cluster, host, "--join-timeout", 10) for host in (node0, node1, node3))
    report = common_report(joined)
    assert failures(report) == {("join", "node rank 2"), ("join", "node rank 3")}
    assert hosts_with(report, "ok", "all-reduce-across") == ["node0", "node1"]
    for job, name, word in ((refused, "node2", "token"), (cut_off, "node3", "store")):
        own = common_report([job])
        assert failures(own) == {("join", name)} and hosts_with(own, "ok", "all-reduce") == [name]
        assert any(word in found["detail"] for found in own["checks"] if found["name"] == "join")


def test_over_ssh_a_failed_login_and_a_frozen_agent_are_findings(make_cluster):
    cluster = make_cluster(4)
    logins = cluster.enter_context(Logins(cluster))
    logins.at_login(cluster.hosts[0], "exit 9")
    logins.at_login(cluster.hosts[3], f"echo $$ > {cluster.folder}/agent")
    options = ["--json", "--node-timeout", 4, "--hosts", "node0,node1,node2,node3"]
    job = cluster.launch(cluster.infra, "health-check", *options, env=logins.env)
    note = cluster.folder / "agent"
    agent = psutil.Process(int(eventually(lambda: note.exists() and note.read_text())))
    eventually(lambda: len(agent.children(recursive=True)) > 1, what="the guardian and the prober")
    cluster.callback(agent.kill)
    agent.send_signal(signal.SIGSTOP)
    report = common_report([job])
    assert failures(report) == {("join", "node0"), ("node", "node3")}
    assert {"node1", "node2"} <= set(hosts_with(report, "ok", "all-reduce-across"))


def test_in_a_slurm_allocation_it_needs_no_options_and_prints_once(make_cluster):
    with Slurm(make_cluster(2)) as slurm:
        report = json.loads(slurm.run("salloc", "-N2", "dlaunch", "health-check", "--json").stdout)
    assert hosts_with(report, "ok", "all-reduce-across") == ["node0", "node1"]
