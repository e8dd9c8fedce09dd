"""What users install works without the checkout. An editable install would hide a file left out."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import requires

import pytest

from support import needs
from support.jobs import ROOT, run

pytestmark = pytest.mark.timeout(600)  # pip downloads the dependencies

# Read on import, before the tests get a home of their own: pip needs the user's settings and cache.
USER_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
EXTENSIONS = {
    f"dlaunch/{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    for name in ("collectives/engines/shm/native", "state/streaming")
}
PACKAGES = {"src/dlaunch": "", "launcher": "launcher/", "collectives": "collectives/", "store": "store/"}


def call(*command, cwd=None, **variables):
    result = subprocess.run(
        command, cwd=cwd, env=USER_ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def source_files():
    return {
        f"dlaunch/{installed}{os.path.relpath(os.path.join(folder, name), ROOT / source)}"
        for source, installed in PACKAGES.items()
        for folder, _, names in os.walk(ROOT / source)
        for name in names
        if name.endswith((".py", ".typed", ".lua", ".cpp", ".css", ".pyi", ".c", ".h"))
    }


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since building writes into the tree, and an earlier build's files would be packed again."""
    litter = shutil.ignore_patterns(".*", "*venv*", "build", "dist", "*.egg-info", "__pycache__", "*.so")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "dlaunch", symlinks=True, ignore=litter)


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """`build` makes the sdist, then the wheel from the sdist: a whole wheel vouches for both."""
    folder = tmp_path_factory.mktemp("dist")
    source = shutil.copytree(checkout, folder / "source", symlinks=True)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_built_from_the_sdist_holds_every_source_file_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == source_files() | EXTENSIONS, (
        "is a kind of file missing from package-data in pyproject.toml?"
    )


def test_the_documented_install_without_mpich_names_every_other_dependency():
    declared = {re.match(r"[\w.-]+", line)[0] for line in requires("dlaunch") if "extra ==" not in line}
    named = re.search(r"--no-deps \.\npip install (.*)", (ROOT / "docs/reference/mpi.md").read_text())[1]
    assert set(named.split()) == declared - {"mpich"}


@pytest.mark.slow
def test_the_wheel_and_its_declared_dependencies_train_from_an_empty_folder(wheel, tmp_path):
    environment, empty = tmp_path / "environment", tmp_path / "empty"
    empty.mkdir()
    call(sys.executable, "-m", "venv", environment)
    call(environment / "bin/python", "-m", "pip", "install", "--no-compile", wheel)
    command = [environment / "bin/dlaunch"]
    job = run("--nproc", 8, ROOT / "scripts/train.py", command=command, cwd=empty, env={"PYTHONPATH": ""})
    assert "trained on 8 ranks" in job.stdout
    assert list(empty.iterdir()) == []

    # As docs/reference/mpi.md removes the bundled MPI. A system's own would be found next, so hide it.
    call(environment / "bin/python", "-m", "pip", "uninstall", "-y", "mpich")
    assert not list(environment.glob("lib/libmpi*"))
    options = {
        "command": command,
        "cwd": empty,
        "env": {"PYTHONPATH": "", "MPI4PY_LIBMPI": f"{environment}/lib"},
    }
    job = run("--nproc", 2, ROOT / "scripts/train.py", expect=1, **options)
    assert "the CPU communicator needs mpi4py and an MPI library" in job.stderr
    if importlib.util.find_spec("torch"):  # borrowed, since installing it again takes minutes
        (packages,) = environment.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        job = run("--nproc", 2, ROOT / "tests/collectives/programs/torch_store.py", **options)
        assert job.stdout.count("gradient 0.5") == 2


@pytest.mark.slow
def test_an_install_from_a_git_url_without_a_compiler_trains_on_mpi_and_says_so(checkout, tmp_path):
    git = [needs.program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    repository, target = (
        shutil.copytree(checkout, tmp_path / "repository", symlinks=True),
        tmp_path / "target",
    )
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Source"]):
        call(*git, *arguments, cwd=repository)
    options = ["--no-deps", "--no-build-isolation", "--no-compile", "--target", target]
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        *options,
        f"git+{repository.as_uri()}",
        cwd=tmp_path,
        CC="no-such-compiler",
    )
    installed = {str(path.relative_to(target)) for path in (target / "dlaunch").rglob("*") if path.is_file()}
    assert installed == source_files()
    options = {"command": [target / "bin/dlaunch"], "cwd": tmp_path, "env": {"PYTHONPATH": str(target)}}
    assert "trained on 2 ranks" in run("--nproc", 2, ROOT / "scripts/train.py", **options).stdout
    assert "without its C extension" in run("health-check", "--strict", expect=1, **options).stdout
