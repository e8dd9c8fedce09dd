"""Meets the other ranks at the master address, and prints what it was started with."""

import json
import os
import socket
import sys
from multiprocessing import connection

rank, master = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 0:
    family = socket.AF_INET6 if ":" in master[0] else socket.AF_INET
    with socket.create_server(("", master[1]), family=family) as server:
        for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
            server.accept()[0].close()
while rank and (peer := socket.socket(socket.AF_INET6 if ":" in master[0] else socket.AF_INET)):
    with peer:
        if peer.connect_ex(master) == 0:
            break
    connection.wait([], 0.02)
facts = {"rank": rank, "host": socket.gethostname(), "cwd": os.getcwd(), "argv": sys.argv[1:]}
print(json.dumps(dict(facts, env=dict(os.environ), stdin=sys.stdin.read())))
print("to stderr", file=sys.stderr)
