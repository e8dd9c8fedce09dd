"""Jobs whose Redis fails over."""

import contextlib
import json

import psutil

from support.jobs import Job, run
from support.programs import program
from support.redis import PASSWORD, SentinelGroup
from support.sshd import Logins


def test_a_job_outlasts_a_failover_in_its_rendezvous_and_another_while_it_trains(tmp_path):
    with SentinelGroup(tmp_path, replicas=2) as group, contextlib.ExitStack() as stack:
        job = ("--store", group.url, "--job-id", "j", "--nnodes", 2, "--nproc", 2, "--node-timeout", 2)
        job += (program("store/train_with_tickets.py"), tmp_path / "enough")
        nodes = [stack.enter_context(Job(*job))]
        nodes[0].expect("1 of 2 nodes here")
        nodes[0].expect("--node-timeout is raised from 2s to 11s, to outlast a failover")
        (old := group.master).stop()
        nodes.append(stack.enter_context(Job(*job)))
        nodes[0].expect("training")
        for process in [psutil.Process(nodes[0].process.pid), *nodes[0].descendants()]:
            assert PASSWORD not in " ".join(process.cmdline())

        group.await_successor(old)
        group.await_replicas(1)
        (old := group.master).stop()
        group.await_successor(old)
        status = run("status", "j", "--store", group.url, "--json")
        assert len(json.loads(status.stdout)["job"]["ranks"]) == 4
        (tmp_path / "enough").touch()
        for node in nodes:
            node.expect("all tickets are right", count=2)
        logs = run("logs", "j", "--store", group.url)
        assert logs.stdout.count("all tickets are right") == 4
        stop = run("stop", "j", "--store", group.url)
        assert [node.wait() for node in nodes] == [143, 143]
        for each in (*nodes, status, logs, stop):
            assert PASSWORD not in each.output
            assert "attempt 2" not in each.output


def test_ssh_and_slurm_take_the_same_url(two_hosts, slurm, tmp_path):
    (tmp_path / "go.0").touch()
    with SentinelGroup(tmp_path, host=two_hosts.infra) as group, Logins(two_hosts) as logins:
        job = ("--store", group.url, "--nproc", 1, program("store/take_tickets.py"), "j", tmp_path / "go.0")
        over_ssh = two_hosts.launch(two_hosts.infra, "--hosts", "node0,node1", *job, env=logins.env)
        for done in (over_ssh, slurm.start("srun", "-N2", "dlaunch", *job)):
            assert done.wait() == 0, done.output
            assert done.stdout.count("tickets 22") == 2
            assert PASSWORD not in done.output


def test_a_sentinels_password_is_not_echoed(tmp_path):
    url = f"redis+sentinel://127.0.0.1:1/jobs?sentinel_password={PASSWORD}"
    (tmp_path / "job.py").touch()
    for words, status in [(("--dry-run", "--store", url, "job.py"), 0), (("status", url), 2)]:
        done = run(*words, cwd=tmp_path, expect=status)
        assert "sentinel_password=***" in done.output
        assert PASSWORD not in done.output
