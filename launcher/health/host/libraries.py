"""Which Python, packages, MPI and collective library the ranks would get."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.checks import CheckResult, Setting

_INSTALLERS = ("pip", "setuptools", "wheel", "uv")  # no rank runs them
_MPI_FILE = re.compile(r"/\S*/libmpi(?:ch|_abi|_cray|_gnu\w*)?\.so[.\d]*$", re.MULTILINE)
_MPI_HOMES = ("I_MPI_ROOT", "MPI_HOME", "MPI_ROOT", "MPICH_DIR")


def python(setting: Setting) -> CheckResult:
    from dlaunch.launcher.agent.identity import installed_versions

    packages = {name: version for name, version in installed_versions().items() if name not in _INSTALLERS}
    version = sys.version.split()[0]
    detail = f"{version} at {sys.executable}, with {formatting.count(len(packages), 'package')}"
    return CheckResult("ok", detail, versions={"Python": version, **packages})


def mpi(setting: Setting) -> CheckResult:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        reason = "; ".join(str(error).splitlines()[:2])
        fix = (
            "correct or unset MPI4PY_LIBMPI" if "MPI4PY_LIBMPI" in os.environ else "pip install mpi4py mpich"
        )
        return CheckResult("warn", f"dlaunch.init() and mpi4py will not work: {reason}", fix)
    title = " ".join(re.split(r"[\n,\0]", MPI.Get_library_version())[0].replace("Version:", "").split())
    path = next(iter(_MPI_FILE.findall(read_kernel_file("/proc/self", "maps"))), "")  # unknown off Linux
    detail, versions = title + (path and f" from {path}"), {"MPI": title}
    if (
        path
        and _is_bundled(path)
        and "MPI4PY_LIBMPI" not in os.environ
        and (site := next(_site_mpis(path), None))
    ):
        detail = f"the bundled {detail} shadows the site's {site}, which may know the network better"
        return CheckResult("warn", detail, f"export MPI4PY_LIBMPI={site}", versions)
    return CheckResult("ok", detail, versions=versions)


def _is_bundled(path: str) -> bool:
    """The mpich wheel keeps its transports in a folder beside the library."""
    from dlaunch.launcher.agent.identity import installed_versions

    return os.path.isdir(os.path.join(os.path.dirname(path), "mpich")) and "mpich" in installed_versions()


def _site_mpis(loaded: str) -> Iterator[str]:
    """Those that a module file has set up."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    homes = [os.environ.get(variable, "") for variable in _MPI_HOMES]
    homes += [os.path.dirname(folder) for folder in os.get_exec_path() if os.path.exists(f"{folder}/mpiexec")]
    folders += [f"{home}/{lib}" for home in filter(None, homes) for lib in ("lib", "lib64", "lib/release")]
    for path in (f"{folder}/libmpi.so.{abi}" for folder in filter(None, folders) for abi in (12, 40)):
        if os.path.isfile(path) and not os.path.samefile(path, loaded) and not _is_bundled(path):
            yield path


def device_library(setting: Setting) -> CheckResult:
    if setting.device == "cpu":
        return CheckResult("skip", "a job on the CPU loads none")
    from dlaunch.collectives.device.inventory import take_inventory
    from dlaunch.collectives.engines.ccl.library import load_ccl
    from dlaunch.collectives.errors import CommunicationError

    if (maker := take_inventory(os.environ, setting.device).vendor) is None:
        return CheckResult("skip", f"no {setting.device.upper()} is visible")
    try:
        title = load_ccl(maker.library).title
    except CommunicationError as error:  # only a warning: a framework may have one built in
        variable = f"DLAUNCH_{maker.library.upper()}_LIBRARY"
        return CheckResult(
            "warn", str(error), f"install it as said, or export {variable}=/path/to/the/library"
        )
    name, _, version = title.partition(" ")
    return CheckResult("ok", f"{title} loads", versions={name: version} if version else {})
