"""Run one command line under the tool that dlaunch replaces and under dlaunch, and compare the results.

A result is what follows `result: ` on a line of a rank's stdout, whatever prefix the launcher adds.
"""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

from support.jobs import DLAUNCH, ROOT, Job

SCRIPTS = ROOT / "tests/differential/scripts"
_BIN = Path(sys.executable).parent

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIEXEC = [str(_BIN / "mpiexec")]


def script(name):
    path = SCRIPTS / name
    assert path.exists(), f"there is no {path}"
    return path


def results(command, *lines, hosts=None, env=None, timeout=110, **options):
    """Of all ranks, sorted. Each line is a list of words; with `hosts`, each has its own."""
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(Job(*line, command=command, env=env, wrap=wrap, **options))
            for line, wrap in zip(lines, [host.wrap for host in hosts] if hosts else [()], strict=True)
        ]
        statuses = [job.wait(timeout) for job in jobs]
    output = "\n".join(job.output for job in jobs)
    assert not any(statuses), f"{command} ended with {statuses}:\n{output}"
    found = sorted(result for job in jobs for result in re.findall(r"result: (.*)", job.stdout))
    assert found, f"{command} gave no result:\n{output}"
    return found


def same_results(tool, *lines, ours=None, **options):
    """Returns them. `ours` are dlaunch's lines, where they differ from the tool's."""
    expected = results(tool, *lines, **options)
    found = results(DLAUNCH, *(ours or lines), **options)
    assert found == expected, "\n".join(["dlaunch gave", *found, "and the tool", *expected])
    return expected
