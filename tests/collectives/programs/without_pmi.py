"""Hides the job from MPI."""

import os

import dlaunch

for name in [name for name in os.environ if name.startswith(("PMI_", "MPI_LOCAL"))]:
    del os.environ[name]
dlaunch.init()
