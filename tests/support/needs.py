"""Skip a test for lack of a package, a program or root. In CI that is a failure instead.

A test that needs root, a server or a framework is in the slow tier, as is one marked `slow`.
"""

import importlib.util
import os
import shutil

import pytest

_FRAMEWORKS = ("accelerate", "deepspeed", "jax", "lightning", "paddle", "torch", "transformers")
_SERVERS = ("redis-server", "slurmctld", "sshd")

quick = False  # whether this run leaves out the slow tier


def slow_tier(reason):
    if quick:
        pytest.skip(f"slow tier: {reason}")


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip tests, but lacks {what}")
    pytest.skip(f"needs {what}")


def package(name):
    if name in _FRAMEWORKS:
        slow_tier(f"needs {name}")
    # For `a.b`, find_spec raises if there is no `a`.
    if not (importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name)):
        lacking(f"the Python package {name} (scripts/test --all)")


def program(name):
    if name in _SERVERS:
        slow_tier(f"needs {name}")
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return path or lacking(f"the system program {name}")


def root():
    slow_tier("needs root")
    if os.geteuid() != 0:
        lacking("root")


def side_python(name):
    """The interpreter of an environment that scripts/test --all keeps for packages that clash with ours."""
    slow_tier(f"needs the {name} environment")
    path = os.environ.get(f"TEST_PYTHON_{name.upper()}")
    return path or lacking(f"the {name} environment (scripts/test --all)")
