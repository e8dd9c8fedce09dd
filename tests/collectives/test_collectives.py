"""Launch the rank programs in a few jobs, and report each of their checks as a test."""

import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import needs, open_mpi
from support.hosts import ONLY_TCP, Cluster
from support.jobs import Job

PROGRAMS = Path(__file__).parent / "programs"
FLAG = "FLAGS_dynamic_static_unified_comm"

# name: ranks (None for no launcher, or those of each host), flag, kind of array
JOBS = {
    "alone": (None, "1", "numpy"),
    "2-unified": (2, "1", "numpy"),
    "3-unified": (3, "1", "numpy"),
    "3-legacy-mpi": (3, "0", "numpy"),
    "3-checked": (3, "1", "numpy"),
    "8-legacy": (8, "0", "numpy"),
    "3-open-mpi": (3, "1", "numpy"),
    "3-torch": (3, "1", "torch"),
    "3-torch-mpi-checked": (3, "1", "torch"),
    "3-paddle": (3, "0", "paddle"),
    "3-hosts": ((3, 1, 2), "1", "numpy"),
    "2-hosts-open": ((2, 1), "1", "numpy"),
}


def cases():
    for job, (ranks, _, kind) in JOBS.items():
        parts = {kind: "suite"} | (
            {"behaviour": "behaviour"} if kind == "numpy" else {f"{kind}-tensors": "tensors"}
        )
        if kind == "numpy" and "mpi" in job:
            parts["in-pieces"] = "suite"
        elif kind == "numpy" and ranks and not job.endswith("checked"):
            parts |= {"shared-memory": "shared_memory", "large": "large_arrays"}
        if "hosts" in job:
            parts["in-pieces"] = "suite"
            del parts["behaviour"]
        if job.endswith("checked"):
            parts["disagreement"] = "disagreement"
        for label, program in parts.items():
            for check in re.findall(r"^def (check_\w+)", (PROGRAMS / f"{program}.py").read_text(), re.M):
                if "hosts" not in job or "on_one_host" not in check:
                    yield job, label, check


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    done = {}

    def finish(name):
        ranks, flag, kind = JOBS[name]
        needs.package(kind)
        if name not in done:
            folder = tmp_path_factory.mktemp(name)
            env = {FLAG: flag} | ({"WITHOUT_EXTENSION": "1"} if "mpi" in name else {})
            env |= open_mpi.variables("debian") if "open" in name else {}
            program = [PROGRAMS / "everything.py", folder, kind]
            with ExitStack() as stack:
                if "hosts" in name:
                    cluster = stack.enter_context(Cluster(len(ranks), folder))
                    cluster.hosts[-1].sh("mount -o remount,size=64m /dev/shm")
                    jobs = cluster.launch_job(ranks, *program, env=env | ONLY_TCP)
                elif ranks:
                    checked = ["--check-collectives"] * name.endswith("checked")
                    jobs = [stack.enter_context(Job("--nproc", ranks, *checked, *program, env=env))]
                else:
                    jobs = [stack.enter_context(Job(*program, env=env, command=[sys.executable]))]
                done[name] = jobs, folder  # first, so that a job that hangs is not started again
                for job in jobs:
                    job.wait(100)
        return done[name]

    return finish


@pytest.mark.parametrize(("name", "label", "check"), list(cases()))
def test_check_passes_on_every_rank(finished, name, label, check):
    (jobs, folder), ranks = finished(name), JOBS[name][0] or 1
    passed = [check in json.loads(record.read_text() or "[]") for record in folder.glob(f"{label}.*.json")]
    assert passed == [True] * (sum(ranks) if "hosts" in name else ranks), "".join(job.output for job in jobs)


@pytest.mark.parametrize("name", JOBS)
def test_the_job_exits_cleanly_without_close(finished, name):
    for job in finished(name)[0]:
        assert job.returncode == 0, job.output
        assert "Traceback" not in job.output


def test_the_mpi_engine_gives_the_same_answers_on_open_mpi(tmp_path):
    job = open_mpi.launch(3, "-m", "mpi4py", PROGRAMS / "foreign_mpi.py", tmp_path)
    assert job.stdout.count("Open MPI") == 3
