"""A rank of some role, which does what its arguments say, in order. NAME@1 is for rank 1 alone."""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import numpy

import dlaunch

env, facts = os.environ, {}


def show():
    known = {"env": dict(env), "pid": os.getpid(), "parent": os.getppid(), "host": os.uname().nodename}
    print("shows", json.dumps({**known, "python": sys.executable, **facts}))


def show_host():
    """In a short line, since srun mixes the pieces of long ones."""
    print("shows", json.dumps({"host": os.uname().nodename}))


def reduce():
    facts["sum"] = int(dlaunch.init().all_reduce(numpy.array([int(env["RANK"]) + 1]))[0])


def listen():
    """Without SO_REUSEADDR. It answers each client with its name and pid."""
    server = socket.socket()
    server.bind(("", int(env["ROLE_PORT"])))
    server.listen()

    def answer():
        while True:
            with server.accept()[0] as client:
                client.sendall(f"{env['ROLE_NAME']}:{env['RANK']} {os.getpid()}".encode())

    threading.Thread(target=answer, daemon=True).start()


def ask(role):
    """Each of its ranks, once and without a second try."""
    for endpoint in env[f"ROLE_ENDPOINTS_{role.upper()}"].split(","):
        host, _, port = endpoint.rpartition(":")
        with socket.create_connection((host, int(port))) as server:
            facts.setdefault("answers", []).append(server.makefile().read())


def hang_up():
    """On its first client, before the reason for that is known."""
    with socket.create_server(("", int(env["ROLE_PORT"]))) as server:
        server.accept()[0].close()
    time.sleep(0.3)


def pester(role):
    while True:
        ask(role)


def fork():
    """A child that holds the rank's sockets."""
    if (pid := os.fork()) == 0:
        time.sleep(600)
    facts["child"] = pid


def train(steps):
    state = dlaunch.State({"total": numpy.zeros(1)}, every=1)
    facts["resumed"] = state.step
    for step in state.steps(int(steps)):
        dlaunch.init().barrier()
        if step == 3 and env["RANK"] == env["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("step 3 fails once")


def until(path):
    while not Path(path).exists():
        time.sleep(0.02)


def fail():
    raise RuntimeError("this rank gives up")


ACTIONS = {
    **{
        each.__name__: each for each in (show, reduce, listen, ask, hang_up, pester, fork, train, until, fail)
    },
    "show_host": show_host,
    "barrier": lambda: dlaunch.init().barrier(),
    "sleep": lambda seconds=600: time.sleep(float(seconds)),
    "exit": lambda: sys.exit(0),
}
for word in sys.argv[1:]:
    action, _, only = word.partition("@")
    name, *arguments = action.split("=")
    if only in ("", env["RANK"]):
        ACTIONS[name](*arguments)
