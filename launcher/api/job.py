"""The caller's hold on a supervisor: start it, show its output, and see it end."""

from __future__ import annotations

import codecs
import contextlib
import os
import selectors
import socket
import subprocess
import sys
import time

from dlaunch.launcher.api.folder import CallFolder

# The working folder comes off the path: a user's select.py is for the ranks. The caller's path goes last,
# for a dlaunch that was found only there.
_BOOT = """import sys
sys.path[:] = [*filter(None, sys.path), *sys.argv[3:]]
from dlaunch.launcher.api.supervisor import main
main(*sys.argv[1:3])"""
_STACKS_PATIENCE = 15.0
_LONGEST_SLEEP = 3600.0


class Job:
    def __init__(self, folder: CallFolder, path: list[str]) -> None:
        self.id = os.urandom(3).hex()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(folder.path), str(os.getpid()), *path],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the caller, who may catch it
            )
        assert self._process.stdout and self._process.stderr
        self._pipes = {"stdout": self._process.stdout, "stderr": self._process.stderr}
        self._selector = selectors.PollSelector()
        for name, pipe in self._pipes.items():
            self._selector.register(pipe, selectors.EVENT_READ, _Relay(name))

    def start(self) -> None:
        with contextlib.suppress(OSError):  # it has died, and its output says why
            self._control.send(b"!")

    def follow(self, timeout: float | None = None) -> bool:
        """Show the output until the job has ended. False if `timeout` passes first."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self._selector.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            for key, _ in self._selector.select(min(left, _LONGEST_SLEEP)):
                if not (data := os.read(key.fd, 1 << 16)):
                    self._selector.unregister(key.fileobj)
                key.data.feed(data)
        return True

    def stacks(self) -> str:
        """Where the ranks are now, if they can be asked."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("DLAUNCH_")}
        words = [sys.executable, "-m", "dlaunch", "stacks", self.id]
        try:
            asked = subprocess.run(
                words, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_STACKS_PATIENCE
            )
        except subprocess.TimeoutExpired:
            return ""
        return asked.stdout.decode(errors="replace").rstrip()

    def close(self) -> None:
        """Stop the ranks and wait for them. If that is interrupted, the guardian kills them."""
        try:
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)  # unlike close(), whatever forks hold copies
            self.follow()
            self._process.wait()
        finally:
            self._process.kill()
            self._process.wait()
            self._control.close()
            for pipe in self._pipes.values():
                pipe.close()


class _Relay:
    """Writes to `sys.stdout` or `sys.stderr`: notebooks and pytest replace those, not the descriptors."""

    def __init__(self, name: str) -> None:
        self._name = name
        encoding = getattr(getattr(sys, name), "encoding", None) or "utf-8"
        self._decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")

    def feed(self, data: bytes) -> None:
        """No data is the end."""
        stream = getattr(sys, self._name)
        if (text := self._decoder.decode(data, not data)) and stream:
            with contextlib.suppress(OSError, ValueError):  # the job outlasts a reader that has gone
                stream.write(text)
                stream.flush()
