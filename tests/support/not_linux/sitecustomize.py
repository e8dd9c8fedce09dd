"""With this folder on PYTHONPATH, dlaunch's own code finds itself on macOS, in every Python of a job.

psutil, the standard library and MPI still see Linux: they stand in for their macOS builds. Whatever of
Linux our code reaches for all the same is missing, as it would be there.
"""

import errno
import os
import select
import signal
import socket
import sys

_ABSENT = {
    os: "memfd_create eventfd pidfd_open pipe2 waitid sched_getaffinity sched_setaffinity O_TMPFILE O_PATH",
    signal: "SIGRTMIN SIGRTMAX SIGPWR sigwaitinfo sigtimedwait pidfd_send_signal",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK MSG_NOSIGNAL SO_PEERCRED AF_NETLINK SOCK_CLOEXEC",
    select: "epoll",
}
_FOLDERS = ("/proc", "/sys", "/dev/shm")
_FUNCTIONS = ("prctl", "syscall", "sem_init", "sysv_signal", "on_exit")


def _is_ours(frame):
    return frame and str(frame.f_globals.get("__name__")).startswith(("dlaunch", "_dlaunch_child"))


def _hide(module, names, **values):
    def attribute(name):
        def get(_):
            if not _is_ours(sys._getframe().f_back) and name in vars(module):
                return vars(module)[name]
            return values[name] if name in values else getattr(object, name)

        return property(get)

    module.__class__ = type("module", (type(module),), {name: attribute(name) for name in (*names, *values)})


def _refuse_path(path, caller):
    if isinstance(path, str) and path.startswith(_FOLDERS) and _is_ours(caller):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        _refuse_path(arguments[0], sys._getframe().f_back)
    elif event == "ctypes.dlsym" and arguments[1] in _FUNCTIONS:
        raise AttributeError(f"symbol not found: {arguments[1]}")


def _guard(name):
    function = getattr(os, name)

    def guarded(path, *arguments, **options):
        _refuse_path(path, sys._getframe().f_back)
        return function(path, *arguments, **options)

    guarded = staticmethod(guarded)  # like a built-in, it must not bind when a class holds it
    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if function in abilities:
            abilities.add(guarded)
    setattr(os, name, guarded)


for _module, _names in _ABSENT.items():
    _hide(_module, _names.split())
_hide(sys, (), platform="darwin")
for _name in ("stat", "statvfs", "readlink"):
    _guard(_name)
sys.addaudithook(_audit)
