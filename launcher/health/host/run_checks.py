"""Starts the check worker, ends it on time, and accounts for every check."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.agent import load
from dlaunch.launcher.health.findings import Check, overload_warning
from dlaunch.launcher.health.host.check_worker import MARK, CheckEvent, WorkerRequest
from dlaunch.launcher.health.host.checks import CheckResult, CheckSpec, HostReport, Setting, checks_for
from dlaunch.store.retry import Deadline

# The current folder is taken off the path: a file there may have the name of a module of ours.
_WORKER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from dlaunch.launcher.health.host.check_worker import main; main()"
)
_TIME_TO_KILL = 0.2
_IMPORT_FIX = "Check that the ranks' Python can import dlaunch"


_EXAMINATION = "examination"  # stands for all checks, where none could run


@dataclass
class _WorkerRun:
    on_time: bool  # it ended by itself
    reported: dict[str, CheckResult | None] = field(default_factory=dict)
    pids: dict[str, int] = field(default_factory=dict)  # by check
    other_lines: list[str] = field(default_factory=list)
    runnable: list[str] = field(default_factory=list)  # the checks that wanted a core when the time was up

    @classmethod
    def of_output(cls, output: bytes, *, on_time: bool) -> _WorkerRun:
        run = cls(on_time)
        for line in filter(None, output.decode(errors="replace").splitlines()):
            try:
                event = codec.loads(CheckEvent, line.removeprefix(MARK).encode())
                run.reported[event.check], run.pids[event.check] = event.result, event.pid
            except ValueError:
                run.other_lines.append(line)
        return run


def examine(host: str, setting: Setting, *, quick: bool) -> HostReport:
    """Check this host, whose name in the findings is `host`, within `setting.time_limit`.

    `quick` leaves out what loads libraries or starts ranks, and accelerators that the job does not use.
    """
    waiting = load.waiting_share()
    run = _run_worker(WorkerRequest(setting, quick))
    reported, on_time = run.reported, run.on_time
    checks = checks_for(setting, quick=quick)
    limit = formatting.duration(setting.time_limit)
    results = {
        check.name: reported.get(check.name) or _absent(check, reported, on_time, limit) for check in checks
    }
    if not reported or (on_time and not all(reported.get(check.name) for check in checks)):
        python = setting.python or sys.executable
        why = (run.other_lines or ["it was killed"])[-1] if on_time else f"Python did not start in {limit}"
        fix = f"see that this works in the ranks' environment: {python} -m dlaunch --help"
        if setting.python and on_time and not reported:
            why, fix = f"{python} cannot run dlaunch: {why}", _IMPORT_FIX
        results = {_EXAMINATION: CheckResult("fail", f"the checks could not run: {why}", fix), **results}
    overload = []
    held_up = [*run.runnable, *(name for name, found in results.items() if found.timed_out)]
    if held_up and (waiting := load.waiting_share()) >= load.CONTENDED:
        late = CheckResult("skip", "not finished in time, since the host is overloaded")
        results |= dict.fromkeys(held_up, late)
        overload = [overload_warning(host, waiting, "not all checks finished in time")]
    elif waiting >= load.OVERLOADED and (waiting := load.waiting_share()) >= load.OVERLOADED:  # it lasts
        overload = [overload_warning(host, waiting)]
    return HostReport(
        [
            *overload,
            *(Check(name, host, each.status, each.detail, each.fix) for name, each in results.items()),
        ],
        {name: version for found in results.values() for name, version in found.versions.items()},
        next((found.compute for found in results.values() if found.compute), None),
    )


def _absent(
    check: CheckSpec, reported: dict[str, CheckResult | None], on_time: bool, limit: str
) -> CheckResult:
    if on_time or not reported:
        return CheckResult("skip", "the examination ended before this check did")
    if check.name in reported:
        return CheckResult("fail", f"the check hangs: no answer in {limit}", check.if_stuck)
    awaited = "".join(f", for lack of {name}" for name in check.after if not reported.get(name))
    return CheckResult("skip", f"not begun in {limit}{awaited}")


def _run_worker(request: WorkerRequest) -> _WorkerRun:
    limit = request.setting.time_limit
    deadline = Deadline(max(limit - _TIME_TO_KILL, limit / 2))
    try:
        worker = subprocess.Popen(
            [request.setting.python or sys.executable, "-c", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=request.setting.environment,
            start_new_session=True,
        )
    except OSError as error:
        return _WorkerRun(on_time=True, other_lines=[f"cannot start a process: {error.strerror}"])
    try:
        output = worker.communicate(codec.dumps(request), deadline.left)[0]
        return _WorkerRun.of_output(output, on_time=True)
    except subprocess.TimeoutExpired as late:
        run = _WorkerRun.of_output(late.output or b"", on_time=False)
        unfinished = {name: pid for name, pid in run.pids.items() if pid}
        run.runnable = load.wanting_a_core(unfinished if run.reported else {_EXAMINATION: worker.pid})
        return run
    finally:
        if worker.returncode is None:
            _kill(worker)


def _kill(worker: subprocess.Popen[bytes]) -> None:
    """The ranks of the all-reduce are in other groups; their guardian sees to them."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    for pipe in filter(None, (worker.stdin, worker.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the kernel stays
        worker.wait(_TIME_TO_KILL / 2)
