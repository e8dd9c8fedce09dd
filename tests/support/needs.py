"""Skip a test for lack of a package, a program or root. In CI that is a failure instead."""

import importlib.util
import os
import shutil

import pytest


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip tests, but lacks {what}")
    pytest.skip(f"needs {what}")


def package(name):
    if importlib.util.find_spec(name) is None:
        lacking(f"the Python package {name} (scripts/test --all)")


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return path or lacking(f"the system program {name}")


def root():
    if os.geteuid() != 0:
        lacking("root")


def side_python(name):
    """The interpreter of an environment that scripts/test --all keeps for packages that clash with ours."""
    path = os.environ.get(f"TEST_PYTHON_{name.upper()}")
    return path or lacking(f"the {name} environment (scripts/test --all)")
