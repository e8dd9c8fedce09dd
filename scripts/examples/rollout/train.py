"""Trainers that learn a policy from rollout workers, and go on when one of those dies.

    dlaunch --roles job.toml --max-restarts 3

Kill a worker by the pid that it prints: dlaunch starts it again on the same port, and meanwhile the trainers
ask the others.
"""

import argparse
import http.client
import json
import os
import time
from contextlib import closing

import numpy as np

import dlaunch

WORKERS = os.environ["ROLE_ENDPOINTS_ROLLOUT"].split(",")
PATIENCE = 60


def roll_out(policy, seed, first_choice):
    """From the first worker that answers."""
    deadline, turn = time.monotonic() + PATIENCE, first_choice
    while True:
        try:
            with closing(http.client.HTTPConnection(WORKERS[turn % len(WORKERS)], timeout=10)) as worker:
                worker.request("POST", "/", json.dumps({"policy": policy.tolist(), "seed": seed}))
                answer = json.load(worker.getresponse())
            return np.array(answer["actions"]), np.array(answer["rewards"], dtype=float)
        except (OSError, http.client.HTTPException, ValueError):
            if time.monotonic() > deadline:
                raise
            turn += 1
            time.sleep(0.05)


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

comm = dlaunch.init()  # of the trainers alone
logits = np.zeros(4)
state = dlaunch.State({"logits": logits}, replicated=["logits"])
for step in state.steps(steps):
    policy = softmax(logits)
    actions, rewards = roll_out(policy, [step, comm.rank], first_choice=step + comm.rank)
    gradient = (rewards - rewards.mean()) @ (np.eye(4)[actions] - policy) / len(actions)
    comm.all_reduce(gradient)
    logits += gradient / comm.size
    time.sleep(0.02)  # where a real model would compute
    if comm.rank == 0 and step % 50 == 0:
        print(f"step {step}: mean reward {rewards.mean():.2f}")
if comm.rank == 0:
    print(f"learned to pull arm {logits.argmax()}, with probability {softmax(logits).max():.4f}")
