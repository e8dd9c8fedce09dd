"""A real redis-server, on loopback or on a pretend host."""

import contextlib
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

    READY = "eady to accept"
    _first_words = ()

    def __init__(self, folder, host=None, *, port=0, password=None, tls=False, options=()):
        self._program = needs.program("redis-server")
        self._folder = Path(tempfile.mkdtemp(prefix="redis-", dir=folder))
        self._host, self._password, self._tls, self._options = host, password, tls, options
        self.address = host.address if host else "127.0.0.1"
        self.port = port or (6379 if host else free_port())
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
        command = [self._program, *self._first_words, "--bind", *addresses, "--protected-mode", "no"]
        command += [] if self._first_words else ["--save", ""]
        command += ["--dir", self._folder, "--logfile", log, "--unixsocket", "socket"]
        command += ["--port", 0, "--tls-port", self.port] if self._tls else ["--port", self.port]
        command += ["--requirepass", self._password] if self._password else []
        wrap = self._host.wrap if self._host else []
        self.process = subprocess.Popen([*wrap, *map(str, [*command, *self._options])])
        eventually(lambda: self.READY in log.read_text() or self.process.poll() is not None)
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
    """It stays bound, so the kernel gives it to nobody else. A listener with SO_REUSEADDR may take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        holder.detach()
        return port


class SentinelGroup:
    """A master, its replicas and three real Sentinels, on one host. `tls` is a certificate and its key."""

    NAME, SENTINEL_PASSWORD = "jobs", "hunter2-of-sentinels"

    def __init__(self, folder, replicas=1, *, host=None, sentinel_password=SENTINEL_PASSWORD, tls=()):
        self._folder, self._tls, self._sentinel_password = folder, tls, sentinel_password
        files = (
            ["--tls-cert-file", tls[0], "--tls-key-file", tls[1], "--tls-ca-cert-file", tls[0]] if tls else []
        )
        self._common = [*files, "--tls-replication", "yes"] if tls else []
        options = [*self._common, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0]
        self.servers = [
            RedisServer(folder, host, port=free_port(), password=PASSWORD, tls=bool(tls), options=options)
        ]
        options = [*options, "--replicaof", self.servers[0].address, self.servers[0].port]
        self.servers += [
            RedisServer(folder, host, port=free_port(), password=PASSWORD, tls=bool(tls), options=options)
            for _ in range(replicas)
        ]
        self.sentinels = [
            _Sentinel(folder, host, port=free_port(), password=sentinel_password, tls=bool(tls))
            for _ in range(3)
        ]
        self._stack = contextlib.ExitStack()

    @property
    def url(self):
        places = ",".join(f"{sentinel.address}:{sentinel.port}" for sentinel in self.sentinels)
        query = [f"sentinel_password={self._sentinel_password}"] if self._sentinel_password else []
        if self._tls:
            query += [f"ssl_ca_certs={self._tls[0]}&ssl_certfile={self._tls[0]}&ssl_keyfile={self._tls[1]}"]
        return f"redis{'s' * bool(self._tls)}+sentinel://:{PASSWORD}@{places}/{self.NAME}?{'&'.join(query)}"

    @property
    def master(self):
        port = int(self.sentinels[-1].call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.NAME)[1])
        return next(server for server in self.servers if server.port == port)

    def await_replicas(self, count):
        """Until every living Sentinel knows that so many follow the master."""

        def following(sentinel):
            rows = sentinel.call("SENTINEL", "REPLICAS", self.NAME)
            replicas = [dict(zip(row[::2], row[1::2], strict=True)) for row in rows]
            return sum(
                each[b"master-link-status"] == b"ok" and each[b"flags"] == b"slave" for each in replicas
            )

        living = [sentinel for sentinel in self.sentinels if sentinel.process.poll() is None]
        eventually(lambda: all(following(sentinel) == count for sentinel in living), 60)

    def await_successor(self, old):
        eventually(lambda: self.master is not old, 60, "the failover")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            master, *replicas = map(stack.enter_context, self.servers)
            for replica in replicas:
                eventually(lambda replica=replica: b"link_status:up" in replica.call("INFO", "replication"))
            lines = [
                f"monitor {self.NAME} {master.address} {master.port} 2",
                f"auth-pass {self.NAME} {PASSWORD}",
            ]
            lines += [f"down-after-milliseconds {self.NAME} 1000", f"failover-timeout {self.NAME} 2000"]
            for sentinel in self.sentinels:  # told of each other, which saves seconds
                peers = [
                    f"known-sentinel {self.NAME} {peer.address} {peer.port} {peer.port:040}"
                    for peer in self.sentinels
                    if peer is not sentinel
                ]
                sentinel.configure([*lines, f"myid {sentinel.port:040}", *peers], self._common)
                stack.enter_context(sentinel)
            self.await_replicas(len(replicas))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


class _Sentinel(RedisServer):
    READY = "Sentinel ID is"

    def configure(self, lines, options):
        path = self._folder / "sentinel.conf"
        path.write_text("".join(f"sentinel {line}\n" for line in lines))
        self._first_words, self._options = [path, "--sentinel"], options


def make_certificate(folder):
    """For 127.0.0.1, and its own authority. Returns it and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=store"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run(
        [needs.program("openssl"), *request.split(), "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return certificate, key
