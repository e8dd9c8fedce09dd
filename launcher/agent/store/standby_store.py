"""Node 0's store, for as long as it is not known whether the job's address leads to it.

An address that is none of this machine's may be another's, or still ours: through NAT, a Kubernetes service,
or a name that only the other nodes know. So node 0 serves and dials at once, until either finds the job.
"""

from __future__ import annotations

import contextlib
import threading

from dlaunch.launcher.rendezvous import wire
from dlaunch.store import StoreTimeout
from dlaunch.store.address import StoreAddress
from dlaunch.store.housekeeping import connect_with_reserve
from dlaunch.store.net import LOOPBACK
from dlaunch.store.retry import BlockingCall
from dlaunch.store.tcp.server import StoreServer

_OWN_PATIENCE = 10.0


class StandbyStore:
    def __init__(self, server: StoreServer, node_id: str, job_id: str, token: str) -> None:
        self.server, self._node_id, self._job_id, self._token = server, node_id, job_id, token
        self._news, self._has_member = threading.Event(), False
        BlockingCall(self._await_member)

    def is_the_jobs(self, address: StoreAddress, timeout: float) -> bool:
        """False if another store answers there. Raises as connecting does, while nothing is known."""
        self._news = news = threading.Event()
        if not self._has_member:
            answer = BlockingCall(lambda: self._server_at(address, timeout), news.set)
            news.wait()
            if not self._has_member:
                return answer.result() == self._node_id
        return True

    def _server_at(self, address: StoreAddress, timeout: float) -> str:
        with connect_with_reserve(str(address), token=self._token, timeout=timeout) as store:
            return wire.served_by(wire.server_facts(store)).id

    def _await_member(self) -> None:
        """Or the server's end."""
        url = f"tcp://{LOOPBACK}:{self.server.port}"
        with connect_with_reserve(url, token=self._token, timeout=_OWN_PATIENCE) as store:
            while not self._has_member:
                with contextlib.suppress(StoreTimeout):
                    wire.job_store(store, self._job_id).wait([wire.INSTANCE_KEY])
                    self._has_member = True
        self._news.set()
