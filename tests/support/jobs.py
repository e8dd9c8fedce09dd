"""Start real jobs, watch their output, and leave nothing running."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
DLAUNCH = [sys.executable, "-m", "dlaunch"]


def write_script(folder, source, name="job.py"):
    """For a few lines. A longer program is a file in tests/programs."""
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def eventually(condition, timeout=30, what="the condition"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what() if callable(what) else what} did not come about"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids(text):
    """Those that programs have printed, as `pid 12` or `pid=12`."""
    return [int(pid) for pid in re.findall(r"pid[ =](\d+)", text)]


def refuse_shadowing(args, env, cwd):
    """Under an editable install, a folder `dlaunch` beside a script is imported in the package's place."""
    importing = {str(cwd), *(os.path.dirname(arg) for arg in map(str, args) if arg.endswith(".py"))}
    homes = {value for name, value in env.items() if re.fullmatch("XDG_.*_HOME", name) and value}
    assert not homes & importing, "give each XDG_..._HOME a folder of its own"


class Job:
    """One running `dlaunch ARGS`. `wrap` goes in front of the command, to enter a host for example."""

    def __init__(self, *args, env=None, wrap=(), command=DLAUNCH, **popen):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = {**os.environ, **(env or {})}
        refuse_shadowing(args, env, popen.get("cwd"))
        self.process = subprocess.Popen(
            [*wrap, *command, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)],
            env=env,
            **{**streams, **popen},
        )
        self.raw = {"stdout": bytearray(), "stderr": bytearray()}
        self._readers = [
            threading.Thread(target=self._read, args=(name,), daemon=True)
            for name in self.raw
            if getattr(self.process, name)
        ]
        for reader in self._readers:
            reader.start()

    def _read(self, name):
        with getattr(self.process, name) as stream:
            while data := stream.read1():
                self.raw[name] += data

    @property
    def stdout(self):
        return self.raw["stdout"].decode(errors="replace")

    @property
    def stderr(self):
        return self.raw["stderr"].decode(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def returncode(self):
        return self.process.returncode

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def expect(self, text, count=1, timeout=60):
        """Wait until `text` has appeared `count` times on either stream."""
        eventually(
            lambda: self.output.count(text) >= count,
            timeout,
            lambda: f"{text!r} x{count} in:\n{self.output}\n",
        )

    def wait(self, timeout=90):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout}s:\n{self.output}") from None
        for reader in self._readers:
            reader.join(5)
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = self.descendants()
                self.process.kill()
                with contextlib.suppress(AssertionError):  # the guardian should do it; make sure
                    eventually(lambda: not any(alive(member.pid) for member in family), 5)
                for member in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
        if self.process.stdin:
            self.process.stdin.close()
        self.wait(10)


def run(*args, expect=0, timeout=90, **options):
    """Run `dlaunch ARGS` to its end and check its exit status."""
    with Job(*args, **options) as job:
        job.wait(timeout)
    assert job.returncode == expect, f"exit status {job.returncode}, not {expect}:\n{job.output}"
    return job
