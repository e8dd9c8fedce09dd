"""Feeds rank 0's terminal, and reports the modes that the rank sets on it.

The user's terminal echoes and edits, in those modes. The rank's does neither (EXTPROC), and tells its master
of each change (packet mode). So a job that sets no mode never changes the user's terminal.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import select
import struct
import termios
from collections import deque
from collections.abc import Callable, Iterable

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.terminal_output import TerminalOutput
from dlaunch.launcher.terminal.keyboard import CHARACTERS, FLAGS, LOCAL_FLAGS, OUTPUT_FLAGS
from dlaunch.launcher.terminal.messages import ENCODING, FromNode, Modes
from dlaunch.launcher.terminal.ptys import Pty

# termios has it from Python 3.13 on.
_EXTPROC = 0x800 if os.uname().sysname != "Linux" else 1 << (28 if "ppc" in os.uname().machine else 16)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.2
# `stty sane` turns EXTPROC off, reads the modes back, and fails if we have been quicker.
_STTY_TIME, _LOOK_PERIOD = 0.3, 0.01


def note_typing(
    console: Console, outputs: Iterable[TerminalOutput | None], data: bytes, modes: Modes
) -> None:
    """`outputs` are where rank 0's prompts appear."""
    is_echoed_line = "ECHO" not in modes and data.endswith(b"\n")
    for output in filter(None, outputs):
        if is_echoed_line:
            output.prompt_was_answered()
        else:
            output.keys_were_typed(one_by_one="ICANON" in modes)
    if is_echoed_line:
        console.user_ended_line()


class RankInput:
    """Through a pipe, for want of a pseudo-terminal."""

    modes: Modes = ()

    def __init__(self, fd: int, send: Callable[[FromNode], None]) -> None:
        self._fd, self._send = fd, send
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[bytes] = deque()  # an empty one is Ctrl-D
        self._timer: asyncio.TimerHandle | None = None
        self._has_hung_up = self._is_closed = False
        os.set_blocking(fd, False)

    def listen(self) -> None:
        self._send(FromNode("listen", modes=self.modes))

    def type(self, data: bytes) -> None:
        self._unsent.append(data)
        self._feed()

    def hang_up(self) -> None:
        self._has_hung_up = True
        self.type(b"")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._send(FromNode("ignore"))
            self._release()

    def _release(self) -> None:
        os.close(self._fd)

    def _feed(self, pause: float = _SHORTEST_PAUSE) -> None:
        """Nothing tells us that the rank has read, so look again for as long as there is more."""
        if self._timer:
            self._timer.cancel()
        try:
            while self._unsent and not self._is_closed and self._write():
                pause = _SHORTEST_PAUSE
        except BlockingIOError:
            pass
        except (OSError, termios.error):
            self.close()
        if self._unsent and not self._is_closed:
            self._timer = self._loop.call_later(pause, self._feed, min(2 * pause, _LONGEST_PAUSE))

    def _write(self) -> bool:
        """False if it is too early."""
        if data := self._unsent[0]:
            self._take(os.write(self._fd, data))
        else:
            self.close()
        return True

    def _take(self, count: int) -> None:
        if rest := self._unsent.popleft()[count:]:
            self._unsent.appendleft(rest)


class PtyInput(RankInput):
    """Raises OSError where the system's pseudo-terminals cannot do this."""

    def __init__(self, pty: Pty, send: Callable[[FromNode], None]) -> None:
        super().__init__(pty.master, send)
        self.pty, self._path = pty, os.ttyname(pty.slave)
        fcntl.ioctl(pty.master, termios.TIOCPKT, struct.pack("i", 1))
        pty.on_control = self._on_control
        self._next_look: asyncio.TimerHandle | None = None
        pty.accept_input()
        self._note_modes(0)

    def _release(self) -> None:
        """The pseudo-terminal is its reader's to close."""

    def _on_control(self, flags: int) -> None:
        if flags & termios.TIOCPKT_FLUSHREAD and not self._has_hung_up:
            self._unsent.clear()
        self._report_modes(self._loop.time() + _STTY_TIME)

    def _report_modes(self, take_back_at: float) -> None:
        before = self.modes
        if self.pty.master >= 0:
            self._note_modes(take_back_at)
        if self.modes != before and not self._is_closed:
            self.listen()

    def _note_modes(self, take_back_at: float) -> None:
        """Until EXTPROC is on again, nothing tells us of a change."""
        if self._next_look:
            self._next_look.cancel()
        with contextlib.suppress(termios.error):
            found = termios.tcgetattr(self.pty.master)
            self.modes = tuple(name for name, at in FLAGS.items() if not found[at] & getattr(termios, name))
            if found[LOCAL_FLAGS] & _EXTPROC:
                return
            if self._loop.time() < take_back_at:
                self._next_look = self._loop.call_later(_LOOK_PERIOD, self._report_modes, take_back_at)
            else:
                found[LOCAL_FLAGS] |= _EXTPROC
                found[OUTPUT_FLAGS] &= ~termios.OPOST
                termios.tcsetattr(self.pty.master, termios.TCSANOW, found)

    def _write(self) -> bool:
        """The kernel no longer keeps lines apart, and knows Ctrl-D only if nothing else is unread."""
        if (master := self.pty.master) < 0:
            self.close()
            return False
        self._report_modes(0)
        data = self._unsent[0] if "ICRNL" in self.modes else self._unsent[0].replace(b"\r", b"\n")
        if "ICANON" not in self.modes or not data:
            if self._has_unread_input():
                return False
            data = data[: data.find(b"\n") + 1 or None]
        count = os.write(master, data or termios.tcgetattr(master)[CHARACTERS][termios.VEOF])
        if data or not self._has_hung_up:
            self._take(count)
        return bool(data)

    def _has_unread_input(self) -> bool:
        slave = os.open(self._path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            poller = select.poll()
            poller.register(slave, select.POLLIN)
            return bool(poller.poll(0))
        finally:
            os.close(slave)


class OwnPtyInput(PtyInput):
    """On a pseudo-terminal that is neither the rank's stdout nor its stderr.

    If it is not stdin either, the keyboard is read only while the rank has /dev/tty open: a command before or
    after dlaunch in a pipeline may be asking too.
    """

    def __init__(self, pty: Pty, send: Callable[[FromNode], None]) -> None:
        super().__init__(pty, send)
        self._is_listening = False
        self._look = self._loop.call_later(0, self._read)

    def _release(self) -> None:
        self._look.cancel()
        self._loop.remove_reader(self.pty.master)
        self._pass_on(self.pty.read())
        self.pty.close()

    def listen(self) -> None:
        self._is_listening = True
        super().listen()

    def _read(self) -> None:
        self._pass_on(data := self.pty.read())
        if data != b"":
            self._loop.add_reader(self.pty.master, self._read)
            if not self._is_listening:
                self.listen()
            return
        # The master is always ready now, and nothing tells of the next open.
        self._loop.remove_reader(self.pty.master)
        self._look = self._loop.call_later(_LONGEST_PAUSE, self._read)
        if self._is_listening:
            self._is_listening = False
            self._send(FromNode("ignore"))

    def _pass_on(self, data: bytes | None) -> None:
        if data:
            self._send(FromNode("output", data.decode(ENCODING)))
