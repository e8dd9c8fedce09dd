"""scripts/check-accelerator tells passed from failed from not run: on host tensors, and on stand-ins."""

import os
import re
import sys
from pathlib import Path

import pytest

from support import needs, stand_ins, sysfs
from support.devices import nvidia
from support.jobs import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_device_settings")]

PCI = ["0000:3b:00.0", "0000:af:00.0"]
# A module that is None is not installed, as far as the script can tell.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys([*sys.argv.pop(1).split(), "pytest"]))
sys.path.insert(0, "scripts")
runpy.run_path("scripts/check-accelerator", run_name="__main__")
"""


@pytest.fixture
def check(tmp_path):
    def check(options, without="torch paddle", env=None, **more):
        """The job, and each row's result and text by its title."""
        command, env = [sys.executable, "-c", WITHOUT, without], {"TMPDIR": str(tmp_path), **(env or {})}
        job = run(*options.split(), command=command, cwd=ROOT, env=env, timeout=280, **more)
        rows = re.findall(r"^(.+?) +\| (passed|FAILED|not run) +\| (.*)$", job.stdout, re.MULTILINE)
        return job, {title: (result, text) for title, result, text in rows}

    return check


def passed(rows):
    return [title for title, (result, _) in rows.items() if result == "passed"]


@pytest.mark.timeout(300)
def test_host_tensors_pass_and_what_needs_a_device_is_not_run(check):
    needs.package("torch")
    job, rows = check("--device cpu --only collectives graphs state backend bind speed", without="paddle")
    assert passed(rows) == ["Collectives, torch", "`State`, torch", "`State`, DDP", "torch's back end"]
    assert rows["Collectives, Paddle"] == ("not run", "Paddle is not installed")
    assert rows["Steps of a CUDA graph"] == ("not run", "it needs a GPU")
    assert rows["An even job"] == ("not run", "left out by --only")
    assert f"4 passed, 0 FAILED, {len(rows) - 4} not run" in job.stdout and "hardware" not in job.stdout


def test_two_ranks_share_one_gpu_and_only_what_passed_is_for_the_docs(check):
    job, rows = check("--only graphs", env=stand_ins.nvidia(1))
    assert passed(rows) == ["Exit with a CUDA graph held, CuPy"]
    (row,) = job.stdout.partition("devices.md:\n")[2].partition("\n\n")[0].splitlines()
    assert re.search(r"2 ranks sharing 1 Stand-in GPU, .*NCCL 2\.\d+\.\d+, CuPy .* \| Several devices$", row)


def test_wrong_sums_fail_by_the_check_that_saw_them(check):
    job, rows = check("--only collectives", env=stand_ins.nvidia(2) | {"STAND_IN_NCCL": "wrong"}, expect=1)
    result, text = rows["Collectives, CuPy"]
    reason, _, output = text.partition("; see ")
    assert result == "FAILED" and "check_reductions_match_numpy_for_every_dtype_and_op failed" in reason
    assert "Mismatched elements" in Path(output).read_text() and "hardware" not in job.stdout


def test_a_library_that_hangs_fails_at_the_time_limit(check):
    env = stand_ins.nvidia(2) | {"STAND_IN_NCCL": "absent"}
    _, rows = check("--only collectives --timeout 24", env=env, expect=1)
    result, text = rows["Collectives, CuPy"]
    assert result == "FAILED" and text.startswith("still running after 8 s; see ")


def test_what_gets_no_time_or_has_no_framework_or_device_proves_nothing(check):
    nothing = "torch paddle cupy"
    _, rows = check("--only bind --timeout 1", nothing, env=nvidia(1), expect=1)
    assert rows["`--bind numa`"] == ("not run", "--timeout was used up")
    job, rows = check("", nothing, env=nvidia(1), expect=1)
    assert not passed(rows) and "That proves too little" in job.stdout
    job, rows = check("", env={"DEVICE": "cpu"}, expect=1)
    assert not rows and "nothing was checked" in job.stderr


def test_a_framework_that_does_not_load_is_a_failure(check, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    _, rows = check("--device cpu --only backend", "paddle", env={"PYTHONPATH": str(tmp_path)}, expect=1)
    assert rows["torch's back end"][1].startswith("torch does not load: OSError: libcudnn.so.9 is missing")


@pytest.mark.parametrize(("node", "result"), [(0, "passed"), (7, "FAILED")])
def test_binding_is_judged_by_where_the_memory_really_is(check, tmp_path, node, result):
    """The made-up machine has a NUMA node 7, from which the real one can give no memory."""
    first, *others = sorted(os.sched_getaffinity(0))
    nodes = [[first], *[[]] * 6, others]
    wrap = sysfs.made_up(tmp_path, nodes, devices=dict.fromkeys(PCI, node))
    _, rows = check("--only bind", env=nvidia(2, pci=PCI), wrap=wrap, expect=int(result == "FAILED"))
    assert rows["`--bind numa`"][0] == result
    assert result == "passed" or "on NUMA node 7, but its memory comes from" in rows["`--bind numa`"][1]
