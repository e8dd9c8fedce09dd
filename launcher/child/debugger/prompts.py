"""A debugger's prompt in a rank. It waits until the agent hands it a terminal, with a user at the other end.

    rank:   waiting ──────────► reading, for each line ──► left
    agent:          a terminal

If the agent closes the connection instead, the rank goes on as after `continue`.
"""

from __future__ import annotations

import _thread
import builtins
import cmd
import contextlib
import ctypes
import io
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .. import channel, files
from .prompt_streams import PipedCommands, PromptOutput, PromptStreams

_RUNNER = files.OUR_FOLDER + "runner.py"

_turn = threading.RLock()  # among this process's threads
_current: _Prompt | None = None
_examined = 0  # the id of the exception at the last post-mortem prompt


class Rank(NamedTuple):
    """As it was before the script ran."""

    inode: int  # of the agent's socket
    number: int
    print: Any

    def can_reach_agent(self) -> bool:
        """A subprocess has the variable, but may have given the descriptor's number to a file."""
        try:
            return os.fstat(channel.DEBUGGER_FD).st_ino == self.inode
        except OSError:
            return False


class _Dismissed(BaseException):
    """The agent has ended the prompt."""


def post_mortem(error: BaseException) -> None:
    if id(error) != _examined:  # by the script itself
        import pdb

        debugger = pdb.Pdb()
        debugger.reset()
        vars(debugger)["_is_unasked"] = True
        with contextlib.suppress(KeyboardInterrupt):  # the job is being stopped, and this rank is ending
            debugger.interaction(None, error.__traceback__)


def interact(pdb: Any, frame: FrameType | None, run: Callable[[], None], rank: Rank) -> None:
    """`run` is pdb's own method. There is no frame after an exception."""
    global _current, _examined
    if frame and frame.f_code.co_filename == _RUNNER:  # a step past the script's end
        pdb.set_continue()
        return
    with _turn:
        if _current:  # the command `debug`, or a breakpoint in an expression
            pdb.use_rawinput = pdb.use_rawinput or isinstance(pdb.stdout, PromptOutput)
            run()
        elif not (pdb.use_rawinput and rank.can_reach_agent()) or isinstance(sys.stdin, io.StringIO):
            run()  # it has streams of its own, such as a socket
        else:
            _examined = _examined if frame else id(sys.exc_info()[1] or getattr(sys, "last_value", None))
            _current = _Prompt(pdb, frame, rank)
            try:
                _current.run(run)
            finally:
                _current = None


class _Prompt:
    _streams: PromptStreams

    def __init__(self, pdb: Any, frame: FrameType | None, rank: Rank) -> None:
        self._pdb, self._frame, self._input, self._rank = pdb, frame, builtins.input, rank
        self._is_main = threading.current_thread() is threading.main_thread()
        self._is_unasked = vars(pdb).get("_is_unasked", False)
        self._piped = PipedCommands() if PipedCommands.exist() and not self._is_unasked else None
        self._socket: socket.socket | None = None

    def run(self, interaction: Callable[[], None]) -> None:
        pdb = self._pdb
        pdb.nosigint = True  # after `continue`, Ctrl-C is to stop the job, and not to bring a prompt
        with self._signals_held(), self._streams_replaced(), self._only_the_scripts_frames():
            try:
                # A subclass may read its lines without `input`.
                if self._is_unasked or (type(pdb).cmdloop is not cmd.Cmd.cmdloop and not self._piped):
                    self._attach()
                    pdb.prompt = self._streams.labelled(pdb.prompt)
                    self._tell(event="reading", prompt="")
                interaction()
            except _Dismissed:
                self._streams.discard()
                pdb.forget()
            finally:
                self._leave()

    def _leave(self) -> None:
        pdb = self._pdb
        if self._is_dismissed() and self._frame:
            pdb.set_continue()
        how = "quit" if pdb.quitting else "continue" if pdb.stoplineno == -1 else "step"
        self._streams.stdout.flush()
        self._tell(event="left", how=how if self._frame else "continue")
        if self._socket:
            self._socket.close()

    @contextlib.contextmanager
    def _streams_replaced(self) -> Iterator[None]:
        pdb, self._streams = self._pdb, PromptStreams()
        before = pdb.prompt, pdb.stdin, pdb.stdout, builtins.input, builtins.print
        pdb.stdout, builtins.input, builtins.print = self._streams.stdout, self._ask, self._rank.print
        try:
            yield
        finally:
            pdb.prompt, pdb.stdin, pdb.stdout, builtins.input, builtins.print = before
            self._streams.close()

    @contextlib.contextmanager
    def _only_the_scripts_frames(self) -> Iterator[None]:
        get_stack = self._pdb.get_stack

        def without_runner(*args: Any) -> tuple[list[Any], int]:
            stack, index = get_stack(*args)
            ours = [at for at, (frame, _) in enumerate(stack[:index]) if frame.f_code.co_filename == _RUNNER]
            start = ours[-1] + 1 if ours else 0
            return stack[start:], index - start

        self._pdb.get_stack = without_runner
        try:
            yield
        finally:
            del self._pdb.get_stack

    @contextlib.contextmanager
    def _signals_held(self) -> Iterator[None]:
        """pdb would swallow the SIGINT that stops the job. Ctrl-C at the prompt comes as another signal."""
        held: list[int] = []

        def interrupt(*_: object) -> None:
            if self._pdb.allow_kbdint:
                raise KeyboardInterrupt

        def pass_on() -> None:
            if held:
                signal.raise_signal(signal.SIGINT)

        handlers = {signal.SIGINT: lambda signum, _: held.append(signum), channel.INTERRUPT: interrupt}
        with contextlib.ExitStack() as stack:
            stack.callback(pass_on)
            for signum, handler in handlers.items():
                if self._is_main and signal.getsignal(signum) is not None:
                    stack.callback(signal.signal, signum, signal.signal(signum, handler))
            yield

    def _ask(self, prompt: object = "", /) -> str:
        """In place of `input`."""
        streams, text = self._streams, str(prompt)
        if _thread.get_ident() != streams.thread:
            return self._input(prompt)
        if self._piped and (line := self._read_piped(self._piped, text)) is not None:
            return line
        if not streams.saved:
            self._attach()
        text = streams.labelled(text)
        self._tell(event="reading", prompt=text)
        try:
            if "readline" in sys.modules:
                return self._input(text)
            os.write(1, text.encode(errors="replace"))  # Python would write it to stderr
            return self._input()
        except (EOFError, OSError):
            if self._is_dismissed():
                raise _Dismissed from None
            streams.is_mid_line = True
            raise

    def _read_piped(self, commands: PipedCommands, prompt: str) -> str | None:
        """None if a user attaches first, or if stdin ends without a command, as in a batch job."""
        self._streams.use_own()
        self._streams.write(prompt)
        line = commands.read(self._announce().fileno())
        if line:
            self._tell(event="answered")
            return line.removesuffix("\n")
        if line is not None and commands.was_used:
            raise EOFError
        self._streams.write("\n")
        self._piped = None
        self._attach()
        self._pdb.print_stack_entry(self._pdb.stack[self._pdb.curindex])
        return None

    def _announce(self) -> socket.socket:
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            self._socket.settimeout(None)  # whatever default the script has set
            who = f"{self._rank.number} {os.getpid()}"
            with (
                theirs,
                contextlib.suppress(OSError),
                socket.socket(fileno=os.dup(channel.DEBUGGER_FD)) as agent,
            ):
                socket.send_fds(agent, [who.encode()], [theirs.fileno()])
        frame = self._frame
        self._tell(
            event="waiting",
            place=f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "",
            is_unasked=self._is_unasked,
            is_piped=bool(self._piped),
            is_main=self._is_main,
        )
        return self._socket

    def _attach(self) -> None:
        if (received := channel.receive(self._announce())) is None:
            raise _Dismissed
        message, (terminal,) = received
        self._streams.use_terminal(terminal, message["label"])
        self._pdb.stdin = sys.stdin
        # readline measured the rank's own stdin as it was loaded.
        with contextlib.suppress(KeyError, OSError, AttributeError):
            columns, rows = os.get_terminal_size(0)
            library = ctypes.PyDLL(getattr(sys.modules["readline"], "__file__", None))
            library.rl_set_screen_size(rows or 24, columns or 80)

    def _is_dismissed(self) -> bool:
        if self._socket is None:
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return any(events & select.POLLHUP for _, events in poller.poll(0))

    def _tell(self, **message: object) -> None:
        if self._socket:
            with contextlib.suppress(OSError):  # the next read finds that the agent has ended the prompt
                self._socket.sendall(channel.frame(message), getattr(socket, "MSG_NOSIGNAL", 0))
