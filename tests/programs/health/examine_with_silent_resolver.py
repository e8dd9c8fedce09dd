"""Prints the report of a host whose name server never answers. Needs namespaces of its own."""

import socket

from dlaunch.launcher import codec
from dlaunch.launcher.health.host import Setting, examine

silent = socket.socket(type=socket.SOCK_DGRAM)
silent.bind(("127.0.0.1", 53))
socket.sethostname("unlisted")
print(codec.dumps(examine("here", Setting(device="gpu", time_limit=7), quick=False)).decode())
