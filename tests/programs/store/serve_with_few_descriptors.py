"""Serves a store with the token "t" and 40 descriptors, and prints its port."""

import resource
import socket

from dlaunch.store.tcp.server import StoreServer

resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
server = StoreServer(socket.create_server(("127.0.0.1", 0)), "t")
print(server.port, flush=True)
server.start()
server.wait()
