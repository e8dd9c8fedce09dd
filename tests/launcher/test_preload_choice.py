import pytest

from dlaunch.launcher.config.preload import choose
from dlaunch.launcher.config.program import Program


def chosen(tmp_path, source):
    (tmp_path / "job.py").write_text(source)
    return choose("auto", Program("script", str(tmp_path / "job.py"), []), forks_once=False).packages


@pytest.mark.parametrize(
    ("source", "packages"),
    [
        (
            '"""Doc."""\nfrom __future__ import annotations\nimport os, numpy as np\nfrom torch import nn',
            ["numpy", "torch"],
        ),
        ("import numpy\nimport unknown\nimport torch", ["numpy"]),
        ("import numpy, unknown, torch", ["numpy"]),
        ("import os\nos.environ['A'] = '1'\nimport torch", []),
        ("from mpi4py import MPI\nimport numpy", ["numpy"]),
        ("import paddle\nimport torch", ["numpy"]),
        ("import datasets, evaluate\nfrom transformers import Trainer", ["numpy", "transformers"]),
        ("from tqdm.auto import tqdm\nimport torchvision\nimport lightning as L", ["torch", "lightning"]),
        ("import optax\nimport numpy", ["jax", "numpy"]),
        ("import comet_ml\nimport transformers", []),
        ("from jax.experimental import jax2tf", []),
        ("from . import sibling\nimport numpy", []),
        ("try:\n    import torch\nexcept ImportError:\n    pass", []),
        ("from torch.utils import tensorboard\nimport numpy", []),
        ("import numpy\ndef broken(:", []),
        ("", []),
    ],
)
def test_auto_takes_only_safe_leading_imports(tmp_path, source, packages):
    assert chosen(tmp_path, source) == packages


@pytest.mark.parametrize(
    ("source", "adapters"),
    [
        ("import dlaunch, torch\ndlaunch.State({})", {"numpy_values", "torch_values"}),
        ("import dlaunch\nimport unknown, torch\ndlaunch.State({})", {"numpy_values"}),
        ("import dlaunch, torch\ndlaunch.init()", set()),
        ("import unknown, dlaunch\ndlaunch.State({})", set()),
    ],
)
def test_a_state_is_preloaded_only_for_the_packages_that_are(tmp_path, source, adapters):
    (tmp_path / "job.py").write_text(source)
    modules = choose("auto", Program("script", str(tmp_path / "job.py"), []), forks_once=False).modules
    assert {name.rpartition(".")[2] for name in modules if ".frameworks." in name} == adapters


@pytest.mark.parametrize("name", ["random", "numpy", "datasets"])
def test_the_scripts_own_module_is_unknown_whatever_its_name(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    assert chosen(tmp_path, f"import {name}\nimport numpy") == []


@pytest.mark.parametrize(("init", "packages"), [("", ["numpy"]), ("x = 1", [])])
def test_a_modules_package_runs_first(tmp_path, monkeypatch, init, packages):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text(init)
    (tmp_path / "package/train.py").write_text("import numpy")
    monkeypatch.chdir(tmp_path)
    assert choose("auto", Program("module", "package.train", []), forks_once=False).packages == packages


@pytest.mark.parametrize(
    ("source", "env", "is_loaded"),
    [
        ("import numpy\nfrom mpi4py import MPI", {}, True),
        ("import numpy, mpi4py, os\nos.environ['MPI4PY_LIBMPI'] = 'x'\nfrom mpi4py import MPI", {}, False),
        ("import numpy, mpi4py.MPI", {"MPI4PY_MPIABI": "openmpi"}, False),
        ("import numpy, mpi4py.MPI", {"UCX_LOG_FILE": "ucx.%p"}, False),
    ],
)
def test_the_bundled_mpich_is_loaded_ahead_only_if_the_ranks_would_load_it_alike(
    tmp_path, source, env, is_loaded
):
    (tmp_path / "job.py").write_text(source)
    preload = choose("auto", Program("script", str(tmp_path / "job.py"), []), forks_once=False, env=env)
    assert [path.rpartition("/")[2] for path in preload.libraries] == ["libmpi.so.12"] * is_loaded
