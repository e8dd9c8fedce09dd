"""Leaves MASTER_PORT in TIME_WAIT, and fails in the first attempt."""

import os
import socket
import sys

env = os.environ
if env["RANK"] == "0":
    server = socket.create_server((env["MASTER_ADDR"], int(env["MASTER_PORT"])))
    client = socket.create_connection(server.getsockname())
    server.accept()[0].close()
    print(env["MASTER_PORT"], env["OMP_NUM_THREADS"], env["ROLE_NAME"], sys.argv[1:])
    sys.exit(env["TORCHELASTIC_RESTART_COUNT"] == "0")
