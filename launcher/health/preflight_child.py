"""The process in which --preflight runs the quick checks. It has the ranks' environment and limits."""

from __future__ import annotations

import os
import signal
from dataclasses import dataclass

from dlaunch.launcher import codec
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.health.findings import Check

# A variable, because it holds the store's token and anyone can read a command line.
SETTING = "DLAUNCH_PREFLIGHT_SETTING"
# Vendors' libraries print to the same pipe.
REPORT_MARK = b"\ndlaunch-preflight:"


@dataclass(frozen=True)
class Result:
    checks: list[Check]


def main() -> None:
    for signum in JOB_SIGNALS:  # the agent decides what they mean, and the guardian ends this process
        signal.signal(signum, signal.SIG_IGN)
    from dlaunch.launcher.health.host import Setting, examine

    setting = codec.loads(Setting, os.environ.pop(SETTING).encode())
    checks = examine(os.uname().nodename, setting, quick=True).checks
    with open(1, "wb", closefd=False) as output:
        output.write(REPORT_MARK + codec.dumps(Result(checks)) + b"\n")
    os._exit(0)  # a check that was given up may have left a thread behind
