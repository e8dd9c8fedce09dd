"""A guardian or fork server that is stopped, stuck or killed; an error in the agent itself; and -vv."""

import json
import re
import signal
import sys

import psutil
import pytest

from support import needs
from support.jobs import Job, alive, eventually, run, write_script
from support.programs import PROGRAMS, program

WAITER = program("helpers/wait_for_file.py")


def start(folder, *options, preload="numpy"):
    return Job("--nproc", 2, "--preload", preload, "--report", "end.json", *options, WAITER, cwd=folder)


def family_of(job):
    """The guardian, the fork server if there is one, and the ranks."""
    job.expect("pid ", 2)
    return psutil.Process(job.process.pid).children(recursive=True)


def suspend(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def assert_gone(family):
    eventually(lambda: not any(alive(member.pid) for member in family), 10, "the end of every process")


@pytest.mark.parametrize(
    ("helper", "preload"),
    [(1, "numpy"), *(pytest.param(0, each, marks=pytest.mark.slow) for each in ("none", "numpy"))],
)
@pytest.mark.parametrize("ending", ["success", "TERM", "INT INT", "QUIT", "KILL"])
def test_a_stopped_helper_neither_holds_up_the_end_nor_outlives_it(tmp_path, helper, preload, ending):
    with start(tmp_path, "--grace", "5m", "--stall-warn", 4, preload=preload) as job:
        family = family_of(job)
        suspend(family[helper])
        if ending == "success":
            (tmp_path / "go").touch()
        for name in ending.split() if ending != "success" else ():
            job.process.send_signal(getattr(signal, f"SIG{name}"))
        status = {"success": 0, "TERM": 143, "INT INT": 130, "QUIT": 131, "KILL": -9}[ending]
        assert job.wait(30) == status, job.output
        assert_gone(family)


def test_a_fork_server_that_never_forks_does_not_keep_the_job_from_stopping(tmp_path):
    env = {"PYTHONPATH": str(PROGRAMS / "helpers")}
    with Job("--nproc", 2, "--grace", 1, "--preload", "blocks_at_fork", WAITER, cwd=tmp_path, env=env) as job:
        eventually((tmp_path / "blocked").exists, what=lambda: job.output)
        family = psutil.Process(job.process.pid).children(recursive=True)
        job.process.terminate()
        assert job.wait(30) == 143, job.output
        assert_gone(family)


@pytest.mark.slow
def test_a_guardian_that_cannot_be_woken_is_killed_with_all_that_it_started(tmp_path):
    """SIGCONT does nothing to a process that a debugger holds."""
    needs.root()
    with start(tmp_path, "--grace", 0.5) as job:
        family = family_of(job)
        holder = [sys.executable, program("helpers/hold_process.py")]
        with Job(family[0].pid, command=holder) as debugger:
            debugger.expect("held")
            job.process.terminate()
            assert job.wait(40) == 143, job.output
            assert "did not answer for 10s, and was killed" in job.stderr
        assert_gone(family)


def test_a_killed_fork_server_is_the_cause_and_no_rank_is(tmp_path):
    with start(tmp_path) as job:
        family_of(job)[1].kill()
        assert job.wait(30) == 125
    report = json.loads((tmp_path / "end.json").read_text())
    assert (report["cause"]["rank"], report["victims"]) == (None, "")
    assert "the fork server on" in report["cause"]["message"]


def test_after_a_killed_fork_server_a_restart_uses_fresh_processes(tmp_path):
    with start(tmp_path, "--max-restarts", 1) as job:
        family_of(job)[1].kill()
        assert job.wait(30) == 0, job.output
    assert "attempt 1 failed: the fork server on" in job.stderr
    assert re.search("attempt 2: .* fresh processes", job.stderr)


def faulty(name, error):
    return [sys.executable, program("helpers/faulty_dlaunch.py"), name, error]


def test_a_store_that_refuses_the_ranks_addresses_ends_the_job_and_is_named(tmp_path):
    command = faulty("agent.process_manager:PmiExchange.pass_barrier", "store")
    script = write_script(tmp_path, "from mpi4py import MPI")
    job = run("--nproc", 2, script, command=command, expect=125, timeout=30)
    assert "MPI addresses through the store: the store is full" in job.stderr


def test_an_error_in_the_agent_in_mid_run_ends_the_job_and_is_no_failure_to_start(tmp_path):
    command = faulty("agent.ranks.rank:Rank.check_presence", "bug")
    run("--stall-warn", 1, "--report", "end.json", WAITER, command=command, cwd=tmp_path, expect=125)
    cause = json.loads((tmp_path / "end.json").read_text())["cause"]
    assert cause["kind"] == "internal" and "KeyError: 'planted'" in cause["detail"]


def test_an_error_while_ranks_start_is_told_to_the_other_nodes(tmp_path, closed_port):
    options = ["--nnodes", 2, "--store", f"tcp://127.0.0.1:{closed_port}", "--node-timeout", "5m", WAITER]
    with Job("--node-rank", 0, *options, cwd=tmp_path) as sound:
        sound.expect("waiting")
        run("--node-rank", 1, *options, command=faulty("agent.attempt:Attempt.spawn", "bug"), expect=125)
        assert sound.wait(30) == 125
    assert "failed: dlaunch cannot go on: 'planted'" in sound.stderr


def test_an_error_in_answering_a_query_ends_neither_the_job_nor_the_answers(tmp_path):
    command = faulty("agent.status.rank_status.fresh_views", "bug")
    with Job("--job-id", "faulty", WAITER, command=command, cwd=tmp_path) as job:
        job.expect("pid ")
        for _ in range(2):
            status = json.loads(run("status", "faulty", "--json").stdout)["job"]
            assert status["live"] and len(status["ranks"]) == 1
        (tmp_path / "go").touch()
        assert job.wait() == 0
    assert job.stderr.count("cannot examine its ranks: KeyError('planted')") == 1


@pytest.mark.parametrize("nodes", [[], ["--hosts", "localhost,localhost"]])
def test_vv_shows_statuses_orders_and_elections_and_no_secret(tmp_path, nodes):
    (tmp_path / "go").touch()
    env = {"DLAUNCH_TOKEN": "hush-hush"}
    said = run("-vv", *nodes, WAITER, cwd=tmp_path, env=env).stderr
    for words in ("election: this node leads", "status=Status(", "Order(kind='run'", "commits JobState("):
        assert words in said
    assert "hush-hush" not in said
    assert "Order(" not in run("-v", *nodes, WAITER, cwd=tmp_path).stderr
