"""--hosts and --hostfile, against a real sshd on pretend hosts."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from dlaunch.launcher.cgroups import usable_cpus
from support import needs
from support.jobs import Job, alive, eventually, run, write_script
from support.programs import copy_program, program
from support.sshd import Logins


@pytest.fixture
def site(make_cluster):
    cluster = make_cluster(3)
    cluster.logins = cluster.enter_context(Logins(cluster))
    copy_program(cluster.folder, "ssh/report.py", "report.py")
    copy_program(cluster.folder, "ssh/sleep.py", "sleep.py")

    def start(*args, on=cluster.infra, env=None, **options):
        return cluster.launch(on, *args, env={**cluster.logins.env, **(env or {})}, **options)

    cluster.start = start
    return cluster


def reports(job):
    assert job.wait(60) == 0, job.output
    found = [json.loads(line.split("] ", 1)[1]) for line in job.stdout.splitlines()]
    return sorted(found, key=lambda report: report["rank"])


def family_of_ranks(job, ranks):
    """Each host's ranks with their guardians and agents, and what the first launcher started."""
    job.expect("up ", ranks)
    family = {}
    for *_, host, pid in map(str.split, job.stdout.splitlines()):
        rank = psutil.Process(int(pid))
        agent = next(p for p in rank.parents() if p.cmdline()[-1].endswith("remote.node"))
        family[host] = [agent, *agent.children(recursive=True)]
    return {**family, "launcher": psutil.Process(job.process.pid).children()}


def wait_until_gone(family):
    everyone = [process for processes in family.values() for process in processes]
    eventually(lambda: not any(alive(process.pid) for process in everyone), 15)


def test_a_job_started_from_outside_gets_its_folder_arguments_and_environment(site):
    (site.folder / "hosts").write_text("node1 slots=2\nroot@node0\nnode2:1\n")
    arguments = ["two words", "$(touch oops); 'x\"", "", "é\n"]
    env = {"MINE": "a 'b'\n$c", "CUDA_VISIBLE_DEVICES": "7", "DISPLAY": ":9", "GLOO_SOCKET_IFNAME": "mine0"}
    options = ["--hostfile", "hosts", "--nproc", 3, "--log-dir", "logs", "--report", "end.json"]
    job = site.start(*options, "report.py", *arguments, env={**env, "RANK": "99"})
    ranks = reports(job)
    assert [rank["host"] for rank in ranks] == ["node1"] * 2 + ["node0"] * 3 + ["node2"]
    for rank in ranks:
        assert (rank["cwd"], rank["argv"]) == (str(site.folder), arguments)
        assert [name for name, value in env.items() if rank["env"].get(name) == value] == ["MINE"]
    said = [line for line in job.stderr.splitlines() if "waiting" not in line]
    assert [line for line in said if "to stderr" not in line] == [line for line in said if "6 ranks" in line]
    assert len(said) == 7
    assert json.loads((site.folder / "end.json").read_text())["ok"]
    assert len(list(site.folder.glob("logs/*/attempt-0/rank-*.log"))) == 6
    assert not (site.logins.folder / "no-home").exists()


@pytest.mark.parametrize("first", ["localhost", "node0"])
def test_the_launching_host_needs_no_ssh_and_its_rank_0_reads_stdin(site, first):
    site.logins.at_login(site.hosts[0], "exit 1")
    (site.folder / "input").write_text("typed\n")
    with open(site.folder / "input") as stdin:
        job = site.start("--hosts", f"{first},node1", "report.py", on=site.hosts[0], stdin=stdin)
    assert [(rank["host"], rank["stdin"]) for rank in reports(job)] == [("node0", "typed\n"), ("node1", "")]


@pytest.mark.parametrize("hosts", ["first,node1", "first,localhost", "[fd77::1]:1,fd77::2"])
def test_the_store_is_found_behind_an_ssh_alias_or_an_ipv6_address(site, hosts):
    job = site.start("--hosts", hosts, "report.py", on=site.hosts[1])
    assert [rank["host"] for rank in reports(job)] == ["node0", "node1"]


def test_torch_reduces_across_hosts_when_the_first_is_localhost(site):
    needs.package("torch")
    job = site.start("--hosts", "localhost:2,node1", program("ssh/torch_sum.py"), on=site.hosts[0])
    assert job.wait() == 0, job.output
    assert sorted(job.stdout.splitlines()) == ["[0] 6", "[1] 6", "[2] 6"]


def test_a_failure_has_one_verdict_and_its_own_exit_status(site):
    write_script(
        site.folder, "import os, sys, time\nsys.exit(7) if os.getenv('RANK') == '1' else time.sleep(99)"
    )
    job = site.start("--hosts", "node[0-2]", "--max-restarts", 1, "--report", "end.json", "job.py")
    assert job.wait(60) == 7, job.output
    assert job.stderr.count("attempt 1 failed") == job.stderr.count("3 ranks on 3 nodes") - 1 == 1
    assert job.stderr.count("failed: rank 1 on node1") == 2
    report = json.loads((site.folder / "end.json").read_text())
    assert (report["attempts"], report["cause"]["host"]) == (2, "node1")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_every_rank_once(site, signum):
    job = site.start("--hosts", "node0:2,node1", "sleep.py", on=site.hosts[0])
    family = family_of_ranks(job, 3)
    job.process.send_signal(signal.SIGUSR1)
    job.expect("got SIGUSR1", 3)
    job.process.send_signal(signum)
    assert job.wait(30) == 128 + signum, job.output
    assert job.stdout.count(f"got {signum.name}") == 3
    assert job.stdout.count("got ") == 6
    assert job.stderr.count("was stopped by") == 1
    wait_until_gone(family)


def test_no_command_line_holds_the_token_and_sigkill_leaves_nothing(site):
    job = site.start("--hosts", "node[0-2]", "sleep.py", on=site.hosts[1], env={"DLAUNCH_TOKEN": "hush-hush"})
    family = family_of_ranks(job, 3)
    assert not [p for processes in family.values() for p in processes if "hush-hush" in str(p.cmdline())]
    job.process.kill()
    wait_until_gone(family)


def test_nodes_end_when_the_link_to_the_launcher_drops(site):
    job = site.start("--hosts", "node0,node1", "--node-timeout", 3, "sleep.py")
    family = family_of_ranks(job, 2)
    site.isolate(site.infra)
    assert job.wait(30) == 125
    assert "lost node" in job.stderr
    wait_until_gone(family)


def test_a_killed_node_ends_the_job_without_the_node_timeout(site):
    job = site.start("--hosts", "node0,node1", "--node-timeout", "5m", "sleep.py")
    family = family_of_ranks(job, 2)
    family["node1"][0].kill()
    assert job.wait(30) == 125
    assert "lost node1" in job.stderr
    wait_until_gone(family)


def test_a_spare_replaces_a_lost_node(site):
    options = ["--nnodes", 2, "--max-restarts", 1, "--node-timeout", 3]
    job = site.start("--hosts", "node[0-2]", *options, "sleep.py")
    family = family_of_ranks(job, 2)
    assert sorted(family) == ["launcher", "node0", "node1"]
    family["node1"][0].kill()
    job.expect("[1] up node2")
    job.process.terminate()
    assert job.wait(30) == 143, job.output


@pytest.mark.parametrize("lost", ["node0", "node1"])
def test_a_lost_node_that_nothing_can_replace_ends_the_job_at_once(site, lost):
    job = site.start("--hosts", "node0,node1", "--node-timeout", "5m", "--max-restarts", 3, "sleep.py")
    family = family_of_ranks(job, 2)
    (site.logins.folder / "user.pub").write_text("")
    family[lost][0].kill()
    assert job.wait(30) == 125
    assert f"failed: lost {lost}" in job.stderr
    assert ("served the store" in job.stderr) == (lost == "node0")
    assert ("node1 has not come back" in job.stderr) == (lost == "node1")
    assert (site.logins.folder / "log-node1").read_text().count("authenticating user") == (lost == "node1")
    wait_until_gone(family)


def test_an_elastic_job_takes_back_a_host_whose_link_was_down(site):
    options = ["--nnodes", "1:2", "--max-restarts", 1, "--node-timeout", 3, "--last-call", 0.5]
    job = site.start("--hosts", "node0,node1", *options, "sleep.py")
    job.expect("up node1")
    site.isolate(site.hosts[1])
    job.expect("logging in to node1 again")
    before = job.stdout.count("up node1")
    site.heal()
    job.expect("[1] up node1", before + 1)
    family = job.descendants()
    job.process.terminate()
    assert job.wait(30) == 143, job.output
    assert not any(alive(process.pid) for process in family)


def test_a_job_waits_for_a_lost_host_until_the_join_timeout(site):
    options = ["--max-restarts", 3, "--node-timeout", "5m", "--join-timeout", 8]
    job = site.start("--hosts", "node0,node1", *options, "sleep.py")
    family_of_ranks(job, 2)["node1"][0].kill()
    job.expect("[1] up node1", 2)
    site.logins.at_login(site.hosts[1], "echo still booting >&2; exit 1")
    rank = psutil.Process(int(job.stdout.rpartition("up node1 ")[2].split()[0]))
    next(p for p in rank.parents() if p.cmdline()[-1].endswith("remote.node")).kill()
    assert job.wait(30) == 125
    assert "failed: lost node1" in job.stderr and "still booting" in job.stderr, job.stderr


def test_a_frozen_node_that_serves_the_store_does_not_keep_the_launcher(site):
    job = site.start("--hosts", "node0,node1", "--node-timeout", 3, "sleep.py")
    family = family_of_ranks(job, 2)
    site.callback(family["node0"][0].kill)
    family["node0"][0].suspend()
    assert job.wait(40) == 125
    assert "failed: lost node0: its launcher did not answer" in job.stderr


def test_term_to_the_node_that_serves_the_store_ends_an_elastic_job_and_says_why(site):
    job = site.start("--hosts", "node[0-2]", "--nnodes", "2:3", "sleep.py")
    family_of_ranks(job, 3)["node0"][0].terminate()
    assert job.wait(30) == 143, job.output
    assert "This node served the store" in job.stderr and "attempt 2" not in job.stderr


@pytest.mark.parametrize("shared_home", [True, False])
@pytest.mark.parametrize("launched_on", ["infra", "node0"])
def test_the_job_is_one_record_and_is_found_where_it_was_started(site, shared_home, launched_on):
    (home := site.folder / "home").mkdir()
    for host in site.hosts if shared_home else ():
        site.logins.at_login(host, f"export HOME={home}")
    where = {"on": site.infra if launched_on == "infra" else site.hosts[0], "env": {"HOME": str(home)}}

    def command(*args):
        done = site.start(*args, **where)
        assert done.wait(30) == 0, done.output
        return done.stdout

    job = site.start("--hosts", "node[0-2]", "sleep.py", **where)
    job.expect("up ", 3)
    status = json.loads(command("status", "--json"))
    assert (status["job"]["live"], status["others"]) == (True, [])
    assert sorted((node["host"], node["answered"]) for node in status["job"]["nodes"]) == [
        (host.name, True) for host in site.hosts
    ]
    assert "ranks 0-2 on node0, node1, node2" in command("stacks")
    assert "ranks 1-2" in command("profile", "--ranks", "1-2", "--seconds", 0.2, "-o", home / "p.json")
    assert "sleep.py" in (home / "p.json").read_text()
    assert "has ended" in command("stop")
    assert job.wait(30) == 143
    status = json.loads(command("status", status["job"]["job_id"], "--json"))
    assert (status["job"]["state"], status["job"]["exit_code"], status["others"]) == ("ended", 143, [])
    assert sorted(node["host"] for node in status["job"]["nodes"]) == ["node0", "node1", "node2"]
    assert [lines[-1] for lines in status["job"]["output"].values()] == ["got SIGTERM"] * 3


@pytest.mark.parametrize(("nnodes", "hosts"), [("2", "nosuch,node[0-2]"), ("2:3", "node0,nosuch,node1")])
def test_a_host_that_can_be_spared_may_fail_to_start(site, nnodes, hosts):
    job = site.start("--hosts", hosts, "--nnodes", nnodes, "--last-call", 0, "report.py")
    assert [rank["host"] for rank in reports(job)] == ["node0", "node1"]
    assert "warning: cannot start on nosuch" in job.stderr


def test_a_host_that_cannot_start_is_named_with_the_cause_and_the_fix(site):
    def refused(host, *words, status=125, **options):
        job = site.start("--hosts", f"node0,{host}", "--join-timeout", "1h", "sleep.py", **options)
        assert job.wait(30) == status, job.output
        assert all(word in job.stderr for word in (f"cannot start on {host}", *words)), job.stderr
        assert not job.stdout
        assert "Traceback" not in job.stderr

    node1, node2 = site.hosts[1:]
    refused("nosuch", "Could not resolve hostname", "Check the name")
    refused("nobody@node1", "Permission denied", "ssh-copy-id nobody@node1")
    refused("infra", "Connection refused", "Start sshd", on=site.hosts[0])
    strangers = {"DLAUNCH_SSH": site.logins.env["DLAUNCH_SSH"] + " -o UserKnownHostsFile=/dev/null"}
    refused("node1", "Host key verification failed", "accept its host key", on=site.hosts[0], env=strangers)
    refused("node1", "cannot run no-ssh", on=site.hosts[0], env={"DLAUNCH_SSH": "no-ssh"})

    (site.folder / "other").mkdir()
    (site.folder / "other" / "dlaunch.py").touch()
    site.logins.at_login(node1, f"export PYTHONPATH={site.folder}/other")
    refused("node1", "pip install dlaunch")

    node2.sh(f"mount --bind /dev/null {sys.executable}")
    refused("node2", f"at the same path: {sys.executable}")

    site.logins.at_login(node1, f"mount -t tmpfs none {site.folder.parent}")
    refused("node1", f"cannot enter the folder {site.folder}", status=2)


def test_a_login_that_hangs_is_named_and_given_up(site):
    site.logins.at_login(site.hosts[1], "cat > /dev/null; exit")
    job = site.start("--hosts", "localhost,node1", "--join-timeout", 6, "sleep.py")
    assert job.wait(30) == 124
    assert "waiting for the login to" in job.stderr
    assert "cannot start on node1: no answer" in job.stderr


def test_localhost_rehearses_several_nodes_without_ssh(tmp_path):
    script = program("ssh/report.py")
    options = {"env": {"DLAUNCH_SSH": "false", "OMP_NUM_THREADS": ""}, "stdin": subprocess.DEVNULL}
    with (
        Job("--hosts", "localhost:2,localhost:2", script, **options) as job,
        Job("--hosts", "localhost,localhost", script, **options) as beside,
    ):
        assert [rank["env"]["GROUP_RANK"] for rank in reports(job)] == ["0", "0", "1", "1"]
        threads = [int(rank["env"]["OMP_NUM_THREADS"]) for rank in reports(beside)]
        assert threads == [max(1, usable_cpus() // 2)] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--hosts", "localhost:2", "--nproc", 4], "--nproc 4 contradicts the 2 slots of localhost"),
        (["--hosts", "localhost", "--nnodes", "2:3"], "the list has 1 host"),
        (["--hosts", "localhost", "--node-rank", 0], "leave --node-rank out"),
        (["--hosts", "localhost", "--hostfile", "hosts"], "give only one"),
        (["--hosts", "localhost", "--job-id", "default"], "leave --job-id out"),
        (["--hosts", "localhost", "--store", "redis://127.0.0.1:1", "--no-auth"], "is for a tcp:// store"),
        (["--hosts", ""], "names no host"),
        (["--hosts", "localhost,localhost"], "cannot open the script absent.py"),
    ],
)
def test_a_wrong_request_is_refused_once(options, words):
    assert run(*options, "absent.py", expect=2).stderr.count(words) == 1
