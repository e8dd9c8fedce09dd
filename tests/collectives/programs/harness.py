"""Run a rank program's checks in order, and record each outcome for the test that launched it."""

import contextlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import dlaunch
from dlaunch.collectives.environment import CHECK_COLLECTIVES

CHECKED = CHECK_COLLECTIVES in os.environ


@contextlib.contextmanager
def refused(*words):
    try:
        yield
    except dlaunch.DlaunchError as error:
        assert all(word in str(error) for word in words), f"{words} not in: {error}"
    else:
        raise AssertionError(f"no error about {words}")


def run_checks(namespace, comm, folder, label, *arguments):
    """Every `check_*` function. The first failure ends the job, since its peers could be left waiting."""
    passed = []
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error")
                    check(comm, *arguments)
            except BaseException:
                sys.exit(f"{label} {name} failed on rank {comm.rank}:\n{traceback.format_exc()}")
            passed.append(name)
            Path(folder, f"{label}.{comm.rank}.json").write_text(json.dumps(passed))
