"""Stands in for a package that is known to be safe. Each module notes the process that imported it."""

import os

PID = os.getpid()
