"""Real jobs whose ranks are killed end with the bits of an undisturbed run."""

import json
import re
import sys

import pytest
from safetensors import safe_open

from support import needs, stand_ins
from support.jobs import run
from support.programs import PROGRAMS, program


def train(name, ranks, *arguments, kills=(), options=()):
    """The job, and each rank's report."""
    env = {"KILLS": json.dumps(kills), "JAX_PLATFORMS": "cpu"}
    script = program(f"state/{name}.py")
    job = run(
        "--nproc", ranks, "--no-prefix", "--max-restarts", len(kills), *options, script, *arguments, env=env
    )
    reports = [json.loads(line) for line in job.stdout.splitlines() if line.startswith('{"rank"')]
    reports = sorted((r for r in reports if r["attempt"] == len(kills)), key=lambda report: report["rank"])
    assert len(reports) == ranks, job.output
    return job, reports


def check_resumes_exactly(name, ranks, *arguments, kills, options=()):
    _, undisturbed = train(name, ranks, *arguments)
    job, resumed = train(name, ranks, *arguments, kills=kills, options=options)
    assert [report["result"] for report in resumed] == [report["result"] for report in undisturbed]
    assert len({report["first"] for report in resumed}) == 1
    assert 0 < resumed[0]["first"] <= kills[-1]
    assert "cannot" not in job.stderr
    return resumed


def tensor_names(folder, pattern):
    names = []
    for path in max(folder.glob("step-*")).glob(pattern):
        with safe_open(path, "numpy") as part:
            names += part.keys()
    return sorted(names)


@pytest.mark.slow
def test_numpy_and_dist_arrays_resume_exactly_and_then_in_other_sizes(tmp_path):
    options = ["--state-dir", tmp_path]
    before = check_resumes_exactly("numpy_arrays", 3, 6, "auto", kills=[4], options=options)
    assert tensor_names(tmp_path, "shared-*.safetensors") == ["weights"]
    for ranks, steps in ((4, 9), (2, 12)):
        job, after = train("numpy_arrays", ranks, steps, 2, options=options)
        assert {report["restored"] for report in after} == {before[0]["result"]}
        assert job.stderr.count("cannot carry over exactly: noise, seen.") == 1
        for rank, report in enumerate(after):
            assert report["seen"][: steps - 3] == before[rank % len(before)]["seen"]
        before = after


def test_a_commit_that_does_not_fit_fails_the_job_by_its_path(tmp_path):
    train("numpy_arrays", 1, 2, 1, options=["--state-dir", tmp_path / "state"])
    changed = tmp_path / "changed.py"
    changed.write_text(program("state/numpy_arrays.py").read_text().replace("zeros(5)", "zeros(6)"))
    job = run(
        "--state-dir", tmp_path / "state", changed, 4, 1, env={"PYTHONPATH": PROGRAMS / "state"}, expect=1
    )
    assert "weights is a numpy array of float64 with shape (5,) in the commit" in job.stderr


def test_state_works_under_launch():
    job = run(program("state/launched.py"), command=[sys.executable])
    assert json.loads(job.stdout.splitlines()[-1]) == [[3, 15.0]] * 4
    assert "keeps nothing" not in job.stderr


@pytest.mark.slow
def test_ddp_on_four_ranks_resumes_exactly_before_and_after_it_rebuilds_its_buckets(tmp_path):
    needs.package("torch")
    check_resumes_exactly("torch_ddp", 4, kills=[1, 5], options=["--state-dir", tmp_path])
    shared = tensor_names(tmp_path, "shared-*.safetensors")
    assert {"model/first.weight", "optimizer/state/0/exp_avg", "others/hooked/norm.bias"} <= set(shared)
    assert len(shared) == len(set(shared))
    assert not [name for name in shared if re.search("running_|tied.weight|zero|paired|sgd", name)]
    own = tensor_names(tmp_path, "rank-3.safetensors")
    assert {"model/norm.running_mean", "others/paired/first.weight"} <= set(own) - set(shared)


@pytest.mark.slow
def test_fsdp_resumes_exactly_and_then_in_another_size(tmp_path):
    needs.package("torch")
    options = ["--state-dir", tmp_path]
    before = check_resumes_exactly("torch_fsdp", 4, kills=[3], options=options)
    job, after = train("torch_fsdp", 2, options=options)
    assert [(report["first"], report["restored"]) for report in after] == [(6, before[0]["result"])] * 2
    assert "carry over" not in job.stderr


@pytest.mark.slow
def test_accelerate_resumes_exactly(tmp_path):
    needs.package("accelerate")
    check_resumes_exactly("accelerate_loop", 2, kills=[3], options=["--state-dir", tmp_path])
    assert {"model/0.weight", "optimizer/state/0/exp_avg"} <= set(
        tensor_names(tmp_path, "shared-*.safetensors")
    )


@pytest.mark.slow
def test_paddle_resumes_exactly(tmp_path):
    needs.package("paddle")
    check_resumes_exactly("paddle_parallel", 2, kills=[3], options=["--state-dir", tmp_path])
    shared = tensor_names(tmp_path, "shared-*.safetensors")
    assert {"model/0.weight", "optimizer/linear_0.w_0_moment1_0"} <= set(shared)
    assert "model/1._mean" not in shared


@pytest.mark.slow
def test_jax_resumes_exactly_and_then_in_another_size(tmp_path):
    needs.package("jax")
    options = ["--state-dir", tmp_path]
    before = check_resumes_exactly("jax_sharded", 2, kills=[3], options=options)
    assert {"weights", "half"} <= set(tensor_names(tmp_path, "shared-*.safetensors"))
    _, (after,) = train("jax_sharded", 1, options=options)
    assert (after["first"], after["result"]) == (6, before[0]["result"])


@pytest.mark.slow
def test_tensors_of_every_kind_resume_exactly():
    needs.package("torch")
    check_resumes_exactly("torch_tensors", 1, "cpu", kills=[3])


@pytest.mark.slow
def test_tensors_and_generators_on_a_gpu_resume_exactly(gpus):
    needs.package("torch")
    assert check_resumes_exactly("torch_tensors", 1, "cuda", kills=[3])[0]["device"] == "cuda:0"


@pytest.mark.slow
def test_the_generator_of_a_device_that_is_first_used_in_the_loop_goes_on(monkeypatch, no_device_settings):
    needs.package("torch")
    for name, value in stand_ins.nvidia(1).items():
        monkeypatch.setenv(name, value)
    _, (report,) = train("late_device", 1, kills=[1])
    assert report["first"] == 1 and len(set(report["result"])) == 3
