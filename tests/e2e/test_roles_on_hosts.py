"""Roles on several hosts: over ssh, under Slurm, and with one command a node."""

import os
import re
import signal
import sys

import pytest

from support import needs
from support.jobs import Job, write_script
from support.programs import program
from support.roles import member, shown, write_roles
from support.sshd import Logins
from support.tools import TORCHRUN, results, same_results

SERVICE = {"service": True, "wait_for_port": True}
BY_HAND = "--nnodes", 2, "--store", "tcp://node0:29400", "--no-auth"


def hosts_of(*jobs):
    return {label: starts[-1]["host"] for label, starts in shown(*jobs).items()}


def test_over_ssh_a_worker_on_another_host_is_awaited_restarted_and_ended(make_cluster):
    cluster = make_cluster(3)
    logins, end = cluster.enter_context(Logins(cluster)), cluster.folder / "end"
    roles = write_roles(
        cluster.folder,
        trainer=member("reduce", "ask=rollout", "show", f"until={end}", "ask=rollout", "show", nodes=2),
        rollout=member("sleep=1", "listen", "show", "sleep", nproc=2, nodes=1, restart="rank", **SERVICE),
    )
    line = "--roles", roles, "--hosts", "node0,node1,node2", "--max-restarts", 1
    job = cluster.launch(cluster.infra, *line, env=logins.env)
    job.expect("}\n", 4)
    os.kill(shown(job)["rollout:1"][0]["pid"], signal.SIGKILL)
    job.expect("}\n", 5)
    end.touch()
    assert job.wait() == 0, job.output
    assert hosts_of(job) == {
        "trainer:0": "node0",
        "trainer:1": "node1",
        "rollout:0": "node2",
        "rollout:1": "node2",
    }
    ranks = shown(job)
    assert ranks["trainer:1"][1]["sum"] == 3
    assert ranks["trainer:1"][1]["answers"][1::2] == [
        f"rollout:1 {each['pid']}" for each in ranks["rollout:1"]
    ]
    assert job.stderr.count("restarting only that rank") == 1


def test_with_one_command_a_node_the_trainers_resume_beside_a_role_that_has_ended(two_hosts):
    roles = write_roles(
        two_hosts.folder,
        trainer=member("train=6", "show", nproc=2, nodes=1),
        helper={"command": ["true"], "nodes": 1},
    )
    line = "--roles", roles, *BY_HAND, "--max-restarts", 1, "--state-dir", "state"
    jobs = [two_hosts.launch(host, *line) for host in two_hosts.hosts]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert [starts[0]["resumed"] for starts in shown(jobs[0]).values()] == [3, 3]
    assert "with helper rank 0" in jobs[1].stderr and "trainer rank 0 on node0 raised" in jobs[1].stderr
    assert not any("warning" in job.stderr for job in jobs)
    assert list((two_hosts.folder / "state").glob("step-00000006-*/commit.json"))


def test_nodes_whose_files_differ_are_told(two_hosts):
    def start(**second):
        tables = [member("show"), member("show") | second]
        files = [write_roles(two_hosts.folder, f"{n}.toml", trainer=table) for n, table in enumerate(tables)]
        return [
            two_hosts.launch(host, "--roles", file, *BY_HAND)
            for host, file in zip(two_hosts.hosts, files, strict=True)
        ]

    for job in start(nproc=2):
        assert job.wait() == 2 and "nodes disagree on trainer.nproc" in job.stderr, job.output
    for job in start(env={"A": "b"}, command=member("show", "exit")["command"]):
        assert job.wait() == 0, job.output
        assert "trainer.env differs between nodes" in job.stderr
        assert "argument list of trainer differs between nodes" in job.stderr


def test_under_slurm_the_file_is_read_once_and_the_roles_span_the_allocation(two_hosts, slurm):
    write_roles(
        two_hosts.folder,
        trainer=member("reduce", "ask=server", "show_host", nproc=2),
        server=member("show_host", "listen", "sleep", nodes=1, **SERVICE),
    )
    job = slurm.submit("-N2", "--wrap", "dlaunch --roles /dev/stdin < job.toml")
    assert job.wait() == 0, job.output
    job.stdout = job.output
    assert hosts_of(job) == {"server:0": "node0", **{f"trainer:{n}": f"node{n // 2}" for n in range(4)}}


def test_torchruns_roles_count_their_own_ranks(make_cluster):
    needs.package("torch")
    cluster = make_cluster(3)
    names = "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "RANK", "WORLD_SIZE"
    source = f"import os\nos.write(1, ('result: ' + ' '.join(map(os.getenv, {names})) + '\\n').encode())"
    script = write_script(cluster.folder, source)
    lines = [
        [
            "--nnodes=3",
            f"--node-rank={n}",
            "--master-addr=10.77.0.1",
            f"--role={role}",
            f"--nproc-per-node={nproc}",
            script,
        ]
        for n, (role, nproc) in enumerate([("trainer", 2), ("reader", 1), ("trainer", 1)])
    ]
    found = same_results(TORCHRUN, *lines, hosts=cluster.hosts)
    assert found == ["reader 0 1 2 4", "trainer 0 3 0 4", "trainer 1 3 1 4", "trainer 2 3 3 4"]


# Paddle's parameter server

PARAMETER_SERVER = program("roles/parameter_server.py")


@pytest.fixture(scope="module")
def paddle():
    return needs.side_python("paddle2")


def placed(servers, trainers):
    counts = f"of {servers} servers and {trainers} trainers"
    return [f"server {n} {counts}" for n in range(servers)] + [
        f"trainer {n} {counts} began with 7.0" for n in range(trainers)
    ]


def test_paddles_parameter_server_trains_on_one_host_and_ends(two_hosts, paddle):
    line = "--python", paddle, "--server_num", 1, "--trainer_num", 2, "--log_dir", "ps", PARAMETER_SERVER
    job = two_hosts.launch(two_hosts.hosts[0], *line)
    assert job.wait(110) == 0, job.output
    assert sorted(re.findall("result: (.*)", job.stdout)) == placed(1, 2)
    assert "FatalError" not in job.output
    assert sorted(os.listdir(two_hosts.folder / "ps")) == ["serverlog.0", "workerlog.0", "workerlog.1"]


def test_paddles_parameter_server_trains_on_two_hosts(two_hosts, paddle):
    line = ["--python", paddle, "--run_mode", "ps", "--nnodes", 2, "--master", "node0:6070", PARAMETER_SERVER]
    command = [sys.executable, "-m", "dlaunch"]
    assert results(command, line, line, hosts=two_hosts.hosts) == placed(2, 2)


def test_listed_endpoints_get_the_variables_that_paddles_launcher_gives(two_hosts, paddle):
    names = [
        *(
            "TRAINING_ROLE",
            "PADDLE_ROLE",
            "POD_IP",
            "PADDLE_PORT",
            "PADDLE_TRAINER_ID",
            "PADDLE_TRAINERS_NUM",
        ),
        *("PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_WITH_GLOO"),
        *("PADDLE_GLOO_RENDEZVOUS", "PADDLE_GLOO_HTTP_ENDPOINT"),
    ]
    source = f"""
        import os, sys, time
        with open(sys.argv[1], "a") as file:
            file.write(f"{{list(map(os.getenv, {names}))}}\\n")
        while len(open(sys.argv[1]).readlines()) < 5:
            time.sleep(0.02)
    """
    script, folder = write_script(two_hosts.folder, source), two_hosts.folder
    first, second = (host.address for host in two_hosts.hosts)
    line = ["--servers", f"{second}:7001,{first}:7002", "--gloo_port", 7003]
    line += ["--trainers", f"{first}:7004,{first}:7005,{second}:7004", script]
    theirs = [
        two_hosts.enter_context(
            Job(
                "--host",
                host.address,
                *line,
                "theirs",
                command=[paddle, "-m", "paddle.distributed.launch"],
                wrap=host.wrap,
            )
        )
        for host in two_hosts.hosts
    ]
    ours = [two_hosts.launch(host, *line, "ours") for host in two_hosts.hosts]
    assert [job.wait() for job in (*theirs, *ours)] == [0] * 4, "".join(
        job.output for job in (*theirs, *ours)
    )
    expected, found = (sorted((folder / name).read_text().splitlines()) for name in ("theirs", "ours"))
    assert found == expected and len(found) == 5
