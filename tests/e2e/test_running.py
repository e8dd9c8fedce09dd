"""What runs, and what it is told."""

import json
import os
import sys

import pytest

from support.jobs import Job, run, write_script
from support.programs import copy_program, program

SHOW = program("environment/show.py")


def shown(job):
    return sorted(map(json.loads, job.stdout.splitlines()), key=lambda rank: int(rank["env"]["RANK"]))


def test_arguments_after_the_script_arrive_byte_for_byte():
    words = ["--nproc", "3", "--", "", "a b", "$HOME", "*", "-h", "é", b"\xff\xfe"]
    job = run("--nproc", 2, "--no-prefix", SHOW, *words)
    assert [rank["argv"] for rank in shown(job)] == [[os.fsdecode(word) for word in words]] * 2


@pytest.mark.parametrize(
    "command",
    [
        ["job.py"],
        ["-m", "job"],
        ["-m", "package"],
        ["--no-python", "./tool"],
        ["./tool"],
        [sys.executable, "job.py"],
    ],
)
def test_a_script_a_module_and_a_program_all_run(tmp_path, command):
    copy_program(tmp_path, "environment/show.py")
    (tmp_path / "package").mkdir()
    copy_program(tmp_path / "package", "environment/show.py", "__main__.py")
    write_script(tmp_path, f'#!/bin/sh\nexec {sys.executable} job.py "$@"\n', "tool").chmod(0o755)
    job = run("run", "--nproc", 2, "--no-prefix", *command, "--flag", cwd=tmp_path)
    assert [(rank["env"]["RANK"], rank["argv"]) for rank in shown(job)] == [
        ("0", ["--flag"]),
        ("1", ["--flag"]),
    ]


def test_ranks_get_their_own_variables_and_none_of_an_outer_launcher():
    stale = {
        "RANK": "7",
        "MASTER_PORT": "1",
        "PMI_PORT": "x:1",
        "OMPI_COMM_WORLD_RANK": "7",
        "PMIX_RANK": "7",
    }
    stale |= {
        "TORCHELASTIC_ERROR_FILE": "/x",
        "FLAGS_selected_gpus": "3",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    job = run("--nproc", 3, "--no-prefix", "--env", "A=b=c", SHOW, env=stale)
    for number, rank in enumerate(shown(job)):
        env = rank["env"]
        assert {env[name] for name in ("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID", "PMI_RANK")} == {
            str(number)
        }
        assert {env[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_TRAINERS_NUM")} == {"3"}
        assert env["PADDLE_TRAINER_ENDPOINTS"].split(",")[number] == env["PADDLE_CURRENT_ENDPOINT"]
        assert env["A"] == "b=c"
        assert not stale.items() & env.items()
    assert job.stderr.count("\n") == 1
    assert "3 ranks on 1 node, cpu" in job.stderr


@pytest.mark.parametrize(("nproc", "given", "expected"), [(1, "", "1"), (2, "", "1"), (2, "5", "5")])
def test_threads_divide_the_usable_cpus_unless_the_user_chose(nproc, given, expected):
    one_cpu = {min(os.sched_getaffinity(0))}
    options = {"env": {"OMP_NUM_THREADS": given}, "preexec_fn": lambda: os.sched_setaffinity(0, one_cpu)}
    job = run("--nproc", nproc, "--no-prefix", SHOW, **options)
    assert {rank["env"]["OMP_NUM_THREADS"] for rank in shown(job)} == {expected}


def test_options_have_variables():
    job = run(SHOW, env={"DLAUNCH_NPROC": "2", "DLAUNCH_NO_PREFIX": "1"})
    assert len(shown(job)) == 2


@pytest.mark.slow
def test_jobs_that_start_together_share_no_port():
    script = program("environment/bind_all_ports.py")
    reader, writer = os.pipe()
    jobs = [Job("--nproc", 2, "--no-prefix", script, stdin=reader) for _ in range(8)]
    os.close(reader)
    try:
        for job in jobs:
            job.expect("bound", 2)
    finally:
        os.close(writer)
    assert [job.wait() for job in jobs] == [0] * 8
    assert len({word for job in jobs for word in job.stdout.split()} - {"bound"}) == 8 * 4


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "cannot open the script missing.py"),
        (["-m", "no_such_module"], "no module named no_such_module"),
        (["no-such-program"], "cannot find the program no-such-program"),
        (["--nproc", "2"], "name a script"),
        (["--nproc", "0", "job.py"], "a number of ranks"),
        (["--nproc", "1025", "job.py"], "limit of 1024"),
        (["--grace", "soon", "job.py"], "a duration such as"),
        (["--env", "A", "job.py"], "NAME=VALUE"),
        (["--env", "RANK=1", "job.py"], "cannot set RANK"),
        (["--env", "FLAGS_dynamic_static_unified_comm=maybe", "job.py"], "maybe"),
        (["--nnodes", "3:2", "job.py"], "MIN:MAX"),
        (["--node-rank", "1", "job.py"], "does not fit"),
        (["--log-dir", "job.py/logs", "job.py"], "--log-dir"),
        (["--report", ".", "job.py"], "is a folder"),
        (["--preload", "a-b", "job.py"], "--preload takes"),
        (["--python", "no-such-python", "job.py"], "--python no-such-python"),
        (["--token-file", "absent", "job.py"], "token file absent"),
    ],
)
def test_bad_usage_is_named_and_exits_2(tmp_path, arguments, complaint):
    write_script(tmp_path, "")
    job = run(*arguments, cwd=tmp_path, expect=2)
    assert complaint in job.stderr
    assert "Traceback" not in job.stderr


def test_the_report_is_written_whatever_the_outcome(tmp_path):
    path = tmp_path / "new" / "report.json"
    run("--job-id", "j1", "--report", path, write_script(tmp_path, ""))
    expected = {"version": 1, "job_id": "j1", "ok": True, "exit_code": 0, "attempts": 1, "cause": None}
    assert json.loads(path.read_text()).items() >= expected.items()
    run("--report", path, tmp_path / "missing.py", expect=2)
    assert json.loads(path.read_text())["cause"]["kind"] == "startup"


def test_the_agent_imports_no_framework(tmp_path):
    script = write_script(tmp_path, "import numpy")
    job = run("--nproc", 2, script, command=[sys.executable, "-X", "importtime", "-m", "dlaunch"])
    imported = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert "asyncio" in imported
    assert not imported & {"numpy", "torch", "mpi4py", "redis"}


def test_an_unmodified_mpi4py_script_sees_one_world():
    job = run("--nproc", 8, "--no-prefix", program("mpi/collectives_of_eight.py"))
    assert sorted(job.stdout.splitlines()) == [
        f"{r} 36.0 True True {16 if r % 2 else 12} 8" for r in range(8)
    ]


def test_mpi_abort_ends_the_job_with_its_code(tmp_path):
    source = "from mpi4py import MPI\nc = MPI.COMM_WORLD\nc.Abort(7) if c.rank == 2 else c.Barrier()"
    job = run("--nproc", 3, write_script(tmp_path, source), expect=7)
    assert "rank 2" in job.stderr
    assert "MPI_Abort" in job.stderr
