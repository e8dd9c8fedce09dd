"""Holds every port that the rank was given; rank 0 until its stdin closes."""

import os
import socket
import sys

ports = [os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[2]]
if os.environ["RANK"] == "0":
    ports += [os.environ["MASTER_PORT"], os.environ["PADDLE_MASTER"].rpartition(":")[2]]
servers = [socket.create_server(("", int(port))) for port in ports]
print(*ports, "bound")
if os.environ["RANK"] == "0":
    sys.stdin.read()
