"""As sitecustomize, it stops the prober when it comes to the links."""

import os
import signal
import sys

if any(word.endswith("health.prober") for word in sys.orig_argv):
    from dlaunch.launcher.health.links import prober

    prober.probe_round = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
