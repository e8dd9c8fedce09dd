"""`-n 1 A : -n 2 B`. tests/differential/test_mpiexec.py has MPI's own view."""

import json
import re

import pytest

from support.jobs import Job, run, write_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import os
    import sys

    import numpy
    import helper

    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    print(attempt, helper.NAME, os.path.basename(os.getcwd()), os.getenv("A"), helper.is_forked(), *sys.argv)
    if os.environ["RANK"] == "2" and attempt == "0":
        helper.await_file("../go")
        raise ValueError("once")
    helper.await_file("never" if attempt == "0" else ".")
"""
HELPER = """
    import os, time, psutil

    NAME = "{}"

    def is_forked():
        return "forkserver" in " ".join(psutil.Process().parent().cmdline())

    def await_file(name):
        while not os.path.exists(name):
            time.sleep(0.02)
"""


def test_each_program_has_its_own_imports_and_name_through_a_restart(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        write_script(tmp_path / name, SCRIPT, f"{name}.py")
        write_script(tmp_path / name, HELPER.format(name), "helper.py")
    line = "--job-id mixed --max-restarts 1 -n 1 -env A a first/first.py : -n 2 -wdir second second.py x"
    line = [*line.split(), ":", "-n", 1, "sh", "-c", "echo shell $RANK $A"]
    plan = run("--dry-run", *line, cwd=tmp_path).stdout
    assert re.search(rf"rank 2 on cpu: \S+ second.py x \(in {tmp_path}/second\)", plan)
    assert "Program 1, for ranks 1-2, preloading numpy" in plan and plan.count(" A=a") == 1
    with Job(*line, cwd=tmp_path) as job:
        job.expect("] 0 ", count=3)
        ranks = json.loads(run("status", "mixed", "--json").stdout)["job"]["ranks"]
        (tmp_path / "go").touch()
        assert job.wait() == 0, job.output
    assert [rank["program"] for rank in ranks] == ["first.py", "second.py", "second.py", "sh"]
    assert re.search(
        r"failed: rank 2 on \S+ raised ValueError: once\n.*\n  its program: second.py", job.stderr
    )
    for attempt in (0, 1):
        assert f"[0] {attempt} first {tmp_path.name} a True first/first.py\n" in job.stdout
        assert f"[2] {attempt} second second None True second.py x\n" in job.stdout
    assert "[3] shell 3\n" in job.stdout


def test_a_mistake_in_a_later_program_is_found_before_any_starts(tmp_path):
    first = ["-n", 1, "touch", "started", ":", "-n", 1]
    assert "missing.py" in run(*first, "missing.py", cwd=tmp_path, expect=2).stderr
    assert "folder nowhere" in run(*first, "-wdir", "nowhere", "true", cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "started").exists()
