"""A real sshd on each pretend host, with a banner and a login script that chatters."""

import contextlib
import os
import subprocess

from support import needs
from support.jobs import eventually


class Logins(contextlib.ExitStack):
    """`env` makes dlaunch use these servers. `first` is an alias of node0 that only ssh knows."""

    def __init__(self, cluster):
        super().__init__()
        self._sshd, ssh = needs.program("sshd"), needs.program("ssh")
        self.folder = folder = cluster.folder / ".ssh"
        folder.mkdir()
        for name in ("host", "user"):
            keygen = [needs.program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, check=True, timeout=30)
        (folder / "known_hosts").write_text("* " + (folder / "host.pub").read_text())
        (folder / "banner").write_text("Authorised users only\n")
        (folder / "config").write_text(
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nKexAlgorithms curve25519-sha256\n"
            f"Host first\nHostName {cluster.hosts[0].address}\n"
        )
        self.env = {"DLAUNCH_SSH": f"{ssh} -F {folder}/config"}
        os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
        for host in cluster.hosts:
            self._serve(host)

    def at_login(self, host, script):
        (self.folder / f"rc-{host.name}").write_text(
            f"export HOME={self.folder}/no-home\nprintf 'rc noise'; printf 'rc noise\\n' >&2\n"
            f'{script}\neval "$SSH_ORIGINAL_COMMAND"\n'
        )

    def _serve(self, host):
        self.at_login(host, "")
        config, log = self.folder / f"sshd-{host.name}", self.folder / f"log-{host.name}"
        config.write_text(
            f"HostKey {self.folder}/host\nAuthorizedKeysFile {self.folder}/user.pub\nStrictModes no\n"
            f"PidFile none\nUsePAM no\nPermitUserRC no\nBanner {self.folder}/banner\n"
            f"SetEnv HOME={self.folder}/no-home\nForceCommand exec sh {self.folder}/rc-{host.name}\n"
        )
        log.touch()
        server = subprocess.Popen([*host.wrap, self._sshd, "-D", "-f", config, "-E", log])
        self.callback(server.wait)
        self.callback(server.kill)
        eventually(lambda: log.read_text().count("Server listening") == 2, what=log.read_text)
