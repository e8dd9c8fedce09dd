"""Getting onto a host: whether ssh is needed, its command, what travels, and why it failed."""

from __future__ import annotations

import getpass
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace

from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.host_variables import is_host_specific
from dlaunch.launcher.config.hostfile import LOCALHOST, Host
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.remote import install
from dlaunch.launcher.remote.protocol import OTHER_VERSION
from dlaunch.launcher.remote.working_folder import WorkingFolder
from dlaunch.store import net

NODE_COMMAND = [sys.executable, "-m", "dlaunch.launcher.remote.node"]
_CONNECT_TIMEOUT = 15
_ALIVE_COUNT = 3
_NO_REMOTE_COMMAND = "-oRemoteCommand=none"
_CONFIG_PATIENCE = 3.0

# ssh's words, in lower case, between bars.
_REFUSED = "permission denied (|host key verification failed|too many authentication failures"
_NOT_REACHED = "could not resolve hostname|connect to host|open failed|stdio forwarding failed"
_DROPPED = "_exchange_identification|banner exchange|connection closed by|connection reset by"

_FIXES = (
    ("host key verification failed", "Run `ssh {login}` once, and check and accept its host key."),
    ("permission denied (", "dlaunch cannot type a password; install a key: ssh-copy-id {login}"),
    ("could not resolve hostname", "Check the name, or give the host's address."),
    ("connection refused", "Start sshd there, or set its Port in ~/.ssh/config."),
    ("timed out|no route to host|unreachable", "Check that the host is up and that this one reaches it."),
    ("open failed|stdio forwarding failed", "Check the name, and that the jump host reaches it."),
    (_DROPPED, "Its sshd, or the jump host's, drops logins. Raise MaxStartups there, or see its log."),
)


@dataclass(frozen=True)
class RemoteShell:
    """ssh, or what a scheduler or mpiexec's flags put in its place. It must carry input and output."""

    words: tuple[str, ...]
    is_ssh: bool
    python: str = ""  # for a host that lacks our interpreter, or dlaunch in it

    @classmethod
    def of(cls, request: LaunchRequest) -> RemoteShell:
        python = request.python or ""
        if os.sep in python and not python.startswith("~/"):
            python = os.path.normpath(os.path.join(WorkingFolder.current().path, python))
        # A shared connection may be that of an ssh in the user's terminal, which ends at the logout.
        unshared = ("-oControlPath=none",) if request.detach else ()
        if words := request.remote_shell:
            is_ssh = os.path.basename(words[0]) == "ssh"
            return cls((*words, *unshared), is_ssh, python) if is_ssh else cls(words, is_ssh)
        return cls((*ssh_command(request.node_timeout), *unshared), is_ssh=True, python=python)

    @property
    def name(self) -> str:
        return "ssh" if self.is_ssh else shlex.join([os.path.basename(self.words[0]), *self.words[1:]])

    def command(self, host: Host) -> list[str]:
        if self.is_ssh:
            return [*self.words, "--", host.login, self._remote_command()]
        return [*self.words, host.login, *map(shlex.quote, NODE_COMMAND)]

    def _remote_command(self) -> str:
        ours = f"exec {shlex.join(NODE_COMMAND)}"
        if self.python in ("", sys.executable):
            return ours
        check = f'{shlex.quote(sys.executable)} -c "from dlaunch import __version__" </dev/null 2>/dev/null'
        other = f"exec {install.quote_path(self.python)} {shlex.join(NODE_COMMAND[1:])}"
        return f"exec sh -c {shlex.quote(f'{check} && {ours}; {other}')}"  # the login shell may be csh

    def for_old_client(self) -> RemoteShell:
        return replace(self, words=tuple(word for word in self.words if word != _NO_REMOTE_COMMAND))

    def first_hop(self, host: Host) -> str:
        """What a login connects to first, by ssh's configuration. Empty if it does not say. This blocks."""
        if os.path.basename(self.words[0]) != "ssh":
            return ""
        try:
            listing = subprocess.run(
                [*self.for_old_client().words, "-G", "--", host.login],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_CONFIG_PATIENCE,
                start_new_session=True,
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            return ""
        settings = dict(line.partition(" ")[::2] for line in os.fsdecode(listing).splitlines())
        jump = settings.get("proxyjump", "").partition(",")[0].rpartition("@")[2]
        direct = " ".join(settings.get(name, "") for name in ("hostname", "port")).strip()
        return jump or settings.get("proxycommand") or direct

    def fix_for(self, host: Host, status: int, words: str) -> str:
        python = self.python or sys.executable
        if status in (126, 127):
            return install.fix_for_interpreter(host.login, python)
        if _says(words, f"no module named|{OTHER_VERSION}"):
            return install.fix_for_package(host.login, python, has_another=OTHER_VERSION in words)
        if self.is_ssh:
            by_hand = "This must work without a question: ssh {login} {python} -m dlaunch -h"
            fix = next((fix for signs, fix in _FIXES if _says(words, signs)), by_hand)
            return fix.format(login=host.login, python=shlex.quote(python))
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
    }
    words = [os.path.expanduser(word) for word in command]
    return [*words, "-T", *(f"-o{name}={value}" for name, value in options.items()), _NO_REMOTE_COMMAND]


def is_old_client(words: str) -> bool:
    """RemoteCommand came with OpenSSH 7.6. IgnoreUnknown is no way out: ours would replace the user's."""
    return _says(words, "bad configuration option: remotecommand")


def was_refused(words: str) -> bool:
    """Trying again would not help, and might get the user banned."""
    return _says(words, _REFUSED)


def was_dropped(words: str) -> bool:
    """Through a jump host, every failure ends in the words of a dropped connection."""
    return _says(words, _DROPPED) and not _says(words, f"{_REFUSED}|{_NOT_REACHED}")


def _says(words: str, signs: str) -> bool:
    return any(sign in words.lower() for sign in signs.split("|"))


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
