"""--sync, to hosts that have neither the working folder nor the launcher's home, and to this machine."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import needs
from support.jobs import Job, alive, eventually, run, write_script
from support.programs import copy_program
from support.sshd import Logins

LARGE = 4 << 20


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "work" / "project").mkdir(parents=True)
    subprocess.run([needs.program("git"), "init", "-q", folder], check=True)
    copy_program(folder, "sync/train.py", "train.py")
    (folder / "lib").mkdir()
    (folder / "lib" / "version.py").write_text("NUMBER = 1\n")
    (folder / "config").write_text("one")
    (folder / "notes.txt").write_text("mine\n")
    (folder / "weights").write_bytes(random.Random(1).randbytes(LARGE))
    (folder / ".gitignore").write_text("secret\n")
    (folder / "secret").write_text("hush")
    return folder


def arguments(project):
    env = ["--env", f"ORDERS={project.parents[1]}", "--env", f"PYTHONPATH={project}/lib"]
    return ["--sync", "--no-prefix", *env, project / "train.py", f"--config={project}/config"]


def attempt(job, number, ranks):
    job.expect('"version"', number * ranks)
    lines = job.stdout.splitlines()[(number - 1) * ranks : number * ranks]
    return sorted(map(json.loads, lines), key=lambda facts: facts["host"])


def agent_of(facts):
    process = psutil.Process(facts["agent"])
    return next(p for p in process.parents() if p.cmdline()[-1].endswith("remote.node"))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_a_job_keeps_its_snapshot_until_dlaunch_restart_and_leaves_only_its_outputs(make_cluster, project):
    cluster = make_cluster(3)
    logins, here = cluster.enter_context(Logins(cluster)), cluster.hosts[0]
    for host in cluster.hosts[1:]:  # they share a home, but not the launcher's
        host.sh(f"mount -t tmpfs none {project.parent}")
        logins.at_login(host, f"export HOME={cluster.folder}/shared")
    # As in a large repository, a snapshot takes longer than a node may take to answer `dlaunch restart`.
    (tools := cluster.folder / "tools").mkdir()
    slow_git = f'#!/bin/sh\n[ -e {tools}/slow ] && sleep 1.2\nexec {needs.program("git")} "$@"\n'
    write_script(tools, slow_git, "git").chmod(0o755)
    env = {**logins.env, "HOME": str(cluster.folder), "PATH": f"{tools}:{os.environ['PATH']}"}

    def start(*args):
        return cluster.enter_context(Job(*args, wrap=[*here.wrap[:-1], project], env=env))

    def received():
        path = "/sys/class/net/{}/statistics/rx_bytes"
        return sum(int(host.sh(f"cat {path.format(host.interface)}")) for host in cluster.hosts[1:])

    def seen(number):
        return {(each["version"], each["config"], each["starts"]) for each in attempt(job, number, 3)}

    options = ["--max-restarts", 2, "--log-dir", "logs", "--preload", "version"]
    job = start("--hosts", "node[0-2]", *options, *arguments(project))
    assert seen(1) == {(1, "one", 1)}
    assert LARGE < received() < 1.5 * LARGE
    local, remote, other = (Path(each["cwd"]) for each in attempt(job, 1, 3))
    assert local != remote == other and not (remote / "secret").exists()
    assert f"relative outputs land in {remote} on node1, node2" in job.stderr
    assert f"--log-dir is {project}/logs on node0" in job.stderr

    (project / "lib" / "version.py").write_text("NUMBER = 2\n")
    (project / "config").write_text("two")
    (project / "notes.txt").write_text("edited\n")
    agent_of(attempt(job, 1, 3)[1]).kill()
    assert seen(2) == {(1, "one", 2)}

    source = (project / "train.py").read_text()
    (project / "train.py").write_text("def (")
    refused = start("restart")
    assert refused.wait() == 125 and "SyntaxError" in refused.stderr, refused.output
    (project / "train.py").write_text(source)
    (tools / "slow").touch()
    assert start("restart").wait() == 0
    (tools / "slow").unlink()
    assert seen(3) == {(2, "two", 3)}
    assert "not updating what the job itself has written: notes.txt" in job.stderr

    (project / "config").write_text("three")
    agent_of(attempt(job, 3, 3)[2]).kill()
    assert seen(4) == {(2, "two", 4)}

    (cluster.folder / "end").touch()
    assert job.wait() == 0, job.output
    assert files_in(local) == ["logs", "notes.txt", "starts-0"]
    assert files_in(remote) == ["logs", "starts-1", "starts-2"]
    assert (local / "notes.txt").read_text() == "mine\n" + "the job's\n" * 4
    assert (project / "notes.txt").read_text() == "edited\n"
    assert len(list(remote.glob("logs/*/attempt-*/rank-*.log"))) == 8
    assert f"outputs are in {local} on node0" in job.stderr

    job = start("--hosts", "node1", *arguments(project))
    assert job.wait() == 0, job.output
    assert received() < 1.5 * LARGE
    assert Path(attempt(job, 1, 1)[0]["cwd"], "notes.txt").read_text() == "edited\nthe job's\n"


@pytest.mark.parametrize("victim", ["launcher", "node"])
def test_the_next_job_clears_what_a_killed_one_left_and_not_what_a_running_one_uses(project, victim):
    command, options = ["--hosts", "localhost", *arguments(project)], {"cwd": project}
    with Job(*command, **options) as killed, Job(*command, **options) as running:
        left, used = (Path(attempt(job, 1, 1)[0]["cwd"]) for job in (killed, running))
        agent = agent_of(attempt(killed, 1, 1)[0])
        (agent if victim == "node" else killed.process).kill()
        eventually(lambda: not alive(agent.pid))
        assert run("--hosts", "localhost", "--sync", "cat", "notes.txt", **options).stdout == "mine\n"
        assert files_in(left) == ["notes.txt", "starts-0"]
        assert (used / "train.py").exists()
        assert sorted(os.listdir(left.parent)) == sorted([left.name, used.name])


def test_a_second_launch_resumes_from_a_relative_state_dir_and_imports_the_snapshots_package(tmp_path):
    (package := tmp_path / "project" / "src" / "model").mkdir(parents=True)
    (package / "__init__.py").touch()
    source = """
        import dlaunch, model
        state = dlaunch.State({"n": 0})
        print(state.step, model.__file__)
        for _ in state.steps(2):
            pass
        """
    write_script(folder := tmp_path / "project", source)
    # As `pip install -e` does, by a .pth file.
    write_script(tmp_path, f"import sys; sys.path.append({str(package.parent)!r})", "sitecustomize.py")
    for step in "02":
        options = ["--hosts", "localhost", "--sync", "--state-dir", "kept"]
        job = run(*options, "job.py", cwd=folder, env={"PYTHONPATH": str(tmp_path)})
        snapshot = re.search(r"land in (\S+)", job.stderr)[1]
        assert job.stdout.split() == [step, f"{snapshot}/src/model/__init__.py"]
        assert "snapshot of 2 files" in job.stderr


@pytest.mark.parametrize(
    ("words", "env", "said"),
    [
        ("train.py", {}, "--sync sends this folder to the hosts of --hosts"),
        ("train.py", {"SLURM_JOB_ID": "1"}, "not under Slurm"),
        ("--hosts localhost secret", {}, "git add --force secret"),
        (f"--hosts localhost {sys.executable} train.py", {"PATH": "/nowhere"}, "install git"),
    ],
    ids=["no hosts", "slurm", "ignored", "no git"],
)
def test_a_wrong_request_is_refused_with_the_fix(project, words, env, said):
    assert said in run("--sync", *words.split(), cwd=project, env=env, expect=2).stderr


def test_an_ignored_argument_and_the_outputs_that_stay_behind_are_named(project):
    job = run("--hosts", "localhost", "--sync", "touch", "config", "./secret", "new", "lib/", cwd=project)
    assert "does not send ./secret, so" in job.stderr
    folder = re.search(r"outputs are in (\S+) on localhost\n.*give their absolute path", job.stderr)[1]
    assert files_in(folder) == ["config", "new", "secret"]


def test_a_host_without_room_says_so(make_cluster, project):
    cluster = make_cluster(0)
    cluster.infra.sh("mkdir small; mount -t tmpfs -o size=1m none small")
    options = ["--hosts", "localhost", "--env", f"XDG_DATA_HOME={cluster.folder}/small", *arguments(project)]
    job = run(*options, wrap=[*cluster.infra.wrap[:-1], project], expect=125)
    assert "No space left on device; make room there" in job.stderr and "Traceback" not in job.stderr
