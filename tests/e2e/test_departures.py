"""A rank that leaves with status 0 fails the job if others need it, and only then."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs
from support.jobs import Job, run
from support.programs import program

pytestmark = pytest.mark.slow
LEAVE = program("departures/leave.py")


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    needs.program("cc")
    made = tmp_path_factory.mktemp("departures") / "leave"
    mpicc = Path(sys.executable).with_name("mpicc")
    subprocess.run([mpicc, program("departures/leave.c"), "-o", made], check=True, timeout=60)
    return made


def side_by_side(commands):
    """The jobs spend their time waiting, so they share it."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job("--nproc", 3, *command)) for command in commands]
        for job in jobs:
            job.wait()
    return jobs


def assert_names_rank_1(job, waiters, call):
    verdict = rf"failed: rank 1 on \S+ left early: .* while {waiters} still needed it in {call}"
    assert job.returncode == 1 and re.search(verdict, job.stderr), job.output
    assert not re.search(
        r"File .*/dlaunch/(collectives|store|torch)/", job.stderr.partition("left early")[2]
    ), job.output


@pytest.mark.parametrize(
    ("library", "cases"),
    [
        (
            "dlaunch",
            {
                "before barrier": ("ranks 0, 2", "init"),
                "kill thread": ("ranks 0, 2", "barrier"),
                "exit recv": ("rank 0", r"recv, at \S*leave.py"),
                "exit subgroup": ("rank 0", "barrier"),
            },
        ),
        (
            "mpi4py",
            {
                "kill barrier": ("ranks 0, 2", "Barrier"),
                "exit recv": ("rank 0", r"recv, at \S*leave.py"),
                "finalize subgroup": ("rank 0", "Barrier"),
            },
        ),
        (
            "torch-dlaunch",
            {
                "before barrier": ("ranks 0, 2", "init_process_group"),
                "exit backward": ("ranks 0, 2", "the gradient all-reduce of backward"),
                "kill recv": ("rank 0", r"recv, at \S*leave.py"),
            },
        ),
    ],
    ids=["dlaunch", "mpi4py", "torch"],
)
def test_a_rank_that_others_need_is_named(library, cases):
    needs.package(library.partition("-")[0])
    jobs = side_by_side([LEAVE, library, *case.split()] for case in cases)
    for job, expected in zip(jobs, cases.values(), strict=True):
        assert_names_rank_1(job, *expected)


def test_a_c_program_that_others_need_is_named(c_program):
    cases = {
        (c_program, "before", "barrier"): "MPI_Init",
        (c_program, "return", "barrier"): "an MPI call",
        (c_program, "return", "nothing"): "MPI_Finalize",
        ("sh", "-c", f"{c_program} finalize barrier; true"): "an MPI call",
    }
    for job, call in zip(side_by_side(cases), cases.values(), strict=True):
        assert_names_rank_1(job, "ranks 0, 2", call)


def test_a_rank_that_has_done_its_share_is_a_success(c_program):
    needs.package("torch")
    cases = ["dlaunch kill share", "dlaunch exit two-calls", "mpi4py exit share", "mpi4py exit late"]
    cases += ["mpi4py exit helped", "torch-dlaunch exit share", "torch-dlaunch exit timeout"]
    commands = [[LEAVE, *case.split()] for case in cases]
    for job in side_by_side([*commands, [c_program, "finalize", "share"]]):
        assert job.returncode == 0, job.output


def test_the_departure_is_the_reports_cause_and_can_be_restarted(tmp_path):
    """With torch's heap, a rank that only polls keeps touching new pages."""
    needs.package("torch")
    options = ["--nproc", 2, "--max-restarts", 1, "--preload", "torch", "--report", tmp_path / "r.json"]
    run(*options, LEAVE, "dlaunch", "exit", "barrier", expect=1)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["attempts"], report["cause"]["kind"], report["cause"]["rank"]) == (2, "exit", 1)


def test_across_hosts_every_node_gives_the_same_verdict(make_cluster, c_program):
    cluster = make_cluster(3)
    cluster.throttle(cluster.hosts[0], cluster.hosts[2])
    commands = [
        [LEAVE, "mpi4py", "exit", "transfer"],
        [LEAVE, "dlaunch", "kill", "nothing"],  # the others' MPI_Finalize then fails
        [LEAVE, "dlaunch", "exit", "barrier"],
        [LEAVE, "mpi4py", "before", "barrier"],
        [c_program, "finalize", "barrier"],
    ]
    slow, abrupt, *failing = [
        [
            cluster.launch(
                host, "--nnodes", 3, "--node-rank", number, "--store", f"tcp://node0:{port}", *command
            )
            for number, host in enumerate(cluster.hosts)
        ]
        for port, command in enumerate(commands, 29400)
    ]
    for healthy in (slow, abrupt):
        assert [node.wait() for node in healthy] == [0, 0, 0], healthy[0].output
    for nodes, call in zip(failing, ["barrier", "MPI_Init", "an MPI call"], strict=True):
        for node in nodes:
            node.wait()
            assert_names_rank_1(node, "ranks 0, 2", call)
