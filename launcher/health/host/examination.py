"""Starts the examiner, ends it on time, and accounts for every probe."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.health.findings import Check
from dlaunch.launcher.health.host.messages import MARK, News, Request
from dlaunch.launcher.health.host.probes import Probe, Reading, probes_for
from dlaunch.launcher.health.host.report import HostReport, Setting

# The current folder is taken off the path: a file there may have the name of a module of ours.
_EXAMINER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from dlaunch.launcher.health.host.examiner import main; main()"
)
_TIME_TO_KILL = 0.2


def examine(host: str, setting: Setting, *, quick: bool) -> HostReport:
    """Check this host, whose name in the findings is `host`, within `setting.time_limit`.

    `quick` leaves out what loads libraries or starts ranks, and accelerators that the job does not use.
    """
    output, on_time = _run_examiner(Request(setting, quick, os.getpid()))
    news: dict[str, Reading | None] = {}
    remarks = []
    for line in filter(None, output.splitlines()):
        try:
            item = codec.loads(News, line.removeprefix(MARK).encode())
            news[item.probe] = item.reading
        except ValueError:
            remarks.append(line)
    probes = probes_for(setting, quick=quick)
    patience = formatting.duration(setting.time_limit)
    readings = {
        probe.name: news.get(probe.name) or _absent(probe, news, on_time, patience) for probe in probes
    }
    if not news or (on_time and not all(news.get(probe.name) for probe in probes)):
        why = (remarks or ["it was killed"])[-1] if on_time else f"Python did not start in {patience}"
        fix = f"see that this works in the ranks' environment: {sys.executable} -m dlaunch --help"
        readings = {"examination": Reading("fail", f"the checks could not run: {why}", fix), **readings}
    return HostReport(
        [Check(name, host, found.status, found.detail, found.fix) for name, found in readings.items()],
        {name: version for found in readings.values() for name, version in found.versions.items()},
        next((found.compute for found in readings.values() if found.compute), None),
    )


def _absent(probe: Probe, news: dict[str, Reading | None], on_time: bool, patience: str) -> Reading:
    if on_time or not news:
        return Reading("skip", "the examination ended before this check did")
    if probe.name in news:
        return Reading("fail", f"the check hangs: no answer in {patience}", probe.if_stuck)
    awaited = [name for name in probe.after if not news.get(name)]
    return Reading("skip", f"not begun in {patience}" + "".join(f", for lack of {name}" for name in awaited))


def _run_examiner(request: Request) -> tuple[str, bool]:
    """What it printed, and whether it ended by itself."""
    limit = request.setting.time_limit
    deadline = time.monotonic() + max(limit - _TIME_TO_KILL, limit / 2)
    try:
        examiner = subprocess.Popen(
            [sys.executable, "-c", _EXAMINER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=request.setting.environment,
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot start a process: {error.strerror}", True
    try:
        output = examiner.communicate(codec.dumps(request), deadline - time.monotonic())[0]
        return output.decode(errors="replace"), True
    except subprocess.TimeoutExpired as late:
        return (late.output or b"").decode(errors="replace"), False
    finally:
        if examiner.returncode is None:
            _kill(examiner)


def _kill(examiner: subprocess.Popen[bytes]) -> None:
    """The ranks of the all-reduce are in other groups; their guardian sees to them."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(examiner.pid, signal.SIGKILL)
    for pipe in filter(None, (examiner.stdin, examiner.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the kernel stays
        examiner.wait(_TIME_TO_KILL / 2)
