"""Asks an agent for a part as another job's agent would, and says how much it was sent."""

import json
import socket
import sys

commit = {"serial": 5, "step": 5, "origin": "any", "layout": [[2, 1]]}
body = json.dumps({"commit": commit, "wanted": "rank-0"}).encode()
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=30) as connection:
    connection.sendall(bytes(16) + len(body).to_bytes(4, "big") + bytes(32) + body)
    print(len(connection.makefile("rb").read()), "bytes, then the end")
