"""As sitecustomize, it holds up the preflight until there is a file called "go"."""

import os
import pathlib
import time

if "DLAUNCH_PREFLIGHT_SETTING" in os.environ:
    pathlib.Path(f"checking-{os.getpid()}").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
