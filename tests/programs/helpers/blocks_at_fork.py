"""Preloaded, it keeps the fork server from ever forking."""

import os
import pathlib
import time


def block():
    pathlib.Path("blocked").touch()
    time.sleep(600)


os.register_at_fork(before=block)
