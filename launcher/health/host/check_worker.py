"""The process that runs the checks, each in a child of its own, and prints what becomes of them.

It starts in the ranks' environment, so that it finds the libraries that they would. It has no threads and
loads no driver, so it may fork. Keeping time is its parent's job.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys

from dlaunch.launcher import codec
from dlaunch.launcher.child import system
from dlaunch.launcher.failure.outcome import signal_name
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.host.checks import CheckResult, CheckSpec, Setting, checks_for

MARK = "check: "  # Python's start-up may print too


@dataclass(frozen=True)
class WorkerRequest:
    """On standard input, since it holds the token."""

    setting: Setting
    quick: bool


@dataclass(frozen=True)
class CheckEvent:
    check: str
    result: CheckResult | None = None  # None when it has only begun
    pid: int = 0  # in which it has begun


@dataclass(frozen=True)
class _Child:
    check: CheckSpec
    answer: int  # files, in memory on Linux: the disk may be what hangs
    output: int


def main() -> None:
    request = codec.loads(WorkerRequest, sys.stdin.buffer.read())
    system.die_with(os.getppid())  # if the caller has gone already, the first event finds its pipe broken
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    waiting = checks_for(request.setting, quick=request.quick)
    running: dict[int, _Child] = {}
    done: set[str] = set()
    while waiting or running:
        for check in [check for check in waiting if done.issuperset(check.after)]:
            waiting.remove(check)
            child = _Child(check, system.anonymous_file("answer"), system.anonymous_file("output"))
            running[pid := _start(child, request.setting)] = child
            _emit(CheckEvent(check.name, pid=pid))
        pid, status = os.wait()
        child = running.pop(pid)
        done.add(child.check.name)
        _emit(CheckEvent(child.check.name, _result_of(child, os.waitstatus_to_exitcode(status))))
    os._exit(0)


def _start(child: _Child, setting: Setting) -> int:
    worker = os.getpid()
    if pid := os.fork():
        return pid
    try:
        system.die_with(worker)
        os.dup2(child.output, 1)
        os.dup2(child.output, 2)
        os.write(child.answer, codec.dumps(_run(child.check, setting)))
    finally:
        os._exit(0)


def _run(check: CheckSpec, setting: Setting) -> CheckResult:
    if check.linux_only and not system.IS_LINUX:
        return CheckResult("skip", "this is checked only on Linux")
    module, _, function = check.function.partition(".")
    try:
        result: CheckResult = getattr(importlib.import_module(f"{__package__}.{module}"), function)(setting)
    except Exception as error:
        return CheckResult("skip", f"the check could not run: {type(error).__name__}: {error}")
    return result


def _result_of(child: _Child, code: int) -> CheckResult:
    answer, output = _contents(child.answer), _contents(child.output)
    os.close(child.answer)
    os.close(child.output)
    if answer:
        return codec.loads(CheckResult, answer.encode())
    ending = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
    last_line = output.strip().rpartition("\n")[2][:300]
    return CheckResult("fail", f"the check {ending}" + (last_line and f": {last_line}"), child.check.if_stuck)


def _contents(fd: int) -> str:
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")


def _emit(event: CheckEvent) -> None:
    print(f"\n{MARK}{codec.dumps(event).decode()}", flush=True)
