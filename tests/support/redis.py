"""A real redis-server, on loopback or on a pretend host."""

import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from support import needs
from support.jobs import eventually

PASSWORD = "hunter2"


class RedisServer:
    """`options` go to redis-server. With `tls`, they must name its certificate."""

    def __init__(self, folder, host=None, *, password=None, tls=False, options=()):
        self._program = needs.program("redis-server")
        self._folder = Path(tempfile.mkdtemp(prefix="redis-", dir=folder))
        self._host, self._password, self._tls, self._options = host, password, tls, options
        self.address = host.address if host else "127.0.0.1"
        self.port = 6379 if host else free_port()
        self.process = None

    @property
    def url(self):
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        return f"{'rediss' if self._tls else 'redis'}://{login}{self.address}:{self.port}"

    def start(self):
        """Also after `stop`, on the same port and with whatever it had saved."""
        log = self._folder / "log"
        log.write_text("")
        addresses = [self.address, self._host.address6 if self._host else "-::1"]
        command = [self._program, "--bind", *addresses, "--protected-mode", "no", "--save", ""]
        command += ["--dir", self._folder, "--logfile", log, "--unixsocket", "socket"]
        command += ["--port", 0, "--tls-port", self.port] if self._tls else ["--port", self.port]
        command += ["--requirepass", self._password] if self._password else []
        wrap = self._host.wrap if self._host else []
        self.process = subprocess.Popen([*wrap, *map(str, [*command, *self._options])])
        eventually(lambda: "eady to accept" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def call(self, *words):
        """Run a command as the administrator, by a socket file that no network fault touches."""
        import redis

        connection = redis.UnixDomainSocketConnection(
            path=f"/proc/{self.process.pid}/cwd/socket",  # the real path may be too long for a socket
            password=self._password,
            protocol=2,
        )
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()

    def keys_without_expiry(self):
        script = """local found = {}
            for _, key in ipairs(redis.call('KEYS', '*')) do
              if redis.call('PTTL', key) == -1 then found[#found + 1] = key end
            end
            return found"""
        return self.call("EVAL", script, 0)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
