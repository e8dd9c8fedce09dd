"""What runs as the interpreter starts sees its own rank; and `ps` shows the rank."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from dlaunch.collectives.environment import NODE_MARK
from support import devices
from support.jobs import Job, run, write_script
from support.programs import copy_program, program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

SHOW = "import os\nimport numpy\nprint(os.environ.get('SEEN'))"
READ = "os.environ['SEEN'] = os.environ['RANK']"


def launch(folder, *options, seen=("0", "1"), **more):
    """Returns what dlaunch said."""
    job = run("--nproc", 2, "-v", *options, write_script(folder, SHOW), cwd=folder, **more)
    assert sorted(job.stdout.splitlines()) == [f"[{rank}] {each}" for rank, each in enumerate(seen)]
    assert "Error" not in job.stderr
    return job.stderr


def with_hook(folder, source):
    (folder / "hook").mkdir()
    write_script(folder / "hook", f"import os, sys\n{source}", "sitecustomize.py")
    return "--env=PYTHONPATH=hook"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (READ, "sitecustomize.py runs as Python starts, and reads RANK"),
        ("os.environ['SEEN'] = dict(os.environ)['LOCAL_RANK']", "the whole environment"),
        ("os.environ['SEEN'] = os.popen('printf %s $RANK').read()", "runs a program"),
        (
            "from ctypes import *\nget = CDLL(None).getenv\nget.restype = c_char_p\n"
            "os.environb[b'SEEN'] = get(b'RANK') or b''",
            "native code",
        ),
    ],
    ids=["variable", "copy", "program", "C"],
)
def test_start_up_code_that_reads_the_rank_sees_it(tmp_path, source, reason):
    assert reason in launch(tmp_path, with_hook(tmp_path, source))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("os.getpid()", "process id"),
        ("os.environ['MASTER_PORT'] = '1'", "sets a variable"),
        ("sys.settrace(lambda *_: None)", "traces"),
        ("import random\nrandom.seed(0)", "seeds anew"),
        ("log = open(os.devnull)", "keeps a file open"),
        ("print('hello', file=sys.stderr)", "prints"),
        ("import _thread, time\n_thread.start_new_thread(time.sleep, (99,))", "starts a thread"),
    ],
    ids=lambda text: text.split()[-1],
)
def test_start_up_code_whose_work_a_fork_would_lose_runs_in_each_rank(tmp_path, source, reason):
    said = launch(tmp_path, with_hook(tmp_path, source), seen=(None, None))
    assert reason in said and "fresh processes" in said


def test_start_up_code_sees_the_rank_under_another_launchers_name(tmp_path):
    hook = with_hook(tmp_path, READ.replace("RANK", "OMPI_COMM_WORLD_RANK"))
    assert "reads OMPI_COMM_WORLD_RANK" in launch(tmp_path, "--oversubscribe", "--tag-output", hook)


def test_harmless_start_up_code_keeps_preload(tmp_path):
    source = "import tempfile\nos.environ['SEEN'] = os.environ.get('SEEN', '') + sys.argv[0][-6:]"
    assert "preloaded numpy" in launch(tmp_path, with_hook(tmp_path, source), seen=["job.py"] * 2)


def test_the_pth_files_of_common_tools_keep_preload(tmp_path):
    from setuptools.command.editable_wheel import _finder_template

    venv.create(tmp_path / "other", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "other"}))
    write_script(site, _finder_template("project", {"project": str(tmp_path)}, {}), "finder.py")
    lines = [
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",  # which has setuptools' own
        "import finder; finder.install()",
        "import os; os.getenv('COVERAGE_PROCESS_START') and __import__('coverage').process_startup()",
        "import logging, subprocess, importlib.metadata, importlib.util, pathlib, uuid",
    ]
    (site / "tools.pth").write_text("\n".join(lines))
    assert "preloaded numpy" in launch(tmp_path, "--python", "other/bin/python", seen=(None, None))


def test_our_own_sitecustomize_keeps_preload_and_hides_no_other(tmp_path):
    """A rank that is a program has it on PYTHONPATH, and so has a launch within that rank."""
    inner = ["env", sys.executable, "-m", "dlaunch", "--nproc", 2, write_script(tmp_path, SHOW)]
    assert run("--nproc", 2, *inner, cwd=tmp_path).stderr.count("preloaded numpy") == 2
    job = run(
        "--nproc", 2, with_hook(tmp_path, READ.replace("['RANK']", ".get('RANK')")), *inner, cwd=tmp_path
    )
    assert sorted(line[-5:] for line in job.stdout.splitlines()) == ["[0] 0", "[0] 0", "[1] 1", "[1] 1"]


def test_a_pth_file_sees_the_rank_also_with_named_or_learned_modules(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "other"}))
    (site / "hook.pth").write_text(f"{sysconfig.get_path('purelib')}\nimport os; {READ}\n")
    for preload in ("numpy", "auto", "auto"):  # the last has the one before's imports in its cache
        said = launch(tmp_path, "--python", "other/bin/python", "--preload", preload)
        assert f"not preloading numpy: {site}/hook.pth runs as Python starts" in said


def test_a_wrapper_and_a_preloaded_library_see_the_rank(tmp_path):
    wrapper = write_script(tmp_path, f'#!/bin/sh -u\nSEEN=$RANK exec {sys.executable} "$@"', "python")
    wrapper.chmod(0o755)
    assert "is a wrapper" in launch(tmp_path, "--python", wrapper)
    library = devices.built("read_rank.so", program("preload/read_rank_on_load.c")) + "/read_rank.so"
    assert "is in LD_PRELOAD" in launch(tmp_path, "--preload", "numpy", f"--env=LD_PRELOAD={library}")
    assert "preloaded numpy" in launch(tmp_path, "--env=LD_PRELOAD=libstdc++.so.6", seen=(None, None))


@pytest.mark.parametrize("preload", ["none", "numpy"])
def test_ps_shows_each_ranks_script_and_rank(tmp_path, preload):
    copy_program(tmp_path, "preload/show_process.py", "my job.py")
    arguments = ["--lr", "é " * 3000]
    with Job("--nproc", 2, "--preload", preload, "my job.py", *arguments, cwd=tmp_path) as job:
        job.expect(f"True {arguments} True", 2)
        ranks = {int(pid): rank for rank, pid in re.findall(r"\[(\d)\] pid (\d+)", job.stdout)}
        assert {each.pid for each in job.descendants() if "job.py" in str(each.cmdline())} == set(ranks)
        for pid, rank in ranks.items():
            process, python = psutil.Process(pid), Path(sys.executable).name
            words = [f"my job.py rank {rank}: {python}", "my job.py", *arguments]
            assert list(filter(None, process.cmdline())) == words
            assert process.name() == f"python:{rank}:my_job" and NODE_MARK in process.environ()
            spy = [Path(sys.executable).with_name("py-spy"), "dump", "--pid", str(pid)]
            assert "my job.py:" in subprocess.run(spy, capture_output=True, text=True).stdout
        (tmp_path / "go").touch()
        assert job.wait() == 0
