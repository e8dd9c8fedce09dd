"""Starts the script as `python script.py` would, and tells the agent of a failure before teardown begins.

Teardown can hang (MPI_Finalize waits for every rank), and peers fail as soon as sockets close, so the
exit alone would come too late to show who failed first.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader

from . import (
    channel,
    children,
    exceptions,
    files,
    jax_cluster,
    slurm,
    threads,
    torch_checks,
    torch_rendezvous,
)
from .probe import RankProbe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import TracebackType

    from .channel import Message
    from .learned_import import LearnedImport


def prepare(program: list[str]) -> str:
    """Set `sys.argv` and `sys.path` for [script, *args] or ["-m", module, *args]. Returns the path entry."""
    if program[0] == "-m":
        sys.argv[:], folder = ["-m", *program[2:]], os.getcwd()
    else:
        sys.argv[:], folder = program, os.path.dirname(os.path.realpath(program[0]))
    sys.orig_argv[1:] = program
    if getattr(sys.flags, "safe_path", False):
        return ""
    sys.path.insert(0, folder)
    # The script's own json.py or select.py must win over what we imported for ourselves.
    ours = sys.modules.keys() - sys.modules[__name__.partition(".")[0]].modules_at_start
    shadowed = {name for name in files.names_in(folder) & ours if _is_module(os.path.join(folder, name))}
    for name in ours:
        if name.partition(".")[0] in shadowed - set(sys.builtin_module_names):
            del sys.modules[name]
    return folder


def _is_module(stem: str) -> bool:
    return os.path.isfile(stem + ".py") or os.path.isfile(os.path.join(stem, "__init__.py"))


def reopen_streams() -> None:
    """After a fork: stdin's buffer remembers what the fork server's was (seekable, not a terminal)."""
    old = sys.stdin
    stdin = open(0, encoding=old.encoding, errors=old.errors, closefd=False, newline="\n")  # noqa: SIM115
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]


def run(program: list[str], learned: Sequence[LearnedImport] = ()) -> None:
    os.set_inheritable(channel.CONTROL_FD, False)
    pid, control, stderr = os.getpid(), os.fstat(channel.CONTROL_FD), os.fstat(2)
    reporting = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]

    def report(message: Message) -> None:
        try:
            # Not from a child that the script forked, and not into a file that took our number.
            if os.getpid() == pid and os.path.samestat(control, os.fstat(channel.CONTROL_FD)):
                data = channel.frame(message)
                with reporting:  # a long one goes in pieces, between which the probe must not write
                    while data:
                        data = data[os.write(channel.CONTROL_FD, data) :]
        except OSError:
            return

    def report_failure(message: Message) -> None:
        report({**message, "saving": threads.is_saving()})

    if "SLURM_JOB_ID" in os.environ:
        slurm.shield()
    if rules := os.environ.pop(channel.LEARNING_VARIABLE, ""):
        from .import_watch import ImportWatch

        ImportWatch(rules, learned, report)
    jax_cluster.announce_on_import()
    children.keep_from_mpi()
    torch_checks.install_on_import()
    torch_rendezvous.install_on_import()
    atexit.register(report, {"event": "exit-handlers-ran"})  # the first registered runs last
    RankProbe(report, exceptions.describe)
    try:
        _execute(program)
    except SystemExit as leaving:
        code, said = leaving.code or 0, ""
        if leaving.code is not None and not isinstance(leaving.code, int):
            code, said = 1, str(leaving.code)[: exceptions.TEXT_LIMIT]
        if code := int(code) % 256:
            report_failure({**exceptions.describe(leaving), "event": "exit", "code": code, "message": said})
        else:
            report({"event": "finished"})
        raise
    except BaseException as error:
        prints = exceptions.prints_traceback(sys.excepthook) and _is_still_stderr(stderr)
        report_failure({**exceptions.describe(error), "event": "exception", "prints": prints})
        _show_later(error, exceptions.script_trace(error))
        raise
    report({"event": "finished"})


def _show_later(error: BaseException, trace: TracebackType | None) -> None:
    """Let the interpreter end as it always does for this exception, but show only the script's frames."""
    hook = sys.excepthook

    def show(*_: object) -> None:
        sys.excepthook = hook
        sys.last_traceback = trace
        hook(type(error), error.with_traceback(trace), trace)

    sys.excepthook = show


def _is_still_stderr(pipe: os.stat_result) -> bool:
    try:
        return sys.stderr is sys.__stderr__ and os.path.samestat(pipe, os.fstat(2))
    except OSError:  # closed
        return False


_replaced_main: list[object] = []  # boot.py is still running in it


def _execute(program: list[str]) -> None:
    _replaced_main.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__dict__["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    if program[0] == "-m":
        import runpy

        runpy._run_module_as_main(program[1])  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), program[0])
    main.__dict__.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), main.__dict__)


def main(program: list[str]) -> None:
    if channel.LEARNING_VARIABLE in os.environ:
        from . import import_watch  # noqa: F401 (now, before the script's folder can shadow what it imports)
    prepare(program)
    run(program)
