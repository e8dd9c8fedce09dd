"""Lets the agent read the stacks of a rank and of its workers, with no ptrace rights and no help from them.

Linux checks who may read /proc/PID/mem when the file is opened. So each process opens its own, for reading,
and sends the agent that descriptor. A spawned worker loads this file by its path: it imports no sibling.
"""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The pid, Python's version (0 for an unusual build), and the addresses of the main thread's state and of
# the type of code objects.
OFFER = struct.Struct("4Q")

_IN_SPAWNED_WORKER = """
try:
    import importlib.machinery, types
    module = types.ModuleType("_dlaunch_memory_access")
    importlib.machinery.SourceFileLoader(module.__name__, path).exec_module(module)
    module.MemoryAccess(handle.detach()).follow_spawns()
except Exception:
    pass
"""


class MemoryAccess:
    """Offers this process's memory on the socket `fd`, and that of every process that it forks."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd, self._socket = fd, os.fstat(fd)
        self._thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        self._offer()
        os.register_at_fork(after_in_child=self._offer)

    def follow_spawns(self) -> None:
        """The "spawn" and "forkserver" methods send each child a pickled dict. It ignores an unknown key."""
        spawn: Any = sys.modules["multiprocessing.spawn"]
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda *args, **kwargs: {**prepare(*args, **kwargs), "dlaunch": self}

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None or not self._has_socket():
            return bool, ()
        return exec, (_IN_SPAWNED_WORKER, {"path": __file__, "handle": reduction.DupFd(self._fd)})

    def _has_socket(self) -> bool:
        """The script may have closed it, and given its number to a file."""
        try:
            return os.path.samestat(self._socket, os.fstat(self._fd))
        except OSError:
            return False

    def _offer(self) -> None:
        is_usual = sys.implementation.name == "cpython" and object.__basicsize__ == 16
        code_type = type(self._offer.__code__)
        offer = OFFER.pack(os.getpid(), sys.hexversion * is_usual, self._thread_state(), id(code_type))
        if not self._has_socket():
            return
        try:
            with open("/proc/self/mem", "rb", buffering=0) as memory:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", memory.fileno()))
                agent = socket.SocketType(fileno=self._fd)  # the plain type, which gevent leaves alone
                try:
                    agent.sendmsg([offer], [rights], socket.MSG_DONTWAIT)
                finally:
                    agent.detach()
        except OSError:  # no /proc, or the agent has gone
            return
