"""Runs a command while five ports of each of the job's first three steps are taken, in five ways."""

import os
import socket
import socketserver
import subprocess
import sys
import threading

from dlaunch.collectives.slurm import store_ports
from dlaunch.launcher.rendezvous import wire
from dlaunch.store.net import listen
from dlaunch.store.serve import serve
from dlaunch.store.token import find_token


class Http(socketserver.StreamRequestHandler):
    def handle(self):
        self.rfile.readline()
        self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")


job, held = os.environ["SLURM_JOB_ID"], []
for step in range(3):
    ours, silent, bound, http, theirs, _ = store_ports(int(job), step, 0)
    facts = {wire.SERVED_FOR_KEY: job.encode()}  # as of another step of this very job
    held += [serve(find_token(None, create=True), listen("", ours), initial=facts)]
    held += [serve("another user's", listen("", theirs)), listen("", silent), socket.socket()]
    held[-1].bind(("", bound))
    threading.Thread(target=socketserver.TCPServer(("", http), Http).serve_forever, daemon=True).start()
os._exit(subprocess.run(sys.argv[1:]).returncode)
