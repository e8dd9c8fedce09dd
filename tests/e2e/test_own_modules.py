"""A module is what it resolves to for the ranks, whatever its name."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.jobs import run, write_script

# Each rank must run it, and before numpy is imported.
OWN = "import sys\nprint('own', 'numpy' in sys.modules)\n"


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_script(folder, source, name)


def assert_as_python(folder, command, *options, python=sys.executable, python_env=None, env=None):
    """Returns what dlaunch said."""
    variables = [f"{name}={value}" for name, value in (python_env or env or {}).items()]
    plain = subprocess.run(["env", *variables, python, *command], cwd=folder, capture_output=True, text=True)
    assert plain.returncode == 0 and "own" in plain.stdout, plain.stderr
    job = run("--nproc", 2, "-v", "--python", python, *options, *command, cwd=folder, env=env)
    for rank in (0, 1):
        lines = [line[4:] for line in job.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert lines == plain.stdout.splitlines(), job.output
    assert "own False" not in job.stderr and "own True" not in job.stderr  # no helper ran it
    return job.stderr


@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("datasets", "datasets/__init__.py"),
        ("evaluate.metric", "evaluate/metric.py"),
        ("torch", "torch.py"),
        ("logging", "logging/__init__.py"),
    ],
)
def test_a_module_on_pythonpath_is_the_users_own(tmp_path, module, file):
    write(tmp_path, {file: OWN, "tools/job.py": f"import {module}\nimport numpy"})
    said = assert_as_python(tmp_path, ["tools/job.py"], env={"PYTHONPATH": "."})
    assert f"{module.partition('.')[0]} is {tmp_path}/" in said


def test_what_precedes_the_users_module_is_still_preloaded(tmp_path):
    write(tmp_path, {"lib/yaml.py": OWN, "job.py": "import numpy, yaml\nimport numpy.fft"})
    path = shutil.make_archive(tmp_path / "lib", "zip", tmp_path / "lib")
    said = assert_as_python(tmp_path, ["job.py"], f"--env=PYTHONPATH={path}", python_env={"PYTHONPATH": path})
    assert "preloaded numpy" in said and f"yaml is {path}/yaml.py" in said


@pytest.mark.parametrize("preload", ["none", "decimal"])
def test_the_standard_librarys_names_are_the_users_to_take(tmp_path, preload):
    """dlaunch's own code imports all of these, at once or when a rank fails."""
    names = ["json", "select", "signal", "socket", "random", "ctypes", "threading", "types", "token", "dis"]
    write(tmp_path, {f"lib/{name}.py": f"print('own {name}')" for name in ("json", "socket", "random")})
    write(
        tmp_path, {f"{name}.py": f"print('own {name}')" for name in set(names) - {"json", "socket", "random"}}
    )
    write(tmp_path, {"job.py": f"import {', '.join(names[:-2])}", "fails.py": "raise KeyError('planted')"})
    options, job = (
        ["--preload", preload, "--check-collectives", f"--env=PYTHONPATH={tmp_path}/lib"],
        [f"{tmp_path}/job.py"],
    )
    (tmp_path / "empty").mkdir()
    said = assert_as_python(tmp_path / "empty", job, *options, python_env={"PYTHONPATH": f"{tmp_path}/lib"})
    assert ("preloaded" in said) == (preload != "none")
    failed = run(*options, tmp_path / "fails.py", expect=1)
    assert "raised KeyError: 'planted'" in failed.stderr and "own " not in failed.stdout


@pytest.fixture
def other(tmp_path):
    """Another environment's interpreter and site-packages. It finds our packages too, after its own."""
    venv.create(tmp_path / "other", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "other"}))
    (site / "z.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "other/bin/python", site


def test_an_installed_or_editable_module_is_public_only_with_its_distribution(tmp_path, other):
    python, site = other
    write(tmp_path, {"job.py": "import datasets\nimport numpy", "project/datasets/__init__.py": OWN})
    (tmp_path / "project/datasets.egg-info").mkdir()
    (site / "editable.pth").write_text(str(tmp_path / "project"))
    assert "fresh processes" in assert_as_python(tmp_path, ["job.py"], python=python)
    write(site, {"datasets/__init__.py": OWN, "project-1.0.dist-info/RECORD": ""})
    assert "fresh processes" in assert_as_python(tmp_path, ["job.py"], python=python)
    (site / "datasets-4.0.dist-info").mkdir()
    assert "preloaded numpy" in run("--nproc", 2, "--python", python, "job.py", cwd=tmp_path).stderr


def test_a_public_package_does_not_bring_the_users_module_into_the_fork_server(tmp_path, other):
    python, site = other
    write(site, {"accelerate.py": "import numpy\ntry: import datasets.own\nexcept ImportError: pass"})
    write(tmp_path, {"tools/job.py": "import accelerate", "datasets/own.py": OWN})
    said = assert_as_python(tmp_path, ["tools/job.py"], python=python, env={"PYTHONPATH": "."})
    assert "preloaded numpy" in said and "datasets/own.py is the script's own" in said


def test_the_module_to_run_is_the_one_that_the_ranks_find(tmp_path, other):
    python, site = other
    write(tmp_path, {"lib/job.py": "import numpy\nprint('own')", "agents/job.py": "import numpy"})
    lib, agents = {"PYTHONPATH": "lib"}, {"PYTHONPATH": "agents"}
    assert "preloaded numpy" in assert_as_python(
        tmp_path, ["-m", "job"], "--env=PYTHONPATH=lib", python_env=lib
    )
    write(site, {"job.py": OWN})
    none = {"PYTHONPATH": ""}
    said = assert_as_python(
        tmp_path, ["-m", "job"], "--env=PYTHONPATH=", python=python, python_env=none, env=agents
    )
    assert "the ranks' job is not" in said
