"""Asks an agent for a part as another job's agent would, and says how many bytes it was sent."""

import contextlib
import json
import socket
import sys

commit = {"serial": 5, "step": 5, "origin": "any", "layout": [[2, 1]]}
body = json.dumps({"commit": commit, "wanted": "rank-0"}).encode()
received = b""
address = sys.argv[1], int(sys.argv[2])
with socket.create_connection(address, timeout=30) as connection, contextlib.suppress(ConnectionError):
    connection.sendall(bytes(16) + len(body).to_bytes(4, "big") + bytes(32) + body)
    while data := connection.recv(1 << 16):
        received += data
print(len(received))
