"""Imports the modules in $LATE after the test's set_up.py has run, and prints what it can tell of them.

With $HOLD, the first attempt then waits for the file "go", and kills itself.
"""

import importlib
import json
import os
import signal
import sys
import time
import warnings

import accelerate
import set_up  # noqa: F401


def view():
    return {
        "modules": sorted(name for name in sys.modules if name.startswith("accelerate")),
        "attributes": dir(accelerate).count("late"),
        "variable": os.environ.get("LATE_CACHE"),
        "filters": repr(warnings.filters),
        "policy": os.sched_getscheduler(0),
        "nice": os.nice(0),
    }


before = view()
modules = [importlib.import_module(name) for name in os.environ["LATE"].split()]
late = sys.modules.get("accelerate.late")
report = {
    "warm": [module.__name__ for module in (accelerate, *modules) if os.getpid() != module.PID],
    "mode": late and late.MODE,
    "seen": [before, view(), late and (late.log.disabled, type(late.__spec__.loader).__name__)],
}
print(json.dumps(report))
if "HOLD" in os.environ and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
