"""Imports numpy, whose reads of variables cannot be seen, after the test's set_up.py."""

import set_up  # noqa: F401

# isort: split
import numpy.random

print(numpy.random.rand())
