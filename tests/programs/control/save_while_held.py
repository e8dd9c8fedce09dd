"""On TERM a rank saves for as long as the file "hold" exists beside this one."""

import os
import signal
import sys
import time


def save(*_):
    os.write(1, b"saving\n")
    while os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
        time.sleep(0.02)
    sys.exit(print("saved"))


def train():
    while True:
        time.sleep(0.05)


def load_data():
    while True:
        time.sleep(0.05)


signal.signal(signal.SIGTERM, save)
print(f"ready pid={os.getpid()} [bold]x[/nothing] :smile: \x1b[2J", flush=True)
load_data() if os.environ["RANK"] == "1" else train()
