"""A rank's MPI belongs to the process that starts it. Its children neither end it nor start it again.

The launcher's runner loads this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_DESCRIPTOR = "PMI_FD"
# In the descriptor's place, once a process of the rank has started MPI: its pid.
_OWNER = "DLAUNCH_ATTEMPT_MPI_OWNER"
_OUR_DESCRIPTOR = "200"  # where dlaunch, and no other launcher, puts the process manager
_OPEN_MPI_FINALIZED = 5  # the last of its states

# Open MPI finds dlaunch by variables alone: those of PMIx, whose namespace begins like this, and these.
PMIX_PREFIX = "dlaunch-"
OPEN_MPI_STARTER = "OMPI_MCA_schizo"
OPEN_MPI_FOLDERS = tuple(f"OMPI_MCA_{part}_backing_directory" for part in ("btl_sm", "btl_vader", "osc_sm"))
_PMIX_SETTINGS = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX")  # which a site's module may set


def claim() -> None:
    """MPI has just started in this process. From now on a new program that starts MPI is a world of one."""
    _protect_forks()
    if os.environ.get(_DESCRIPTOR) == _OUR_DESCRIPTOR:
        hidden = _hide_from_children(os.getpid())
        os.set_inheritable(int(_OUR_DESCRIPTOR), False)
        os.execv = _handing_over(os.execv, hidden)
        os.execve = _handing_over(os.execve, hidden)


def renounce_in_worker() -> None:
    """Before MPI is loaded. A worker of a pool or a data loader is a world of one, even if it comes first."""
    if _is_worker() and os.environ.get(_DESCRIPTOR) == _OUR_DESCRIPTOR:
        _hide_from_children(os.getppid())


def is_child() -> bool:
    """In a job of dlaunch's own: is the rank's MPI another process's, or out of this one's reach?"""
    if _OWNER in os.environ:
        return os.environ[_OWNER] != str(os.getpid())
    if os.environ.get(_DESCRIPTOR) != _OUR_DESCRIPTOR:
        return False
    try:
        return _is_worker() or not stat.S_ISSOCK(os.fstat(int(_OUR_DESCRIPTOR)).st_mode)
    except OSError:
        return True


def as_launched(variables: Mapping[str, str]) -> Mapping[str, str]:
    """With the descriptor put back, since its absence would pass for the work of another launcher."""
    return {_DESCRIPTOR: _OUR_DESCRIPTOR, **variables} if _OWNER in variables else variables


def is_pmix_identity(name: str) -> bool:
    return name == OPEN_MPI_STARTER or (name.startswith("PMIX_") and not name.startswith(_PMIX_SETTINGS))


def _hide_from_children(owner: int) -> dict[str, str]:
    """Takes away, and returns, the variables that lead to the process manager."""
    folders = [name for name in OPEN_MPI_FOLDERS if f"/{PMIX_PREFIX}" in os.environ.get(name, "")]
    names = [_DESCRIPTOR, *filter(is_pmix_identity, os.environ), *folders]
    os.environ[_OWNER] = str(owner)
    return {name: os.environ.pop(name) for name in names}


def _is_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)


def _handing_over(execute: Callable[..., Any], hidden: Mapping[str, str]) -> Callable[..., Any]:
    """An exec keeps the process, and so its place in the job. All of `os.exec*` end in these two."""
    owner = os.getpid()

    @functools.wraps(execute)
    def hand_over(path: Any, argv: Any, *given: Any, **named: Any) -> Any:
        if os.getpid() != owner:
            return execute(path, argv, *given, **named)
        env = {**(given[0] if given else named.get("env", os.environ)), **hidden}
        env.pop(_OWNER, None)
        os.set_inheritable(int(_OUR_DESCRIPTOR), True)
        try:
            return sys.modules["posix"].execve(path, argv, env)
        finally:
            os.set_inheritable(int(_OUR_DESCRIPTOR), False)

    return hand_over


@functools.cache
def _protect_forks() -> None:
    os.register_at_fork(after_in_child=_skip_finalize_at_exit)


def _skip_finalize_at_exit() -> None:
    """Most forked children leave by `os._exit`, and so never touch their copy of the library."""
    atexit.register(_skip_finalize)
    # The library's C exit handlers talk to the process manager, and join threads that a fork has not copied.
    skip_c_exit_handlers()


def skip_c_exit_handlers() -> None:
    """Once Python has ended, leave with its status, and run none of those that are registered by now."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _skip_finalize() -> None:
    """mpi4py calls MPI_Finalize after Python has ended, which in a child would wait for the other ranks.

    Nothing turns that off once mpi4py is loaded, and an `os._exit` here would know no exit status.
    """
    mpi: Any = sys.modules["mpi4py.MPI"]
    if mpi.Is_finalized():
        return
    mpi._set_abort_status(0)  # under `python -m mpi4py`, a child's failure would abort the job
    library, key = ctypes.CDLL(mpi.__file__), ctypes.c_int()
    if hasattr(library, "ompi_mpi_state"):
        ctypes.c_int.in_dll(library, "ompi_mpi_state").value = _OPEN_MPI_FINALIZED
        return
    # MPICH's first step is to delete the attributes of COMM_SELF, and it returns if a destructor fails.
    failing_destructor = ctypes.CDLL(None).getpid  # in C, and never 0
    library.MPI_Comm_create_keyval(None, failing_destructor, ctypes.byref(key), None)
    mpi.COMM_SELF.Set_errhandler(mpi.ERRORS_RETURN)
    mpi.COMM_SELF.Set_attr(key.value, 0)
