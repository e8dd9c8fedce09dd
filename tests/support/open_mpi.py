"""Open MPI 5 from its wheel, Open MPI 4.1 from Debian, and jobs under the former's own mpiexec."""

import subprocess
from pathlib import Path

from support import needs
from support.jobs import ROOT, run

KINDS = ("wheel", "debian")


def folder(kind):
    """That holds its libmpi.so.40."""
    if kind == "wheel":
        return Path(needs.side_python("openmpi")).parents[1] / "lib"
    needs.slow_tier("needs Debian's Open MPI")
    needs.program("mpicc.openmpi")
    return next(Path("/usr/lib").glob("*/libmpi.so.40")).parent


def variables(kind):
    """They make this environment's mpi4py load it."""
    return {"MPI4PY_LIBMPI": str(folder(kind) / "libmpi.so.40")}


def compiled(kind, source, into):
    needs.program("cc")
    mpicc = folder(kind).with_name("bin") / "mpicc" if kind == "wheel" else needs.program("mpicc.openmpi")
    made = into / f"{source.stem}-{kind}"
    subprocess.run([mpicc, source, "-o", made], check=True, timeout=60)
    return made


def launch(ranks, *program):
    python = Path(needs.side_python("openmpi"))
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm", "-n", ranks, python]
    env = {"PYTHONPATH": str(ROOT / "src")}
    return run(*options, *program, command=[python.with_name("mpiexec")], env=env)
