"""Resharding, and the example that trains with it, in real jobs."""

import json
import re
import sys

import numpy as np
import pytest

from support.jobs import ROOT, run

PROGRAM = ROOT / "tests/collectives/programs/resharding.py"
EXAMPLE = ROOT / "scripts/examples/tensor_parallel.py"


@pytest.mark.parametrize("options", [[], ["--check-collectives"]], ids=["plain", "checked"])
def test_every_check_passes_on_every_rank(tmp_path, options):
    run("--nproc", 4, *options, PROGRAM, tmp_path)
    checks = re.findall(r"^def (check_\w+)", PROGRAM.read_text(), re.M)
    assert [json.loads(record.read_text()) for record in tmp_path.glob("resharding.*.json")] == [checks] * 4


@pytest.mark.slow
def test_training_on_a_2_by_4_mesh_gives_the_weights_of_one_process(tmp_path):
    job = run("--nproc", 8, EXAMPLE, "--save", tmp_path / "mesh.npz")
    run(EXAMPLE, "--save", tmp_path / "alone.npz", command=[sys.executable])
    assert "mesh (2, 4), hidden units [3, 3, 2, 2]" in job.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert losses[-1] < losses[0] / 4
    with np.load(tmp_path / "mesh.npz") as mesh, np.load(tmp_path / "alone.npz") as alone:
        for name in ("w1", "w2"):
            np.testing.assert_allclose(mesh[name], alone[name], rtol=1e-9)
