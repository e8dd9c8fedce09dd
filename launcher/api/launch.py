"""The caller's side: check the request, run the job, and return its results or raise its cause."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dlaunch.collectives.errors import UsageError
from dlaunch.launcher import codec, formatting
from dlaunch.launcher.api import replies
from dlaunch.launcher.api.folder import CallFolder, CallOutcome, CallRequest
from dlaunch.launcher.api.job import Job
from dlaunch.launcher.api.packing import CallPickler
from dlaunch.launcher.errors import EXIT_USAGE
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.store.errors import DlaunchError

T = TypeVar("T")


class RankTraceback(DlaunchError):
    """The `__cause__` of an exception from a rank: which rank it was, and the traceback there."""


class LaunchTimeout(DlaunchError, TimeoutError):
    """The ranks had not finished in time, and were stopped."""


def launch(
    fn: Callable[..., T],
    nproc: int | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` in `nproc` ranks on this machine, and return the results in rank order.

    Without `nproc` there is a rank for each accelerator, else one. `env` adds to the ranks' environment.
    The exception that caused a failure is raised here, with its rank and traceback as its `__cause__`.
    Any other failure is a `DlaunchError`, and so is running for longer than `timeout` seconds.
    """
    env = dict(env or {})
    _check(fn, nproc, args, env, timeout)
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    with contextlib.ExitStack() as stack:
        folder = CallFolder(Path(tempfile.mkdtemp(prefix="dlaunch-call-")).absolute())
        stack.callback(shutil.rmtree, folder.path, ignore_errors=True)
        job = stack.enter_context(contextlib.closing(Job(folder, path)))  # it starts up while we pickle
        classes, packages = _pack(folder, fn, tuple(args), dict(kwargs or {}))
        request = CallRequest(nproc and int(nproc), job.id, env, packages, path, [*map(str, sys.argv)])
        folder.request.write_bytes(codec.dumps(request))
        job.start()
        if not job.follow(timeout):
            late = f"the ranks had not finished after {formatting.duration(timeout or 0)}, and were stopped"
            raise LaunchTimeout("\n".join(filter(None, [late, job.stacks()])))
        if not folder.outcome.exists():
            raise DlaunchError("the process that supervised the ranks died, and they were killed with it")
        finished = codec.loads(CallOutcome, folder.outcome.read_bytes())
        if cause := finished.outcome.cause:
            raise _error_for(finished.outcome, cause, folder, classes)
        return [_result(folder, rank, classes) for rank in range(finished.nproc)]


def _check(fn: object, nproc: Any, args: object, env: Mapping[Any, Any], timeout: object) -> None:
    if not callable(fn):
        raise UsageError(f"launch() takes a function, not {fn!r:.80}; pass it without calling it")
    if nproc is not None and (not hasattr(nproc, "__index__") or operator.index(nproc) < 1):
        raise UsageError(f"nproc is a number of ranks from 1 up, not {nproc!r:.80}")
    if not isinstance(args, tuple | list):  # an array or a string would be taken apart
        raise UsageError(f"args is a tuple or a list, not a {type(args).__name__}; for one, write args=(x,)")
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)) or "=" in name or "\0" in name + value:
            raise UsageError(f"env maps variables' names to strings, not {name!r} to {value!r:.80}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout is a number of seconds above zero, or None; not {timeout!r:.80}")


def _pack(
    folder: CallFolder, fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[type], dict[str, str]]:
    """Returns the classes that went by value, and the file of each package that the call uses."""
    try:
        with folder.call.open("wb") as file:
            pickler = CallPickler(file)
            pickler.dump_call(fn, args, kwargs)
    except OSError as error:
        raise DlaunchError(
            f"cannot write the call in {folder.path}: {error}; set TMPDIR to a roomier folder"
        ) from error
    except Exception as error:
        raise UsageError(
            f"the function, a variable that it uses, or an argument cannot be sent to the ranks: {error}; "
            "create that object inside the function"
        ) from error
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in pickler.packages}
    return pickler.classes, {name: file for name, file in files.items() if isinstance(file, str)}


def _result(folder: CallFolder, rank: int, classes: Sequence[type]) -> Any:
    if not folder.result(rank).exists():
        raise DlaunchError(f"rank {rank} exited with status 0 before the function returned")
    try:
        with folder.result(rank).open("rb") as file:
            return replies.load(file, classes)
    except Exception as error:
        raise DlaunchError(f"the result of rank {rank} cannot be unpickled here: {error!r}") from error


def _error_for(
    outcome: Outcome, cause: Failure, folder: CallFolder, classes: Sequence[type]
) -> BaseException:
    if cause.kind == "startup" and cause.exit_code == EXIT_USAGE:
        return UsageError(cause.message)
    if cause.view and cause.kind == "stall" and folder.error(cause.view.rank).exists():
        # A timeout keeps its type, and says whom it waited for.
        hint = f"{verdict.headline(cause)}\n{cause.hint}"
        cause = dataclasses.replace(
            cause, kind="exception", rank=cause.view.rank, host=cause.view.host, hint=hint
        )
    if cause.kind == "exception" and cause.rank is not None:
        error, trace = _exception_of(cause, folder.error(cause.rank), classes)
        # The caller is not to take a rank's Ctrl-C for its own.
        if error is not None and not isinstance(error, KeyboardInterrupt | SystemExit):
            where = f"rank {cause.rank} on {cause.host} raised:"
            error.__cause__ = RankTraceback("\n".join(filter(None, [where, trace.rstrip(), cause.hint])))
            return error
    return DlaunchError(verdict.describe(dataclasses.replace(outcome, record=""), "the launch"))


def _exception_of(cause: Failure, file: Path, classes: Sequence[type]) -> tuple[BaseException | None, str]:
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        packed: replies.PackedError = pickle.loads(file.read_bytes())
        return packed.rebuild(classes), packed.traceback
    # The rank was stopped in a `finally` block, and the agent only saw what it was handling.
    name, _, text = cause.message.partition(": ")
    with contextlib.suppress(LookupError, TypeError):
        return replies.without_init(replies.exception_type(name), (text,), {}), cause.detail
    return None, ""
