import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlaunch.store import connect
from dlaunch.store.tcp.server import StoreServer
from support.jobs import eventually
from support.redis import RedisServer


class Served:
    """A running TCP store, and clients of it that are closed with it."""

    def __init__(self, stack, token="the-secret-token", host="127.0.0.1", port=0, **options):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.server = StoreServer(socket.create_server((host, port), family=family), token, **options)
        self.server.start()
        stack.callback(self.server.close)
        self.stack, self.token, self.port = stack, token, self.server.port
        self.url = f"tcp://[{host}]:{self.port}" if ":" in host else f"tcp://{host}:{self.port}"

    def connect(self, url=None, **options):
        return self.stack.enter_context(connect(url or self.url, **{"token": self.token, **options}))

    def dial(self):
        return self.stack.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=30))

    def expect_waiting(self, count):
        eventually(lambda: len(self.server._machine._timers) == count, what=f"{count} blocked requests")


class ServedRedis:
    """The same for Redis. Its clients are an ACL user with no more rights than the manual lists."""

    RIGHTS = ("~dlaunch:*", "resetchannels", "+@read", "+@write", "+@scripting", "+time", "+select")

    def __init__(self, stack, folder, **options):
        self.stack, self.server = stack, stack.enter_context(RedisServer(folder, **options))
        self.server.call("ACL", "SETUSER", "trainer", "on", ">hunter2", *self.RIGHTS)
        self.port, self.url = self.server.port, self.server.url

    def connect(self, url=None, **options):
        place = (url or self.url).partition("://")[2]
        return self.stack.enter_context(connect(f"redis://trainer:hunter2@{place}", **options))

    def calls(self):
        """How many commands Redis has run, those of scripts included."""
        return int(self.server.call("INFO", "stats").partition(b"total_commands_processed:")[2].split()[0])

    def expect_waiting(self, count):
        line = b"\nblocked_clients:%d\r" % count
        eventually(lambda: line in self.server.call("INFO", "clients"), what=f"{count} blocked requests")


class Relay:
    """A link to a store that can be cut, can lose a reply, or can fall silent. It records what it carries."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = bytearray()
        self.replies_to_lose = 0
        self.silent = False
        self._ends = []
        self._threads = []
        self._spawn(self._accept)

    def _spawn(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._ends += [client, server]
                self._spawn(self._carry, client, server, False)
                self._spawn(self._carry, server, client, True)

    def _carry(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                if replies and self.replies_to_lose:
                    self.replies_to_lose -= 1
                    break
                if not self.silent:
                    sink.sendall(data)
        self._shut(sink)  # the other end may not notice, as after a real fault

    def _shut(self, end):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in list(self._ends):
            self._shut(end)

    def close(self):
        self._shut(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._listener, *self._ends):
            end.close()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


@pytest.fixture
def stack(threads):  # closed before the threads are joined, which frees any that a failed test left waiting
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda **options: Served(stack, **options)


@pytest.fixture
def tcp(serve):
    return serve()


@pytest.fixture
def redis(stack, tmp_path):
    served = ServedRedis(stack, tmp_path)
    yield served
    assert served.server.keys_without_expiry() == []


@pytest.fixture(params=["tcp", "redis"])
def backend(request):
    """Each kind of store in turn. A test that takes this is part of the contract."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def store(backend):
    return backend.connect()


@pytest.fixture
def relay(backend, stack):
    return stack.enter_context(contextlib.closing(Relay(backend.port)))
