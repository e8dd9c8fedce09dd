import re
import sys

import numpy as np
import pytest

from support.jobs import ROOT, run

TRAIN = ROOT / "scripts" / "train.py"


def load(path):
    with np.load(path) as saved:
        return np.concatenate([weight.ravel() for weight in saved.values()])


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "weights.npz"
    return run(TRAIN, "--save", path, command=[sys.executable]).stdout, load(path)


def test_the_model_learns(one_process):
    first, *_, last = map(float, re.findall(r"accuracy ([\d.]+)%", one_process[0]))
    assert first < 70
    assert last > 97


@pytest.mark.parametrize("unified", ["true", "false"])
def test_eight_preloaded_ranks_reach_the_weights_of_one_process(one_process, tmp_path, unified):
    path = tmp_path / "weights.npz"
    job = run("--nproc", 8, TRAIN, "--save", path, env={"FLAGS_dynamic_static_unified_comm": unified})
    assert "preloaded" in job.stderr
    assert "trained on 8 ranks" in job.stdout
    np.testing.assert_allclose(load(path), one_process[1], rtol=0, atol=1e-9)
