import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlaunch.store import connect
from dlaunch.store.tcp.server import StoreServer
from support.jobs import eventually
from support.proxy import Proxy
from support.redis import RedisServer
from support.relays import Node


class Served:
    """A running TCP store, and clients of it that are closed with it."""

    def __init__(self, stack, token="the-secret-token", host="127.0.0.1", port=0, **options):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.server = StoreServer(socket.create_server((host, port), family=family), token, **options)
        self.server.start()
        stack.callback(self.server.close)
        self.stack, self.token, self.port = stack, token, self.server.port
        self.url = f"tcp://[{host}]:{self.port}" if ":" in host else f"tcp://{host}:{self.port}"

    def login(self, url):
        return url

    def connect(self, url=None, **options):
        return self.stack.enter_context(connect(url or self.url, **{"token": self.token, **options}))

    def dial(self):
        return self.stack.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=30))

    def expect_waiting(self, count):
        eventually(lambda: len(self.server._machine._timers) == count, what=f"{count} blocked requests")


class ServedRedis:
    """The same for Redis. Its clients are an ACL user with no more rights than the manual lists."""

    RIGHTS = ("~dlaunch:*", "resetchannels", "+@read", "+@write", "+@scripting", "+time", "+select")
    token = ""

    def __init__(self, stack, folder, **options):
        self.stack, self.server = stack, stack.enter_context(RedisServer(folder, **options))
        self.server.call("ACL", "SETUSER", "trainer", "on", ">hunter2", *self.RIGHTS)
        self.port, self.url = self.server.port, self.server.url

    def login(self, url):
        return f"redis://trainer:hunter2@{url.partition('://')[2]}"

    def connect(self, url=None, **options):
        return self.stack.enter_context(connect(self.login(url or self.url), **options))

    def calls(self):
        """How many commands Redis has run, those of scripts included."""
        return int(self.server.call("INFO", "stats").partition(b"total_commands_processed:")[2].split()[0])

    def expect_waiting(self, count):
        line = b"\nblocked_clients:%d\r" % count
        eventually(lambda: line in self.server.call("INFO", "clients"), what=f"{count} blocked requests")


class Relayed:
    """A store whose clients reach it through a node's relay. Each other URL gets a relay of its own."""

    def __init__(self, served):
        self.served, self.port, self.url, self._nodes = served, served.port, served.url, {}

    def node(self, url=None, **options):
        url = self.served.login(url or self.url)
        return self.served.stack.enter_context(Node(url, self.served.token, **options))

    def connect(self, url=None, **options):
        if url not in self._nodes:
            self._nodes[url] = self.node(url, has_other_nodes=False)
        return self._nodes[url].connect(**options)

    def expect_waiting(self, count):
        """In the relays, with all of it passed on."""
        eventually(lambda: sum(node.waiting() for node in self._nodes.values()) == count)
        for store in map(self.connect, list(self._nodes)):
            store.delete("a round trip")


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


@pytest.fixture(params=["tcp", "redis", "tcp relayed", "redis relayed"])
def backend(request):
    """Each kind of store in turn. A test that takes this is part of the contract."""
    kind, _, is_relayed = request.param.partition(" ")
    served = request.getfixturevalue(kind)
    return Relayed(served) if is_relayed else served


@pytest.fixture
def store(backend):
    return backend.connect()


@pytest.fixture
def proxy(backend, stack):
    return stack.enter_context(contextlib.closing(Proxy(backend.port)))
