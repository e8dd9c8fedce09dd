"""Prints the port of a link listener, and serves until standard input ends."""

import sys

from dlaunch.launcher.health.links.listener import Listener

with Listener("secret") as listener:
    print(listener.port, flush=True)
    sys.stdin.read()
