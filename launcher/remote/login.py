"""Getting onto a host: whether ssh is needed, its command, what travels, and why it failed."""

from __future__ import annotations

import contextlib
import getpass
import math
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.host_variables import is_host_specific
from dlaunch.launcher.config.hostfile import LOCALHOST, Host
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.store import net

NODE_COMMAND = [sys.executable, "-m", "dlaunch.launcher.remote.node"]
_CONNECT_TIMEOUT = 15
_ALIVE_COUNT = 3

_FIXES = (
    ("host key verification failed", "Run `ssh {login}` once, and check and accept its host key."),
    ("permission denied (", "dlaunch cannot type a password; install a key: ssh-copy-id {login}"),
    ("could not resolve hostname", "Check the name, or give the host's address."),
    ("connection refused", "Start sshd there, or set its Port in ~/.ssh/config."),
    ("timed out|no route to host|unreachable", "Check that the host is up and that this one reaches it."),
    ("no module named", "Install this version of dlaunch there: {python} -m pip install dlaunch"),
)


@dataclass(frozen=True)
class RemoteShell:
    """ssh, or what a scheduler or mpiexec's flags put in its place. It must carry input and output."""

    words: tuple[str, ...]
    is_ssh: bool

    @classmethod
    def of(cls, request: LaunchRequest) -> RemoteShell:
        if words := request.remote_shell:
            return cls(words, os.path.basename(words[0]) == "ssh")
        return cls(tuple(ssh_command(request.node_timeout)), is_ssh=True)

    @property
    def name(self) -> str:
        return "ssh" if self.is_ssh else shlex.join([os.path.basename(self.words[0]), *self.words[1:]])

    def command(self, host: Host) -> list[str]:
        if self.is_ssh:
            return [*self.words, "--", host.login, f"exec {shlex.join(NODE_COMMAND)}"]
        return [*self.words, host.login, *map(shlex.quote, NODE_COMMAND)]

    def fix_for(self, host: Host, status: int, words: str) -> str:
        if self.is_ssh or status in (126, 127):
            return _fix_for(host, status, words)
        return (
            f"This must work: {self.name} {host.login} true. In a scheduler's job, DLAUNCH_SSH=ssh uses ssh."
        )


def ssh_command(node_timeout: float) -> list[str]:
    """ssh takes the first value of an option, so those in DLAUNCH_SSH win over ours."""
    try:
        command = shlex.split(os.environ.get("DLAUNCH_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise RequestError(f"cannot read DLAUNCH_SSH as a command: {error}") from None
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": _CONNECT_TIMEOUT,
        "ServerAliveInterval": math.ceil(node_timeout / _ALIVE_COUNT),
        "ServerAliveCountMax": _ALIVE_COUNT,
        "RemoteCommand": "none",
    }
    words = [os.path.expanduser(word) for word in command]
    return [*words, "-T", *(f"-o{name}={value}" for name, value in options.items())]


def is_this_machine(host: Host) -> bool:
    if host.user and host.user != _own_user():
        return False
    return host.name.lower() in (LOCALHOST, os.uname().nodename.lower()) or bool(net.own_address(host.name))


def _own_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def travelling(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name and not is_host_specific(name) and not rank_env.is_identity(name)
    }


def working_folder() -> str:
    """As the user knows it: a link such as /home may lead to a different mount on each host."""
    with contextlib.suppress(KeyError, OSError):
        if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], os.curdir):
            return os.environ["PWD"]
    return os.getcwd()


def _fix_for(host: Host, status: int, words: str) -> str:
    if status in (126, 127):
        return f"Every host needs dlaunch's interpreter at the same path: {sys.executable}"
    for signs, fix in _FIXES:
        if any(sign in words.lower() for sign in signs.split("|")):
            return fix.format(login=host.login, python=sys.executable)
    return f"This must work without a question: ssh {host.login} {shlex.quote(sys.executable)} -m dlaunch -h"
