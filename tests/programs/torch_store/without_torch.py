"""Speaks to the gateway as torch's client would, within the limits and past them. For 2 ranks."""

import json
import os
import socket
import struct

import dlaunch.store
from dlaunch.launcher.torch_store.protocol import MAGIC, Code, string

host, *words = os.environ["DLAUNCH_ATTEMPT_TORCH"].split()
gateway, rank = map(int, words[:2])


def ask(line):
    with socket.create_connection((host, gateway)) as sock:
        sock.sendall(line + b"\n")
        return sock.makefile().readline()


def exchange(*requests):
    """All that comes back before a ping's reply, or None if the gateway hangs up."""
    with socket.create_connection((host, port)) as sock:
        try:
            sock.sendall(b"\0" + struct.pack("=I", MAGIC) + b"".join(requests) + bytes([Code.PING]) + b"pong")
            replies = b""
            while not replies.endswith(b"pong"):
                if not (data := sock.recv(1 << 16)):
                    return None
                replies += data
        except ConnectionError:
            return None
        return replies[:-4]


def request(code, *strings):
    return bytes([code]) + b"".join(map(string, strings))


for bad in (
    b"",
    b"[]",
    b"7",
    b"\xff",
    b'{"asker": 0, "rank": 5, "size": 2, "timeout": 1}',
    b'{"asker": 1e999}',
):
    assert ask(bad) == ""
port = json.loads(ask(json.dumps({"asker": rank, "rank": rank, "size": 2, "timeout": 0}).encode()))["port"]
if rank == 0:
    ours = dlaunch.store.connect(
        os.environ["DLAUNCH_ATTEMPT_STORE"], token=os.environ["DLAUNCH_ATTEMPT_TOKEN"]
    )
    endpoints = f"{os.environ['DLAUNCH_ATTEMPT_KEYS']}/endpoints"
    before = ours.get(endpoints)
    assert exchange(request(Code.LIST_KEYS)) == bytes(8)
    for key in (endpoints, f"/{endpoints}", "../../../endpoints", "endpoints"):
        assert exchange(request(Code.GET, key.encode()), request(Code.SET, key.encode(), b"x")) == bytes(8)
    assert ours.get(endpoints) == before
    assert exchange(request(Code.SET, b"\xff\xfe", b"1"), request(Code.GET, b"\xff\xfe")) == string(b"1")

    assert exchange(request(Code.ADD, b"endpoints") + struct.pack("=q", 1)) is None
    assert exchange(b"\x63") is None
    stored = 0
    while exchange(request(Code.SET, b"%d" % stored, bytes(100_000))) is not None:
        stored += 1
    assert exchange(request(Code.DELETE, b"0")) == struct.pack("=q", 1)
    print("stored", stored)
