"""Starts the script as `python script.py` would, and tells the agent of a failure before teardown begins.

Teardown can hang (MPI_Finalize waits for every rank), and peers fail as soon as sockets close, so the
exit alone would come too late to show who failed first.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from . import channel, debugger, exceptions, main_module, origins, title
from .hooks import (
    children,
    gloo_exit,
    jax_cluster,
    paddle_gloo,
    role_port,
    slurm,
    torch_checks,
    torch_rendezvous,
)
from .probe import threads
from .probe.probe import RankProbe
from .steps import collective_steps, optimizer_steps
from .steps.step_counter import counter
from .system import affinity
from .timing.step_timer import StepTimer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import TracebackType

    from .channel import Message
    from .preload.learned_import import LearnedImport


def prepare_path(program: list[str]) -> str:
    """Set `sys.path` for [script, *args] or ["-m", module, *args]. Returns the new entry, if there is one."""
    folder = ""
    if not getattr(sys.flags, "safe_path", False):
        folder = os.getcwd() if program[0] == "-m" else os.path.dirname(os.path.realpath(program[0]))
        sys.path.insert(0, folder)
    if origins.shadowed():
        # What we would import later, and by then get from the user.
        with origins.StandardFirst():
            import traceback  # noqa: F401

            from .preload import import_watch  # noqa: F401
            from .probe import waits  # noqa: F401
            from .timing import clocks, timed_calls, wait_sampler  # noqa: F401

            children.mpi_owner()
        origins.forget_shadowed()
    return folder


def reopen_streams() -> None:
    """After a fork: the buffers remember what the fork server's streams were (seekable, not a terminal)."""
    if os.isatty(1) and sys.__stdout__ and not sys.__stdout__.write_through:
        sys.__stdout__.reconfigure(line_buffering=True)
    old = sys.stdin
    stdin = open(0, encoding=old.encoding, errors=old.errors, closefd=False, newline="\n")  # noqa: SIM115
    stdin.reconfigure(write_through=old.write_through)  # type: ignore[union-attr, unused-ignore]
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]


def _write_whole_lines() -> None:
    """Unbuffered, `print` writes word by word, which is slow on a terminal. Only rank 0 has its
    unfinished lines shown, and a carriage return flushes too."""
    if os.isatty(1) and os.environ["RANK"] != "0":
        sys.__stdout__.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def run(program: list[str], learned: Sequence[LearnedImport] = ()) -> None:
    os.set_inheritable(channel.CONTROL_FD, False)
    os.set_inheritable(channel.DEBUGGER_FD, False)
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

    title.show_rank(program)
    _write_whole_lines()
    if "SLURM_JOB_ID" in os.environ:
        slurm.shield()
    role_port.share_on_import()
    paddle_gloo.choose_interface_on_import()
    if rules := os.environ.pop(channel.LEARNING_VARIABLE, ""):
        from .preload.import_watch import ImportWatch

        ImportWatch(rules, learned, report)
    counter.connect(report)
    optimizer_steps.count_on_import()
    collective_steps.count_on_import()
    counter.subscribe(StepTimer())
    jax_cluster.announce_on_import()
    children.keep_from_mpi()
    debugger.install_on_import()
    torch_checks.install_on_import()
    torch_rendezvous.install_on_import()
    # The first registered runs last.
    atexit.register(lambda: report({"event": "exit-handlers-ran", "cpus": affinity.cpus_of(0)}))
    atexit.register(gloo_exit.await_threads)
    RankProbe(report, exceptions.describe)
    try:
        _execute(program)
    except SystemExit as leaving:
        code, said = leaving.code or 0, ""
        if leaving.code is not None and not isinstance(leaving.code, int):
            code, said = 1, str(leaving.code)[: exceptions.TEXT_LIMIT]
        if code := int(code) % 256:
            report_failure({**exceptions.describe(leaving), "event": "exit", "code": code, "message": said})
            debugger.post_mortem(leaving.__context__)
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
        error.with_traceback(trace)
        had_prompt = debugger.post_mortem_before(hook, error)
        try:
            hook(type(error), error, trace)
        except KeyboardInterrupt:  # the job was stopped at the hook's own prompt
            pass
        finally:  # also after its sys.exit
            if not had_prompt:
                debugger.post_mortem(error)

    sys.excepthook = show


def _is_still_stderr(pipe: os.stat_result) -> bool:
    try:
        return sys.stderr is sys.__stderr__ and os.path.samestat(pipe, os.fstat(2))
    except OSError:  # closed
        return False


def _execute(program: list[str]) -> None:
    if program[0] == "-m":
        import runpy

        runpy._run_module_as_main(program[1])  # type: ignore[attr-defined]
        return
    namespace = vars(sys.modules["__main__"])
    with open(path := namespace["__file__"], "rb") as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), namespace)


def main(program: list[str]) -> None:
    main_module.install(program)
    prepare_path(program)
    run(program)
