"""`dlaunch status`, `stacks` and `stop` on real jobs."""

import json
import os
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import pexpect
import pytest

from support import needs
from support.hosts import Cluster
from support.jobs import DLAUNCH, ROOT, Job, alive, eventually, run, write_script
from support.programs import copy_program
from support.redis import PASSWORD, free_port
from support.slurm import Slurm

NOBODY = 65534


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def script(tmp_path):
    return copy_program(tmp_path, "control/save_while_held.py")


def status(*args, **options):
    return json.loads(run("status", "--json", *args, **options).stdout)["job"]


def secrets(home):
    return list(home.glob(".local/state/dlaunch/jobs/*/*.secret"))


def test_a_running_job_is_found_shown_and_stopped_without_options(script, home):
    (home / "hold").touch()
    with Job("--nproc", 3, script) as job:
        job.expect("ready", 3)
        pids = {int(rank): int(pid) for rank, pid in re.findall(r"\[(\d)\] ready pid=(\d+)", job.stdout)}
        shown = status()
        assert (shown["state"], shown["live"]) == ("running", True)
        assert {rank["rank"]: rank["pid"] for rank in shown["ranks"]} == pids
        assert all(rank["memory"] > 1 << 20 and rank["cpu_percent"] >= 0 for rank in shown["ranks"])
        assert re.search(rf"1 +{os.uname().nodename} +{pids[1]} +running +\d+% .* MiB", run("status").stdout)

        odd, common = run("stacks").stdout.split("ranks 0, 2 on")
        assert "rank 1 on" in odd and "in load_data" in odd and common.count("in train") == 1

        with Job("status", "--watch", "--json") as watch:
            watch.expect('"running"')
            with Job("stop") as stop:
                job.expect("saving", 3)
                eventually(lambda: "stopping" in json.dumps(status()["nodes"]))
                assert stop.process.poll() is None
                (home / "hold").unlink()
                assert stop.wait() == 0 and "has ended" in stop.stdout
                assert not any(map(alive, pids.values()))
            assert watch.wait() == 0
        assert json.loads(watch.stdout.splitlines()[-1])["job"]["exit_code"] == 143
        assert job.wait() == 143 and job.output.count("saved") == 3
    assert secrets(home) == []

    job_id = shown["job_id"]
    assert re.search(rf"no job of yours is running.*{job_id} +job.py", run("status").stdout, re.DOTALL)
    record = run("status", job_id).stdout
    assert "stopped by `dlaunch stop`" in record
    assert "[bold]x[/nothing] :smile:" in record and "\x1b" not in record
    assert "nothing to stop" in run("stop", job_id).stdout
    assert "ended with status 143" in run("stacks", job_id, expect=1).stderr


@pytest.mark.slow
def test_among_several_jobs_none_is_guessed(script):
    with (
        Job("--nproc", 1, "--job-id", "one", script) as one,
        Job("--nproc", 1, "--job-id", "two", script) as two,
    ):
        one.expect("ready"), two.expect("ready")
        for command in ("status", "stacks", "stop"):
            said = run(command, expect=2).stderr
            assert f"dlaunch {command} JOB_ID" in said and "\none " in said and "\ntwo " in said
        assert status("--store", status("two")["store"])["live"]
        run("stop", "one")
        assert one.wait() == 143
        assert status()["job_id"] == "two"


@pytest.mark.slow
def test_a_killed_job_leaves_its_record_and_a_rerun_keeps_it(script, home):
    with Job("--nproc", 1, "--job-id", "j", script) as job:
        eventually(lambda: any("ready" in path.read_text() for path in home.glob(".local/**/*.json")))
        job.process.kill()
    shown = run("status", "j").stdout
    assert "died without a verdict" in shown and "[0] ready" in shown
    assert secrets(home) == []

    flaky = write_script(
        home, "import os; raise ValueError('try ' + os.environ['TORCHELASTIC_RESTART_COUNT'])"
    )
    assert (
        "dlaunch status j" in run("--nproc", 1, "--job-id", "j", "--max-restarts", 1, flaky, expect=1).stderr
    )
    shown = run("status", "j").stdout
    assert re.search(r"attempt 1 failed.*try 0.*job j failed.*try 1.*1 other run.*died", shown, re.DOTALL)


@pytest.mark.slow
def test_the_record_holds_a_stall_report(home):
    stall = "import dlaunch, signal; c = dlaunch.init(); signal.pause() if c.rank else c.barrier()"
    with Job("--nproc", 2, "--job-id", "j", "--stall-warn", 1, write_script(home, stall)) as job:
        job.expect("no collective has advanced")
        assert re.search(r"0 .* in barrier", run("status").stdout, re.IGNORECASE)
        job.process.kill()
    assert "no collective has advanced" in run("status", "j").stdout


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_watch_redraws_a_terminal_until_the_job_ends(script, no_color):
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    with Job("--nproc", 1, script) as job:
        job.expect("ready")
        with pexpect.spawn(DLAUNCH[0], [*DLAUNCH[1:], "status", "--watch"], env=env, timeout=60) as watch:
            watch.expect("is running")
            job.process.terminate()
            watch.expect(pexpect.EOF)
        assert watch.exitstatus == 0
        assert b"ended with status 143" in watch.before and b"\x1b[2K" in watch.before
        assert bool(re.search(rb"\x1b\[3\dm", watch.before)) != bool(no_color)


def test_a_job_that_waits_for_nodes_is_shown_and_stopped(script, tmp_path):
    store = f"tcp://127.0.0.1:{free_port()}"
    with Job("--nproc", 1, "--nnodes", 2, "--store", store, script) as job:
        job.expect("waiting")
        assert "is waiting to start" in run("status").stdout
        assert "no ranks now" in run("stacks").stdout
        run("stop", "--store", store, env={"XDG_STATE_HOME": str(tmp_path / "none")})
        assert job.wait() == 143


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("status ../nothing", 1, "no record of job ../nothing"),
        ("stop", 1, "no job of yours is running"),
        ("stop --no-auth", 2, "goes with --store"),
        ("status redis://:hunter2@127.0.0.1", 2, "is --store missing"),
        ("status j --store ftp://127.0.0.1", 2, "unsupported store scheme"),
        ("stop j --store tcp://127.0.0.1:{port}", 125, "refused"),
    ],
)
def test_a_mistake_is_named(arguments, code, words, closed_port):
    said = run(*arguments.format(port=closed_port).split(), expect=code).output
    assert words in said and "Traceback" not in said and "hunter2" not in said


def test_a_job_on_redis_is_controlled_with_or_without_its_record(redis, script, tmp_path):
    stranger = {"env": {"XDG_STATE_HOME": str(tmp_path / "none")}}
    launch = ("--nproc", 1, "--nnodes", 2, "--store", redis.url, "--job-id", "j", script)
    with Job(*launch) as first, Job(*launch) as second:
        first.expect("ready"), second.expect("ready")
        assert len(status()["ranks"]) == 2
        assert PASSWORD not in run("status").output
        assert "give the job's id" in run("status", "--store", redis.url, expect=2, **stranger).stderr
        assert "knows no job k" in run("stop", "k", "--store", redis.url, expect=1, **stranger).stderr
        run("stop", "j", "--store", redis.url, **stranger)
        assert (first.wait(), second.wait()) == (143, 143)
    assert status("j", "--store", redis.url, **stranger)["exit_code"] == 143


def test_across_hosts_a_silent_node_is_shown_and_does_not_prevent_a_stop(make_cluster, script):
    cluster = make_cluster(2)
    login = {"wrap": cluster.infra.wrap}
    launch = ("--nproc", 2, "--nnodes", 2, "--store", "tcp://node0:29400", "--node-timeout", 60, script)
    first, second = (cluster.launch(host, "--node-rank", n, *launch) for n, host in enumerate(cluster.hosts))
    first.expect("ready", 2), second.expect("ready", 2)
    assert [rank["host"] for rank in status(**login)["ranks"]] == ["node0", "node0", "node1", "node1"]
    assert "ranks 0, 2-3 on node0, node1" in run("stacks", **login).stdout

    second.process.send_signal(signal.SIGSTOP)
    shown = run("status", **login).stdout
    assert re.search(r"3 +node1 +no answer", shown) and "no answer from node1 (ranks 2-3)" in shown
    with Job("stop", **login) as stop:
        first.expect("saved", 2)
        second.process.send_signal(signal.SIGCONT)
        assert (stop.wait(), first.wait(), second.wait()) == (0, 143, 143), stop.output


def test_another_hosts_loopback_is_never_dialled(make_cluster, script):
    cluster = make_cluster(1)
    host, login = cluster.hosts[0], {"wrap": cluster.infra.wrap}
    job = cluster.launch(host, "--nproc", 1, script)
    job.expect("ready")
    port = status(wrap=host.wrap)["store"].rpartition(":")[2]
    listen = f"import socket; s = socket.create_server(('127.0.0.1', {port}))"
    listen += "; print('up'); s.accept(); print('hit')"
    with Job("-uc", listen, command=[sys.executable], **login) as listener:
        listener.expect("up")
        shown = status(**login)
        assert (shown["state"], shown["live"], len(shown["ranks"])) == ("unknown", False, 1)
        assert "only on node0" in run("stop", expect=125, **login).stderr
        assert "hit" not in listener.stdout


def test_a_slurm_job_is_seen_from_the_login_node_while_it_runs_and_after_its_death(script, home):
    with Cluster(2, home) as cluster, Slurm(cluster) as slurm:
        # A login node cannot see the pids of the compute nodes.
        login = {"wrap": [*cluster.infra.wrap, "unshare", "-pf", "--mount-proc", "--kill-child"]}
        command = shlex.join([*DLAUNCH, "--nproc", "1", str(script)])
        job = slurm.submit("--nodes=2", "--wrap", f"{command}; {command}")
        job.expect("ready", 2)
        assert [rank["host"] for rank in status(job.id, **login)["ranks"]] == ["node0", "node1"]
        run("stop", job.id, **login)

        job.expect("ready", 4)
        assert status(job.id, **login)["live"]
        slurm.ask("scancel", "--signal=KILL", "--full", job.id)
        job.wait()
        eventually(lambda: not status(job.id, **login)["live"])
        shown = run("status", job.id, **login).stdout
        assert re.search(r"1 +node1 +\d+", shown)
        assert re.search(r"1 other run.*stopped by `dlaunch stop`", shown, re.DOTALL)


def as_nobody(folder):
    """Runs a command as another user, who sees our Python and sources even inside a private folder."""
    steps, opened = [], set()
    sources = (ROOT / name for name in ("src", "launcher", "collectives", "store"))
    for number, path in enumerate({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), *sources}):
        closed = next((above for above in reversed(path.parents) if not above.stat().st_mode & 0o001), None)
        if closed:
            kept = folder / f"kept{number}"
            kept.mkdir(exist_ok=True)
            steps.insert(0, f"mount --bind {path} {kept}")
            steps += [] if closed in opened else [f"mount -t tmpfs -o mode=755 none {closed}"]
            steps.append(f"mkdir -p {path}; mount --bind {kept} {path}")
            opened.add(closed)
    steps.append(f'cd /; exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"')
    return ["unshare", "--mount", "sh", "-ec", "; ".join(["umask 022", *steps]), "sh"]


def test_another_user_can_neither_read_the_record_nor_control_the_job(script, monkeypatch):
    needs.root()
    needs.program("setpriv")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours, theirs = folder / "ours", folder / "theirs"
        for path in (folder, ours, ours / ".local", ours / ".local/state", theirs):
            path.mkdir(exist_ok=True)
            path.chmod(0o755)
        os.chown(theirs, NOBODY, NOBODY)
        monkeypatch.setenv("HOME", str(ours))
        other = {"wrap": as_nobody(folder), "env": {"HOME": str(theirs)}}
        store = f"tcp://127.0.0.1:{free_port()}"
        with Job("--nproc", 1, "--job-id", "j", "--store", store, script) as job:
            job.expect("ready")
            (secret,) = eventually(lambda: secrets(ours))
            for path in (secret, secret.with_suffix(".json")):
                assert "denied" in run(path, command=["cat"], expect=1, **other).stderr
            assert "no record" in run("status", "j", expect=1, **{**other, "env": {"HOME": str(ours)}}).stderr
            for command in ("status", "stacks", "stop"):
                assert "token" in run(command, "j", "--store", store, expect=125, **other).stderr
            assert status()["live"] and "saving" not in job.output
