"""`dlaunch profile`, workers in `stacks`, and what ranks use, on real jobs."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import devices, needs
from support.jobs import Job, eventually, pids, run, write_script
from support.programs import program

MIB = 1 << 20
FAMILY = program("sampling/family.py")
WITHOUT_PTRACE = [sys.executable, program("stalls/without_ptrace.py")]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def functions_in(path):
    """By the name of each profile in a speedscope file."""
    document = json.loads(Path(path).read_text())
    names = [frame["name"] for frame in document["shared"]["frames"]]
    return {
        one["name"]: {names[at] for stack in one["samples"] for at in stack} for one in document["profiles"]
    }


def profile(*args, **options):
    run("profile", "--seconds", 1, "--output", "out.json", *args, **options)
    return functions_in("out.json")


def without_capability():
    """A process that is not "dumpable" can then be read by no other."""
    return [needs.program("setpriv"), "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []


def ranks():
    return json.loads(run("status", "--json").stdout)["job"]["ranks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [("torch", "spawn", "forkserver"), ("paddle",)], ids=lambda words: words[0]
)
def test_every_kind_of_worker_is_sampled_without_ptrace_rights(arguments):
    needs.package(arguments[0])
    no_ptrace = without_capability()
    stuck = {f"decode_{method}" for method in ("fork", *arguments[1:])}
    with Job("--nproc", 1, program("sampling/loading.py"), *arguments, wrap=no_ptrace) as job:
        job.expect("epoch 1", timeout=90)
        memory = f"/proc/{pids(job.stdout)[0]}/mem"
        assert b"denied" in subprocess.run([*no_ptrace, "cat", memory], capture_output=True).stderr
        eventually(lambda: stuck <= set(re.findall(r"in (decode_\w+)", run("stacks").stdout)), 90)
        shown = run("stacks").stdout
        assert "workers 0-1 of rank 0:" in shown and shown.count("in decode_fork\n") == 1

        def has_seen_all():
            workers = [seen for name, seen in profile().items() if "worker" in name]
            assert len(workers) <= len(arguments) + 3, "each epoch's worker takes the last one's place"
            return stuck | {"decode_briefly"} <= set().union(*workers)

        eventually(has_seen_all)


@pytest.mark.slow
def test_a_rank_behind_a_shell_script_is_measured_and_sampled_with_its_children():
    script = f"{sys.executable} -c pass; {sys.executable} {FAMILY}; true"
    with Job("--nproc", 1, "--no-python", "sh", "-c", script, wrap=WITHOUT_PTRACE) as job:
        job.expect("ready")
        assert 100 * MIB < ranks()[0]["memory"] < 170 * MIB
        eventually(lambda: ranks()[0]["cpu_percent"] > 10)
        shown = run("stacks").stdout
        assert "in train\n" in shown and "children 0-1 of rank 0:" in shown
        seen = profile()
        assert "train" in seen["rank 0, main"] and "spin" in seen["rank 0, child 2"]


@pytest.mark.slow
def test_each_rank_without_samples_is_named_with_the_reason(home):
    hidden = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print('ready'); time.sleep(600)"
    script = f'[ $RANK = 0 ] && echo ready && exec sleep 600; {sys.executable} -uc "{hidden}"; true'
    with Job("--nproc", 2, "--no-python", "sh", "-c", script, wrap=without_capability()) as job:
        job.expect("ready", 2)
        said = run("profile", "--seconds", 0.2, expect=125).stderr
    assert "rank 0: not sampled while it ran no CPython" in said
    assert "rank 1: not sampled: Python behind another program needs ptrace rights" in said
    assert "nothing is written" in said and not list(home.glob("*.svg"))


@pytest.mark.slow
def test_a_profile_that_is_cut_short_keeps_its_samples_and_says_why(home):
    def sampling(name):
        """A later profile has ended, so this one has had time for its first samples."""
        sampler = Job("profile", "--seconds", "10m", "--output", name)
        sampler.expect("sampling rank 0")
        assert "train" in profile("--seconds", 2)["rank 0, main"]
        return sampler

    script = write_script(home, FAMILY.read_text(), "family.py")
    with Job("--nproc", 1, "--job-id", "j", "--max-restarts", 1, script) as job:
        job.expect("ready")
        assert 100 * MIB < ranks()[0]["memory"] < 170 * MIB
        assert "job j has no ranks 1-2; it has rank 0" in run("profile", "--ranks", "0-2", expect=2).stderr
        assert run("profile", "--seconds", 0.2).stdout == "wrote profile-j.svg: job j, rank 0, 0.2s\n"
        assert any(
            "spin (family.py" in text for text in ElementTree.parse("profile-j.svg").getroot().itertext()
        )

        with sampling("a.json") as sampler:
            sampler.process.send_signal(signal.SIGINT)
            assert sampler.wait() == 130 and "interrupted after" in sampler.stderr
        with sampling("b.json") as sampler:
            script.write_text(f"# edited\n{FAMILY.read_text()}")
            (home / "fail").touch()
            assert sampler.wait() == 0 and "the job restarted after" in sampler.stderr
        job.expect("ready", 2)
        eventually(lambda: "in rest\n    time.sleep(600)" in run("stacks").stdout)
        with sampling("c.json") as sampler:
            run("stop")
            assert sampler.wait() == 0 and "the job ended after" in sampler.stderr
    assert all("train" in functions_in(f"{name}.json")["rank 0, main"] for name in "abc")
    assert "ended with status 143" in run("profile", "j", expect=1).stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("--ranks", "3-1"), "such as 0,2-3"),
        (("--ranks", "0-999999999"), "at most 256 ranks"),
        (("--seconds", "0"), "from 0.1s to 1h"),
        (("--output", "a.png"), "end its name in .svg"),
        (("--output", "nowhere/a.svg"), "--output: cannot write 'nowhere/a.svg': No such file"),
    ],
)
def test_bad_usage_is_refused_before_any_sampling(arguments, said):
    assert said in run("profile", *arguments, expect=2).stderr


def test_an_earlier_output_outlasts_a_failure_and_a_script_keeps_the_name(home):
    (home / "a.svg").write_text("earlier")
    assert "no job of yours is running" in run("profile", "--output", "a.svg", expect=1).stderr
    assert (home / "a.svg").read_text() == "earlier"
    write_script(home, "print('my own')", "profile")
    assert "my own" in run("profile").stdout


@pytest.mark.slow
def test_gpu_use_follows_the_ranks_processes_or_else_its_own_gpu(home, no_device_settings):
    table, log = home / "processes", home / "calls"
    env = devices.nvidia(2, sources=(program("sampling/busy_nvml.c"),))
    env |= {"STAND_IN_GPU_PROCESSES": str(table), "STAND_IN_LOG": str(log)}
    with Job("--nproc", 2, FAMILY, env=env) as job:
        job.expect("ready", 2)

        def use():
            return [(rank["gpu_percent"], rank["gpu_memory"]) for rank in ranks()]

        eventually(lambda: use() == [(20, 5 * MIB)] * 2, what=use)
        table.write_text(f"{os.getpid()}\n")  # as in a container
        eventually(lambda: use() == [(10, 1 << 30), (20, 2 << 30)], what=use)
        assert all(call.startswith("nvml") for call in devices.calls(log)[job.process.pid])
