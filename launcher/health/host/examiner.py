"""The process that runs the probes, each in a child of its own, and prints what becomes of them.

It starts in the ranks' environment, so that it finds the libraries that they would. It has no threads and
loads no driver, so it may fork. Keeping time is its parent's job.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
from dataclasses import dataclass

from dlaunch.launcher import codec
from dlaunch.launcher.child import system
from dlaunch.launcher.failure.outcome import signal_name
from dlaunch.launcher.health.host.messages import MARK, News, Request
from dlaunch.launcher.health.host.probes import Probe, Reading, probes_for
from dlaunch.launcher.health.host.report import Setting


@dataclass(frozen=True)
class _Child:
    probe: Probe
    answer: int  # files, in memory on Linux: the disk may be what hangs
    output: int


def main() -> None:
    request = codec.loads(Request, sys.stdin.buffer.read())
    system.die_with(request.parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    waiting = probes_for(request.setting, quick=request.quick)
    running: dict[int, _Child] = {}
    done: set[str] = set()
    while waiting or running:
        for probe in [probe for probe in waiting if done.issuperset(probe.after)]:
            waiting.remove(probe)
            child = _Child(probe, system.anonymous_file("answer"), system.anonymous_file("output"))
            running[_start(child, request.setting)] = child
            _tell(News(probe.name))
        pid, status = os.wait()
        child = running.pop(pid)
        done.add(child.probe.name)
        _tell(News(child.probe.name, _reading(child, os.waitstatus_to_exitcode(status))))
    os._exit(0)


def _start(child: _Child, setting: Setting) -> int:
    examiner = os.getpid()
    if pid := os.fork():
        return pid
    try:
        system.die_with(examiner)
        os.dup2(child.output, 1)
        os.dup2(child.output, 2)
        os.write(child.answer, codec.dumps(_run(child.probe, setting)))
    finally:
        os._exit(0)


def _run(probe: Probe, setting: Setting) -> Reading:
    if probe.linux_only and not system.IS_LINUX:
        return Reading("skip", "this is checked only on Linux")
    module, _, function = probe.function.partition(".")
    try:
        reading: Reading = getattr(importlib.import_module(f"{__package__}.{module}"), function)(setting)
    except Exception as error:
        return Reading("skip", f"the check could not run: {type(error).__name__}: {error}")
    return reading


def _reading(child: _Child, code: int) -> Reading:
    answer, output = contents(child.answer), contents(child.output)
    os.close(child.answer)
    os.close(child.output)
    if answer:
        return codec.loads(Reading, answer.encode())
    ending = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
    last_words = output.strip().rpartition("\n")[2][:300]
    return Reading("fail", f"the check {ending}" + (last_words and f": {last_words}"), child.probe.if_stuck)


def contents(fd: int) -> str:
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")


def _tell(news: News) -> None:
    print(f"\n{MARK}{codec.dumps(news).decode()}", flush=True)
