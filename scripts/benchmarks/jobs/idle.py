"""A rank that gives its launcher nothing to do."""

import signal

print("idle", flush=True)
signal.pause()
