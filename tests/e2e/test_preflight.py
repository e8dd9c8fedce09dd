"""--preflight, with real faults on pretend hosts."""

import json
import os
import signal

import pytest

from support.jobs import Job, alive, eventually, run
from support.programs import copy_program
from support.redis import RedisServer
from support.slurm import Slurm
from support.sshd import Logins

STORE = "tcp://node0:29400"
FINDING = "failed its preflight"


@pytest.fixture(autouse=True)
def _script(tmp_path):
    copy_program(tmp_path, "preflight/who.py", "who.py")


def shrink_shared_memory(host):
    host.sh("mount -o remount,size=64k /dev/shm")


def launch(cluster, host, *args, store=STORE):
    return cluster.launch(host, "--preflight", "--nproc", 2, "--store", store, *args)


def test_a_spare_replaces_the_bad_node_which_goes_on_serving_the_store(make_cluster):
    cluster = make_cluster(3)
    shrink_shared_memory(cluster.hosts[0])
    shape = ["--nnodes", 2, "--last-call", 60, "who.py"]
    bad, good = (launch(cluster, host, *shape) for host in cluster.hosts[:2])
    good.expect(f"node0 {FINDING}; a spare may still join")
    assert good.stdout == ""
    spare = launch(cluster, cluster.hosts[2], *shape)
    assert [job.wait() for job in (bad, good, spare)] == [0, 0, 0]
    assert bad.stdout == ""
    assert "ran on node2 of 4 after 0;" in spare.stdout
    for job in (bad, good, spare):
        assert job.stderr.count(f"warning: node0 {FINDING}") == 1, job.stderr


def test_a_fault_between_attempts_stops_every_node_with_the_finding(make_cluster, tmp_path):
    cluster = make_cluster(2)
    url = cluster.enter_context(RedisServer(tmp_path, host=cluster.infra)).url
    shape = ["--nnodes", 2, "--job-id", "j", "--max-restarts", 3, "--last-call", 0]
    jobs = [
        launch(cluster, host, *shape, "--report", host.name, "who.py", "fail", store=url)
        for host in cluster.hosts
    ]
    for job in jobs:
        job.expect("after 0;", 2)
    shrink_shared_memory(cluster.hosts[1])
    (tmp_path / "go").touch()
    for job, host in zip(jobs, cluster.hosts, strict=True):
        assert job.wait() == 125, job.output
        report = json.loads((tmp_path / host.name).read_text())
        cause = report["cause"]
        assert (cause["kind"], cause["host"], report["attempts"]) == ("startup", "node1", 1)
        assert "/dev/shm" in cause["message"]
        assert cause["hint"]
        assert cause["hint"] in job.stderr
        assert "after 1;" not in job.stdout


@pytest.mark.parametrize(("nnodes", "ranks"), [("2", 4), ("2:3", 4), ("3", 0)])
def test_listed_hosts_do_not_wait_for_spares_that_they_lack(make_cluster, nnodes, ranks):
    cluster = make_cluster(3)
    logins = cluster.enter_context(Logins(cluster))
    shrink_shared_memory(cluster.hosts[0])
    shape = ["--hosts", "node0,node1,node2", "--nnodes", nnodes, "--nproc", 2, "--last-call", "1h"]
    job = cluster.launch(cluster.infra, "--preflight", *shape, "who.py", env=logins.env)
    assert job.wait() == (0 if ranks else 125), job.output
    assert job.stdout.count("of 4 after 0;") == job.stdout.count("ran on") == ranks
    assert "node0" not in job.stdout
    assert job.stderr.count(f"node0 {FINDING}:") == 1, job.stderr


def test_a_slurm_step_succeeds_without_its_bad_node(make_cluster):
    cluster = make_cluster(2)
    shrink_shared_memory(cluster.hosts[0])
    with Slurm(cluster) as slurm:
        shape = ["--nnodes", "1:2", "--nproc", "2", "--last-call", "1h"]
        job = slurm.run("srun", "-N2", "dlaunch", "--preflight", *shape, "who.py")
    assert job.stdout.count("ran on node1 of 2 after 0;") == job.stdout.count("ran on") == 2


def test_every_node_needs_the_flag(make_cluster):
    cluster = make_cluster(2)
    jobs = [
        cluster.launch(host, *flag, "--nnodes", 2, "--store", STORE, "who.py")
        for host, flag in zip(cluster.hosts, (["--preflight"], []), strict=True)
    ]
    for job in jobs:
        assert job.wait() == 2
        assert "nodes disagree on --preflight" in job.stderr


def test_a_warning_is_shown_once_and_stops_nothing(tmp_path):
    (tmp_path / "go").touch()
    few_files = ["prlimit", "--nofile=512:512"]
    job = run("--preflight", "--max-restarts", 1, "who.py", "fail", cwd=tmp_path, wrap=few_files)
    assert "after 1;" in job.stdout
    warnings = [line for line in job.stderr.splitlines() if "warning: preflight" in line]
    assert sum("512" in line for line in warnings) == 1, job.stderr


def hanging(folder, *args):
    (folder / "site").mkdir()
    copy_program(folder / "site", "preflight/hang.py", "sitecustomize.py")
    return Job("--preflight", "--env", f"PYTHONPATH={folder / 'site'}", *args, "who.py", cwd=folder)


def checkers(folder, count=1):
    eventually(lambda: len(list(folder.glob("checking-*"))) >= count)
    return [int(path.name.removeprefix("checking-")) for path in folder.glob("checking-*")]


@pytest.mark.slow
def test_a_check_that_hangs_is_a_failure(tmp_path):
    with hanging(tmp_path, "--node-timeout", 5) as job:
        assert job.wait() == 125
    assert f"{FINDING}: checks: did not end within 10s" in job.stderr
    assert job.stdout == ""
    assert not alive(*checkers(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_checks_end_with_the_launcher(tmp_path, signum):
    with hanging(tmp_path) as job:
        (checker,) = checkers(tmp_path)
        job.process.send_signal(signum)
        assert job.wait() == (130 if signum == signal.SIGINT else -signum)
        eventually(lambda: not alive(checker))
    assert FINDING not in job.stderr
    assert job.stdout == ""


@pytest.mark.slow
def test_a_schedulers_warning_to_every_process_fails_no_node(tmp_path):
    with hanging(tmp_path) as job:
        for pid in (job.process.pid, *checkers(tmp_path)):
            os.kill(pid, signal.SIGUSR1)
        checkers(tmp_path, 2)
        (tmp_path / "go").touch()
        assert job.wait() == 0, job.output
