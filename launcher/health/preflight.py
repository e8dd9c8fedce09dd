"""The process in which --preflight runs the quick checks. It has the ranks' environment and limits."""

from __future__ import annotations

import os
import signal

from dlaunch.launcher import codec
from dlaunch.launcher.child.channel import CONTROL_FD, JOB_SIGNALS


def main(variable: str) -> None:
    for signum in JOB_SIGNALS:  # the agent decides what they mean, and the guardian ends this process
        signal.signal(signum, signal.SIG_IGN)
    from dlaunch.launcher.health.host import Setting, examine

    setting = codec.loads(Setting, os.environ.pop(variable).encode())
    with open(CONTROL_FD, "wb") as findings:
        findings.write(codec.dumps(examine(os.uname().nodename, setting, quick=True)))
    os._exit(0)  # a check that was given up may have left a thread behind
