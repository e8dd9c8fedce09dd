"""Launch the rank programs in a few jobs, and report each of their checks as a test."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import needs, open_mpi
from support.jobs import Job

PROGRAMS = Path(__file__).parent / "programs"
FLAG = "FLAGS_dynamic_static_unified_comm"

# name: ranks (None for no launcher), flag, kind of array
JOBS = {
    "alone": (None, "1", "numpy"),
    "3-unified": (3, "1", "numpy"),
    "3-legacy-mpi": (3, "0", "numpy"),
    "3-checked": (3, "1", "numpy"),
    "8-legacy": (8, "0", "numpy"),
    "3-torch": (3, "1", "torch"),
    "3-torch-mpi-checked": (3, "1", "torch"),
    "3-paddle": (3, "0", "paddle"),
}


def cases():
    for job, (ranks, _, kind) in JOBS.items():
        parts = {kind: "suite"} | (
            {"behaviour": "behaviour"} if kind == "numpy" else {f"{kind}-tensors": "tensors"}
        )
        if kind == "numpy" and "mpi" in job:
            parts["in-pieces"] = "suite"
        elif kind == "numpy" and ranks and not job.endswith("checked"):
            parts["shared-memory"] = "shared_memory"
        if job.endswith("checked"):
            parts["disagreement"] = "disagreement"
        for label, program in parts.items():
            for check in re.findall(r"^def (check_\w+)", (PROGRAMS / f"{program}.py").read_text(), re.M):
                yield job, label, check


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    done = {}

    def finish(name):
        ranks, flag, kind = JOBS[name]
        needs.package(kind)
        if name not in done:
            folder = tmp_path_factory.mktemp(name)
            launch, options = (["--nproc", ranks], {}) if ranks else ([], {"command": [sys.executable]})
            if name.endswith("checked"):
                launch.append("--check-collectives")
            env = {FLAG: flag} | ({"WITHOUT_EXTENSION": "1"} if "mpi" in name else {})
            with Job(*launch, PROGRAMS / "everything.py", folder, kind, env=env, **options) as job:
                done[name] = job, folder  # first, so that a job that hangs is not started again
                job.wait(100)
        return done[name]

    return finish


@pytest.mark.parametrize(("name", "label", "check"), list(cases()))
def test_check_passes_on_every_rank(finished, name, label, check):
    job, folder = finished(name)
    passed = [check in json.loads(record.read_text() or "[]") for record in folder.glob(f"{label}.*.json")]
    assert passed == [True] * (JOBS[name][0] or 1), job.output


@pytest.mark.parametrize("name", JOBS)
def test_the_job_exits_cleanly_without_close(finished, name):
    job, _ = finished(name)
    assert job.returncode == 0, job.output
    assert "Traceback" not in job.output


def test_the_mpi_engine_gives_the_same_answers_on_open_mpi(tmp_path):
    job = open_mpi.launch(3, "-m", "mpi4py", PROGRAMS / "foreign_mpi.py", tmp_path)
    assert job.stdout.count("Open MPI") == 3
