"""`--detach`, `dlaunch logs` and `dlaunch list` on real jobs."""

import contextlib
import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pexpect
import psutil
import pytest

from support.jobs import DLAUNCH, Job, alive, eventually, run, write_script
from support.programs import copy_program
from support.sshd import Logins

COMMAND = shlex.join(DLAUNCH)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """It is the working folder too. Detached jobs are found by their records, and end with the test."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("in_phases.py", "numbered.py"):
        copy_program(tmp_path, f"logs/{name}", name)
    yield tmp_path
    for pid in agents(tmp_path):
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).cwd() == str(tmp_path):
                process.kill()


def agents(home):
    return [json.loads(path.read_text())["process"]["pid"] for path in home.rglob("jobs/*/*.json")]


def kept(home):
    return list((home / ".local/state/dlaunch/jobs").glob("*/**/*"))


def listed(**options):
    return json.loads(run("list", "--json", **options).stdout)["jobs"]


def whole_output(rank, attempts=1):
    lines = [f"out {rank} attempt {attempt}" for attempt in range(attempts)]
    return [*lines, *(f"line {number} of {rank}" for number in range(2000)), f"last of {rank}"]


def assert_whole(text, ranks, attempts=1):
    lines = text.splitlines()
    for rank in range(ranks):
        assert [line[4:] for line in lines if line.startswith(f"[{rank}] ")] == whole_output(rank, attempts)
    assert len(lines) == ranks * len(whole_output(0, attempts))


def test_a_detached_job_is_followed_across_a_restart_and_kept_in_private(home):
    secrets = "--env HF_TOKEN=hunter2 in_phases.py 1 --api-key hunter3 --lr 0.1"
    # The shell reads both pipes to their ends.
    line = f"id=$({COMMAND} --detach --nproc 2 --max-restarts 1 --report r.json {secrets} 7>&1); echo $id"
    started = subprocess.run(["sh", "-c", line], capture_output=True, text=True, timeout=60)
    job_id = started.stdout.strip()
    assert re.fullmatch(r"[0-9a-f]{6}", job_id) and f"job {job_id}: 2 ranks" in started.stderr
    assert [(job["job_id"], job["state"]) for job in listed()] == [(job_id, "running")]

    with Job("logs", job_id, "--follow") as follower:
        follower.expect("attempt 0", 4)
        head = f"{COMMAND} logs -f --rank 1 | head -n 1; exit ${{PIPESTATUS[0]}}"
        first = subprocess.run(["bash", "-c", head], capture_output=True, text=True, timeout=60)
        assert (first.returncode, first.stdout) == (0, "[1] out 1 attempt 0\n")
        assert first.stderr in ("", "[1] err 1 attempt 0\n")
        (home / "go").touch()
        assert follower.wait() == 0
    assert json.loads((home / "r.json").read_text())["ok"]
    assert_whole(follower.stdout, 2, attempts=2)
    assert re.search(r"err 1 attempt 0.*ValueError.*attempt 1 failed.*err 1 attempt 1", follower.stderr, re.S)
    later = run("logs")
    assert (later.stdout, later.stderr) == (follower.stdout, follower.stderr)
    assert run("logs", job_id, "--rank", 1).stdout.splitlines() == [f"[1] {x}" for x in whole_output(1, 2)]
    assert "no rank 2, but ranks 0-1" in run("logs", "--rank", 2, expect=2).stderr

    for path in kept(home):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        assert path.is_dir() or b"hunter" not in path.read_bytes()
    assert "--env HF_TOKEN=*** in_phases.py 1 --api-key *** --lr 0.1" in run("list").stdout


def test_any_running_job_is_followed_but_keeps_only_its_record(home):
    with Job("--nproc", 2, "--job-id", "j", "in_phases.py", 0) as job:
        job.expect("attempt 0", 4)
        assert sorted(run("logs").stdout.splitlines()) == ["[0] out 0 attempt 0", "[1] out 1 attempt 0"]
        with Job("logs", "-f") as follower:
            follower.expect("attempt 0", 4)
            (home / "go").touch()
            assert job.wait() == follower.wait() == 0
    assert_whole(follower.stdout, 2)
    assert follower.stderr.endswith(" attempt 0\n")
    assert not any(path.is_dir() or b"line 1000 " in path.read_bytes() for path in kept(home))
    last = run("logs", "j", "--follow", "--rank", 0)
    assert last.stdout.endswith("[0] last of 0\n") and "[1]" not in last.stdout
    assert "only the last lines of rank 0" in last.stderr


def test_each_run_of_a_sweep_is_listed_and_has_its_own_logs(home):
    (home / "go").touch()
    for failures, status in ((1, 1), (0, 0)):
        run(
            "--nproc",
            2,
            "--job-id",
            "j",
            "--log-dir",
            "logs",
            "in_phases.py",
            failures,
            "\x1b[2J",
            expect=status,
        )
    good, bad = listed()
    assert (good["exit_code"], good["cause"], bad["exit_code"], bad["folder"]) == (0, "", 1, str(home))
    shown = run("list").stdout
    assert re.search(rf"^{bad['run']} .* failed .* in_phases.py 1 .*ValueError: bad .*\[bold\]$", shown, re.M)
    assert "\x1b" not in shown
    failed = run("logs", bad["run"])
    assert "[1] Traceback" in failed.stdout and "job j failed" in failed.stderr
    assert "only the last" not in failed.stderr
    latest = run("logs", "j")
    assert_whole(re.sub(r".*err \d attempt.*\n", "", latest.stdout), 2)
    assert good["run"] in latest.stderr


@pytest.mark.parametrize("options", [["--detach"], []], ids=["detached", "attached"])
def test_following_ends_when_the_job_is_killed(home, options):
    with Job(*options, "in_phases.py", 0):
        (pid,) = eventually(lambda: agents(home))
        with Job("logs", "-f") as follower:
            follower.expect("attempt 0", 2)
            os.kill(pid, signal.SIGKILL)
            assert follower.wait() == 0
    assert follower.stdout == "out 0 attempt 0\n" and "died without a verdict" in follower.stderr


def test_a_job_that_does_not_start_gives_its_error_and_no_id(home, closed_port):
    waiting = ["--detach", "--nnodes", 2, "--store", f"tcp://127.0.0.1:{closed_port}"]
    for job, said in [
        (run("--detach", "absent.py", expect=2), "absent.py"),
        (run("--detach", "numbered.py", env={"HOME": str(home / "no")}, expect=2), "set XDG_STATE_HOME"),
        (run(*waiting, "--join-timeout", 0.5, "numbered.py", expect=124), "job default failed"),
    ]:
        assert job.stdout == "" and said in job.stderr and "Traceback" not in job.stderr
    with Job(*waiting, "numbered.py") as job:
        job.expect("waiting")
        family = job.descendants()
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130 and job.stdout == ""
    assert not any(alive(member.pid) for member in family)


def test_roles_are_named_and_chosen(home):
    (home / "go").touch()
    command = 'command = ["in_phases.py", "0"]'
    (home / "job.toml").write_text(f"[trainer]\n{command}\nnproc = 1\n[rollout]\n{command}\nnproc = 2\n")
    run("--detach", "--roles", "job.toml")
    assert {line.split()[0] for line in run("logs", "-f", "--rank", "rollout").stdout.splitlines()} == {
        "[rollout:0]",
        "[rollout:1]",
    }
    assert run("logs", "--rank", "rollout:1").stdout.splitlines() == [
        f"[rollout:1] {x}" for x in whole_output(1)
    ]
    assert "trainer rank 0 and rollout ranks 0-1; name one" in run("logs", "--rank", 1, expect=2).stderr
    run("--roles", "job.toml")
    assert "[trainer:0] last of 0" in run("logs").stdout
    assert run("list").stdout.count("--roles job.toml  (trainer, rollout)") == 2


def test_a_script_keeps_the_name_of_a_new_command(home):
    for name in ("logs", "list"):
        write_script(home, f"#!{sys.executable}\nprint('mine')", name).chmod(0o755)
        assert run(name).stdout == "mine\n"


def numbers(path):
    with open(path, "rb") as file:
        lines = [(int(line), len(line)) for line in file]
    assert {size for _, size in lines} == {1024}
    return [number for number, _ in lines]


@pytest.mark.slow
def test_the_oldest_output_goes_at_the_limit_and_a_follower_loses_none(home):
    count = 125 << 10
    run("--detach", "numbered.py", count, "more")
    with open("out", "wb") as out, Job("logs", "-f", stdout=out) as follower:
        follower.expect("ready")
        (home / "go").touch()
        eventually(lambda: os.path.getsize("out") == count * 512)  # so it is never a whole limit behind
        (home / "more").touch()
        assert follower.wait() == 0
    assert numbers("out") == list(range(count))
    assert 96 << 20 < sum(path.stat().st_size for path in kept(home)) <= 100 << 20
    with open("out", "wb") as out:
        assert "older output" in run("logs", stdout=out).stderr
    assert (rest := numbers("out")) == list(range(count - len(rest), count)) and len(rest) > 95 << 10
    for path in (Path("out"), *filter(Path.is_file, kept(home))):
        path.unlink()


def test_a_full_home_refuses_the_start_or_keeps_the_newest_output(home, make_cluster):
    cluster = make_cluster(0)
    (home / "go").touch()
    cluster.infra.sh("mkdir .local; mount -t tmpfs -o size=6m none .local; fallocate -l 6m .local/filler")
    here = {"wrap": cluster.infra.wrap}
    assert "No space left" in run("--detach", "numbered.py", 1, expect=2, **here).stderr
    cluster.infra.sh("rm .local/filler go")
    run("--detach", "numbered.py", 20_000, "go", **here)
    (home / "go").touch()
    eventually(lambda: listed(**here)[0]["state"] != "running")
    assert run("logs", **here).stdout.split()[-1] == "19999"


def test_nodes_without_a_shared_home_are_read_through_the_store_with_the_token(home, make_cluster):
    cluster = make_cluster(2)
    store, token = ["--store", "tcp://node0:29400"], {"DLAUNCH_TOKEN": "sesame-sesame"}
    homes = [{"XDG_STATE_HOME": str(home / name)} for name in ("0", "1", "infra")]
    starts = [
        cluster.launch(host, "--detach", "--nnodes", 2, *store, "in_phases.py", 0, env=own | token)
        for host, own in zip(cluster.hosts, homes, strict=False)
    ]
    assert [(job.wait(), job.stdout) for job in starts] == [(0, "default\n")] * 2
    refused = cluster.launch(cluster.infra, "logs", *store, env={**homes[2], "DLAUNCH_TOKEN": "wrong-wrong"})
    followers = [
        cluster.launch(cluster.hosts[1], "logs", "-f", env=homes[1]),
        cluster.launch(cluster.infra, "logs", "-f", *store, env=homes[2] | token),
    ]
    assert refused.wait() == 125 and refused.stdout == ""
    for follower in followers:
        follower.expect("attempt 0", 4)
    (home / "go").touch()
    for follower in followers:
        assert follower.wait() == 0 and "breaks off" not in follower.stderr
        assert_whole(follower.stdout, 2)
    assert "only the output of node1" in run("logs", env=homes[1]).stderr


def test_a_job_on_listed_hosts_outlives_the_login_and_its_shared_connection(home, make_cluster):
    cluster = make_cluster(3)
    logins = cluster.enter_context(Logins(cluster))
    ssh, config = logins.env["DLAUNCH_SSH"], logins.folder / "config"
    config.write_text(
        f"Host node1\nControlMaster auto\nControlPath /dev/shm/master\nHost *\n{config.read_text()}"
    )
    logins.at_login(cluster.hosts[0], f"cd {home}; export HOME={home} DLAUNCH_SSH={shlex.quote(ssh)}")
    script = (
        f"{ssh} -N node1 & until test -S /dev/shm/master; do sleep 0.05; done; "
        f"{COMMAND} --detach --hosts node1,node2 --no-prefix in_phases.py 0; echo status=$?; cat"
    )
    words = [*cluster.infra.wrap, *shlex.split(ssh), "-tt", "node0", script]
    with pexpect.spawn(words[0], words[1:], encoding="utf-8", timeout=60) as terminal:
        terminal.expect(r"([0-9a-f]{6})\s+status=0")
        job_id = terminal.match[1]
        terminal.kill(signal.SIGKILL)
    eventually(lambda: not cluster.hosts[0].sh("ls /dev/shm"), what="the end of the shared connection")
    follower = cluster.launch(cluster.hosts[0], "logs", job_id, "--follow")
    follower.expect("attempt 0", 4)
    (home / "go").touch()
    assert follower.wait() == 0 and len(follower.stdout.splitlines()) == 2 * len(whole_output(0))
    assert run("logs", "--rank", 1).stdout.splitlines() == whole_output(1)
    assert [(job["exit_code"], job["hosts"]) for job in listed()] == [(0, ["node1", "node2"])]

    (home / "go").unlink()
    job = cluster.launch(cluster.infra, "--hosts", "node1,node2", "in_phases.py", 0, env=logins.env)
    job.expect("attempt 0", 4)
    follower = cluster.launch(cluster.infra, "logs", "--follow")
    follower.expect("attempt 0", 4)
    (home / "go").touch()
    assert job.wait() == follower.wait() == 0
    assert_whole(follower.stdout, 2)
    assert follower.stderr.count("2 ranks on 2 nodes") == 1
