"""Rank 0 listens on the port in a variable, or on that number, and rank 1 connects, as libraries do."""

import os
import socket
import sys
import time

host, port = os.environ["MASTER_ADDR"], int(os.environ.get(sys.argv[1], sys.argv[1]).rpartition(":")[2])
if os.environ["RANK"] == "0":
    assert socket.create_server(("", port)).accept()[0].recv(5) == b"hello"
    sys.exit()
while True:
    try:
        socket.create_connection((host, port)).sendall(b"hello")
        break
    except OSError:
        time.sleep(0.2)
