"""What the guardian and the fork server share: wait for requests, fork children, report their ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import termios

from . import channel, system
from .system import affinity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message


class Parent:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.socket = socket.socket(fileno=fd)
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        handlers = {signum: signal.getsignal(signum) for signum in (*channel.JOB_SIGNALS, signal.SIGCHLD)}
        self._handlers = {
            signum: handler
            for signum, handler in handlers.items()
            if handler is not None and (handler != signal.SIG_IGN or signum == signal.SIGCHLD)
        }
        for signum in self._handlers:
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # the next read shows that the agent has gone
            channel.send(self.socket, message)

    def wait(self, timeout: float | None = None, *, for_requests: bool = True) -> tuple[bool, list[int]]:
        """Sleep until something happens, and reap. Returns: is a request there; which job signals came."""
        watched = [self._woken, self.socket.fileno()] if for_requests else [self._woken]
        ready = select.select(watched, [], [], timeout)[0]
        signals = os.read(self._woken, 4096) if self._woken in ready else b""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.tell({"event": "exit", "pid": ended[0], "code": os.waitstatus_to_exitcode(ended[1])})
        return self.socket.fileno() in ready, [signum for signum in signals if signum != signal.SIGCHLD]

    def fork(self, request: Message, fds: list[int]) -> int:
        """The child gets a session of its own, the asked-for descriptors, variables and CPUs.

        It keeps none of our descriptors. With a controlling terminal it gets a process group in our session.
        """
        parent = os.getpid()
        has_terminal = channel.TERMINAL_FD in request["fds"] and _take_terminal(
            fds[request["fds"].index(channel.TERMINAL_FD)]
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        try:
            pid = os.fork()
        except OSError:
            pid = -1
            raise
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                for fd in fds:
                    os.close(fd)
        if pid:
            return pid
        if has_terminal:
            os.setpgid(0, 0)
        else:
            os.setsid()
        system.die_with(parent)
        signal.set_wakeup_fd(-1)
        self.socket.close()
        os.close(self._woken)
        os.close(self._waker)
        for fd, target in zip(fds, request["fds"], strict=True):
            os.dup2(fd, target)
            os.close(fd)
        if has_terminal:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            with contextlib.suppress(OSError):  # the agent has gone
                os.tcsetpgrp(channel.TERMINAL_FD, os.getpid())
        if channel.TERMINAL_FD in request["fds"]:
            os.close(channel.TERMINAL_FD)
        if request.get("cpus"):
            affinity.bind(request["cpus"], request["memory_node"])
        os.environ.update(request["env"])
        for signum, handler in self._handlers.items():
            signal.signal(signum, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return 0


def _take_terminal(fd: int) -> bool:
    """As a shell does for its commands: if the rank led the session, its exit would hang up its children."""
    try:
        fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    except OSError:
        return False
    return True
