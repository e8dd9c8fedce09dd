"""Jobs under Open MPI's own mpiexec."""

from pathlib import Path

from support import needs
from support.jobs import ROOT, run


def launch(ranks, *program):
    python = Path(needs.side_python("openmpi"))
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm", "-n", ranks, python]
    env = {"PYTHONPATH": str(ROOT / "src")}
    return run(*options, *program, command=[python.with_name("mpiexec")], env=env)
