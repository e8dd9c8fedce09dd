"""A rank, forked or fresh, behaves as `python script.py` does."""

import subprocess
import sys

import pytest

from support.jobs import Job, run, write_script
from support.programs import copy_program, program

FILES = ["identity", "teardown", "chained_exception", "excepthook", "pools"]
SCRIPTS = {name: program(f"like_python/{name}.py").read_text() for name in FILES} | {
    "syntax": "def broken(:\n",
    "message": "raise SystemExit('no data')",
    "neighbours": "import json, select\nprint(json.OURS)",
}


@pytest.mark.parametrize("preload", [pytest.param("none", marks=pytest.mark.slow), "numpy"])
@pytest.mark.parametrize(
    ("name", "command"), [*((name, ["job.py"]) for name in SCRIPTS), ("identity", ["-m", "job"])], ids=str
)
def test_a_rank_matches_plain_python(tmp_path, name, command, preload):
    write_script(tmp_path, SCRIPTS[name])
    if name == "neighbours":
        write_script(tmp_path, "OURS = 'the script has its own json'", "json.py")
    plain = subprocess.run(
        [sys.executable, *command, "x"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    launcher = [sys.executable, "-I", "-m", "dlaunch"]
    job = run("--preload", preload, *command, "x", cwd=tmp_path, command=launcher, expect=plain.returncode)
    start, _, rest = job.stderr.partition("\n")
    assert ("preloaded" in start) == (preload != "none")
    assert (job.stdout, rest.partition("dlaunch: ")[0]) == (plain.stdout, plain.stderr)


def test_forked_ranks_draw_their_own_random_numbers(tmp_path):
    source = "import random\nimport numpy.random\nprint(random.random(), numpy.random.rand())"
    job = run("--nproc", 4, "--no-prefix", write_script(tmp_path, source))
    assert "preloaded numpy" in job.stderr
    assert len(set(job.stdout.split())) == 8


@pytest.mark.parametrize(
    ("module", "reason"),
    [("read_rank", "RANK, which differs"), ("start_thread", "a thread"), ("abort_once", "died")],
)
def test_an_unsafe_module_gives_fresh_ranks_and_a_reason(tmp_path, module, reason):
    copy_program(tmp_path, f"preload/{module}.py", "helper.py")
    script = write_script(tmp_path, "import os, helper\nprint(getattr(helper, 'RANK', os.environ['RANK']))")
    job = run("--nproc", 2, "--preload", "helper", script, cwd=tmp_path)
    assert sorted(job.stdout.splitlines()) == ["[0] 0", "[1] 1"]
    assert "fresh processes" in job.stderr
    assert reason in job.stderr


def test_a_librarys_own_generator_is_seeded_anew_unless_it_was_given_a_seed(tmp_path):
    write_script(tmp_path, "import random\nfree, fixed = random.Random(), random.Random(1)", "helper.py")
    script = write_script(tmp_path, "import helper\nprint(helper.free.random(), helper.fixed.random())")
    job = run("--nproc", 3, "--no-prefix", "--preload", "helper", script, cwd=tmp_path)
    free, fixed = zip(*map(str.split, job.stdout.splitlines()), strict=True)
    assert "preloaded helper" in job.stderr
    assert (len(set(free)), len(set(fixed))) == (3, 1)


def test_a_package_that_proves_unsafe_leaves_its_safe_dependencies_preloaded(tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    copy_program(site, "preload/unsafe_accelerate.py", "accelerate.py")
    script = program("preload/show_accelerates_traces.py")
    job = run("--nproc", 2, "--verbose", script, env={"PYTHONPATH": str(site)})
    assert sorted(job.stdout.splitlines()) == ["[0] 0 1 False", "[1] 1 1 False"]
    assert "preloaded numpy\n" in job.stderr
    assert "not preloading accelerate: RANK, which differs" in job.stderr


def test_a_variable_set_before_an_import_still_comes_first():
    with Job("--nproc", 2, "--no-prefix", program("preload/set_variable_before_numpy.py")) as job:
        assert job.wait() == 0
    assert job.stdout.split() == ["False", "False"]
