"""Finding a server that has taken the first free one of several ports."""

import contextlib
import errno
import threading

import pytest

from dlaunch.store import StoreUnavailable
from dlaunch.store.net import LOOPBACK, listen
from dlaunch.store.retry import persist
from dlaunch.store.serve import serve
from dlaunch.store.tcp.search import PortSearch, listen_on_first_free, name_mark


def test_the_server_is_found_before_and_after_the_first_ports_holder_ends(closed_port):
    with contextlib.closing(serve("token", mark=name_mark("theirs"))) as theirs:
        ports = [theirs.port, closed_port]
        early = PortSearch(LOOPBACK, ports, "ours")
        with pytest.raises(StoreUnavailable):
            early.find()
        with contextlib.closing(
            serve("token", listen_on_first_free(LOOPBACK, ports), mark=name_mark("ours"))
        ):
            assert persist(early.find, threading.Event()) == closed_port
            theirs.close()
            assert persist(PortSearch(LOOPBACK, ports, "ours").find, threading.Event()) == closed_port


def test_without_a_free_port_there_is_no_server():
    with listen(LOOPBACK, 0) as one, listen(LOOPBACK, 0) as other, pytest.raises(OSError) as refusal:
        listen_on_first_free(LOOPBACK, [one.getsockname()[1], other.getsockname()[1]])
    assert refusal.value.errno == errno.EADDRINUSE
