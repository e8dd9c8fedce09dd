import sys

import click  # noqa: F401 (while it still finds itself on Linux)

sys.modules.update(dict.fromkeys(("resource", "fcntl", "termios", "pwd")))
from dlaunch.launcher.cli import main  # noqa: E402

sys.platform = "win32"
main()
