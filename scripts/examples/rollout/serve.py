"""A rollout worker: plays a policy that it is sent, and answers with the actions and their rewards.

It keeps nothing between requests, so a new process can take the place of one that has died.
"""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

PAYOUTS = np.array([0.1, 0.3, 0.9, 0.4])  # a slot machine with four arms


class Rollouts(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        random = np.random.default_rng(request["seed"])  # so that any worker gives the same answer
        actions = random.choice(len(PAYOUTS), size=64, p=request["policy"])
        rewards = random.random(len(actions)) < PAYOUTS[actions]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"actions": actions.tolist(), "rewards": rewards.tolist()}).encode())

    def log_message(self, *_):
        pass


server = HTTPServer(("", int(os.environ["ROLE_PORT"])), Rollouts)
print(f"serving on port {server.server_port}, pid {os.getpid()}")
server.serve_forever()
