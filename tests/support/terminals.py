"""Commands on a real pseudo-terminal."""

import contextlib
import os
import termios

import pexpect
import psutil

from support.jobs import DLAUNCH, alive, eventually


class OnTerminal(pexpect.spawn):
    """`dlaunch ARGS`, with a controlling terminal of 100 columns. `redirect` is as in a shell."""

    def __init__(self, *args, wrap=(), env=None, redirect="", cwd=None):
        words = [*wrap, "sh", "-c", f'exec "$@" {redirect}', "sh", *DLAUNCH, *map(str, args)]
        env = {**os.environ, "TERM": "xterm", **(env or {})}
        super().__init__(
            words[0], words[1:], env=env, cwd=cwd, encoding="utf-8", timeout=40, dimensions=(30, 100)
        )
        self.shown, self.logfile_read, self.delaybeforesend = "", _Copy(self), None
        self.usual_modes = self.modes

    @property
    def modes(self):
        return termios.tcgetattr(self.child_fd)

    def see(self, *texts):
        for text in texts:
            self.expect_exact(text)

    def see_all(self, *texts):
        """In any order. Never count them: rank 0's unfinished line is drawn again after another's."""
        while not all(text in self.shown for text in texts):
            self.expect(".")

    def answer(self, prompt, line):
        self.see(prompt)
        self.send(f"{line}\r")

    def finish(self):
        """Its exit status. The terminal must be as it was."""
        self.expect(pexpect.EOF)
        assert self.modes == self.usual_modes
        return self.wait()

    def __exit__(self, *error):
        if error[0]:
            print(self.shown)
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(self.pid).children(recursive=True) if self.isalive() else []
            self.terminate(force=True)
            eventually(lambda: not any(alive(member.pid) for member in family), 15)
        self.close()


class _Copy:
    def __init__(self, terminal):
        self._terminal = terminal

    def write(self, text):
        self._terminal.shown += text

    def flush(self):
        pass
