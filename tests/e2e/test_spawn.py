"""Spawned processes are supervised as ranks are. tests/differential/test_mpiexec.py has MPI's own view."""

import contextlib
import json
import os
import re
import sys

import psutil
import pytest

from support.jobs import Job, alive, eventually, pids, run, write_script
from support.programs import program

pytestmark = pytest.mark.slow
FAMILY, POOL = program("spawn/family.py"), program("spawn/pool.py")


def mpi_segments(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {each.path for each in process.memory_maps() if each.path.startswith("/dev/shm/mpich")}
    return found


def test_a_pool_fills_the_universe_or_takes_the_other_ranks():
    job = run("-n", 1, "-usize", 3, "python", POOL, "then crash", expect=134)
    assert job.stdout.startswith("2 [1, 2]\n")
    assert re.search(r"SIGABRT\n +Python stack(?s:.*)mpi4py.futures.server, spawned by rank 0", job.stderr)
    assert run("-n", 2, "python", "-m", "mpi4py.futures", POOL).stdout == "[0] 1 [1, 2]\n"


def test_a_rank_spawns_again_and_again_and_an_idle_worker_is_no_stall(tmp_path):
    with Job("--job-id", "life", "--stall-timeout", "5s", FAMILY, "life", cwd=tmp_path) as job:
        job.expect("busy")
        assert psutil.Process(job.process.pid).num_fds() < 90  # each of 13 ended worlds held 5 or more

        def idle_worker():
            ranks = json.loads(run("status", "life", "--json").stdout)["job"]["ranks"]
            assert len(ranks) <= 6
            return next((rank for rank in ranks if rank["waited"] > 6), None)

        worker = eventually(idle_worker)
        assert (worker["pid"], worker["program"]) == (*pids(job.stdout), "family.py")
        assert re.search(
            r"spawn\d+ rank 0 on \S+ \(family.py\): waiting in bcast", run("stacks", "life").stdout
        )
        (tmp_path / "go").touch()
        assert job.wait() == 0, job.output
    assert job.stdout.count("refused") == 5
    reasons = re.findall(r"rank 0 on \S+ cannot spawn: (.*)", job.stderr)
    causes = ["no-such-program", "missing.py", "over the limit of 1024", "folder nowhere", "host elsewhere"]
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True))
    assert sorted(re.findall(r"\[spawn\d+:(\d)\] own world 2 (\d) 2", job.stdout)) == [("0", "0"), ("1", "1")]
    assert "a spawned process cannot keep a State" in job.stdout and "stall" not in job.stderr


FAILURES = {
    "raises": (1, r"spawn1 rank 1 on \S+ raised ValueError: bad task(?s:.*)family.py, spawned by rank 0"),
    "aborts": (7, r"spawn1 rank 1 on \S+ called MPI_Abort with code 7"),
    "vanishes": (1, r"spawn1 rank 1 on \S+ exited with status 0 without MPI_Finalize"),
    "returns": (1, r"spawn1 rank \d on \S+ left early: .* while rank 0 still needed it in recv"),
    "not MPI": (1, r"spawn1 rank 0 on \S+ exited with status 0 without starting MPI"),
    "pool": (125, r"rank 0 on \S+ cannot spawn: cannot find the program /no/python"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_the_verdict_names_the_spawned_process(case):
    status, verdict = FAILURES[case]
    job = run(FAMILY, case, expect=status)
    assert re.search(f"failed: {verdict}", job.stderr), job.output
    assert job.stderr.count("Traceback") <= 1


def test_a_rank_that_fails_with_an_open_pool_does_not_wait_for_dead_workers():
    job = run("--grace", 100, FAMILY, "open pool", expect=1, timeout=60)
    assert re.search(r"failed: rank 0 on \S+ raised ValueError: bad parent", job.stderr)


def test_a_restart_spawns_anew():
    job = run("--max-restarts", 1, FAMILY, "once")
    assert re.search(r"attempt 1 failed: spawn1 rank 0 on \S+ was killed by SIGKILL", job.stderr)
    assert job.stdout == "mended\n"


def test_a_stall_in_spawned_processes_ends_them_and_frees_their_memory():
    with Job("--stall-timeout", "3s", FAMILY, "freezes") as job:
        eventually(lambda: len(mpi_segments(job.descendants())) >= 1 and len(job.descendants()) == 4)
        family, segments = job.descendants(), mpi_segments(job.descendants())
        assert job.wait() == 124
    assert re.search(r"spawn1 ranks 0-1 on \S+ \(family.py\) are .*; rank 0 waits in", job.stderr), job.output
    assert not any(alive(each.pid) for each in family)
    assert not any(map(os.path.exists, segments))


def test_processes_are_spawned_and_blamed_on_other_hosts(two_hosts):
    line = ["--nnodes", 2, "--store", "tcp://node0:29400", FAMILY, "hosts"]
    jobs = [two_hosts.launch(host, "--node-rank", at, *line) for at, host in enumerate(two_hosts.hosts)]
    assert [job.wait() for job in jobs] == [1, 1]
    here, there = (sorted(re.findall(r".* on node.*", job.stdout)) for job in jobs)
    assert (here, there) == (["[spawn2:0] on node0 1"], ["[spawn1:0] on node1 2", "[spawn1:1] on node1 2"])
    for job, host in zip(jobs, two_hosts.hosts, strict=True):
        assert "failed: spawn3 rank 1 on node1 raised ValueError: bad task" in job.stderr
        assert job.stderr.count("Traceback") == 1, job.stderr
        assert host.sh("ls /dev/shm") == ""


def test_an_open_store_starts_no_program_on_another_host(two_hosts):
    line = ["--nnodes", 2, "--no-auth", "--store", "tcp://node0:29401", FAMILY, "hosts"]
    jobs = [two_hosts.launch(host, "--node-rank", at, *line) for at, host in enumerate(two_hosts.hosts)]
    assert [job.wait() for job in jobs] == [1, 1]
    assert re.search("cannot spawn: other hosts .* with a token", jobs[0].stderr) and not jobs[1].stdout


def test_under_slurm_it_names_the_nodes_that_no_process_is_spawned_on(slurm):
    line = f"dlaunch -n 1 {POOL}"
    # The second starts a step, as from a login node.
    job = slurm.submit("-N2", "--wrap", f"{line} && env -u SLURMD_NODENAME {line}")
    assert job.wait() == 0, job.output
    assert job.output.count("1 [1, 2]") == job.output.count("no process is spawned on node1: ") == 2


def test_a_spawned_script_runs_on_its_parents_interpreter(tmp_path):
    python = write_script(tmp_path, f'#!/bin/sh\nWRAPPED=$$ exec {sys.executable} "$@"', "python")
    python.chmod(0o755)
    source = """
        import os
        from mpi4py import MPI
        if (other := MPI.Comm.Get_parent()) == MPI.COMM_NULL:
            other = MPI.COMM_SELF.Spawn(__file__)
        else:
            print(os.getenv("WRAPPED") == str(os.getpid()))
        other.Disconnect()
    """
    assert "[spawn1:0] True" in run("--python", python, write_script(tmp_path, source)).stdout
