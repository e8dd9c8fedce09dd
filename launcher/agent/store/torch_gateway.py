"""One attempt's gateway for torch's store. It is imported and started only when a rank calls."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from dlaunch.launcher.agent.store.store_relay import StoreRelay
from dlaunch.launcher.child.files import OUR_FOLDER
from dlaunch.launcher.child.hooks import torch_rendezvous
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.events import Notice
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.store.net import LOOPBACK, listen
from dlaunch.store.relay.caller import Caller, world_id

if TYPE_CHECKING:
    from dlaunch.launcher.torch_store.gateway import Gateway
    from dlaunch.store.relay.relay import Relay

JOIN = "init_process_group"
_KEYS = "tcpstore"
_THIS_MACHINE = ("localhost", LOOPBACK, "::1", "0.0.0.0")
_SITE = OUR_FOLDER + "site"
_PYTHONPATH_TEST = re.compile(rb"\$\{PYTHONPATH:?[-=+][^}]|-[zn] +\"?\$\{?PYTHONPATH")
_SCRIPT_BYTES = 256 << 10


class TorchGateway:
    def __init__(
        self,
        config: JobConfig,
        assignment: Assignment,
        relay: StoreRelay,
        key_prefix: str,
        publish: Callable[[Notice], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._config, self._assignment, self._publish, self._on_error = config, assignment, publish, on_error
        self._relay, self._prefix, self._world = relay, f"{key_prefix}/{_KEYS}", world_id(key_prefix)
        self.is_used = False
        self._master = (
            config.master_address or assignment.master_address,
            config.master_port or assignment.master_ports[0],
        )
        self._gateway: Gateway | None = None
        self._listener = _listen_on_loopback()
        self._address = self._listener.getsockname()[:2]
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener, self._start)

    def variables(self, rank: int, program: Program, shared: Mapping[str, str]) -> dict[str, str]:
        host, port = self._master
        aliases = _THIS_MACHINE if self._assignment.nnodes == 1 else ()
        words = [*self._address, rank, port, host, host.lower(), *aliases]  # torch lowers a tcp:// name
        env = {torch_rendezvous.VARIABLE: " ".join(map(str, words))}
        path = shared.get("PYTHONPATH")
        if program.is_python or (self._assignment.world_size == 1 and not self._config.spec):
            return env
        if path:
            env["PYTHONPATH"] = _SITE + os.pathsep + path
        elif not _asks_if_pythonpath_is_set([program.target, *program.arguments]):
            env["PYTHONPATH"] = _SITE + os.sep  # which tells sitecustomize.py that it was empty
        return env

    def joining_since(self, rank: int) -> float | None:
        return self._gateway.joining.get(rank) if self._gateway else None

    def close(self) -> None:
        if self.is_used:
            self._relay.run(lambda _: self._gateway.close() if self._gateway else None)
        elif self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def _start(self) -> None:
        self._loop.remove_reader(self._listener)
        self.is_used = True
        self._relay.run(self._serve)

    def _serve(self, relay: Relay) -> None:
        """On the relay's thread."""
        from dlaunch.launcher.torch_store.gateway import Gateway, GatewayHooks
        from dlaunch.store.relay.view import RelayView

        first, nproc = self._assignment.first_rank, self._config.nproc
        hooks = GatewayHooks(
            lambda rank: Caller(self._world, rank - first, nproc) if 0 <= rank - first < nproc else None,
            lambda text: self._relay.to_agent(lambda: self._publish(Notice(text))),
            lambda error: self._relay.to_agent(lambda: self._on_error(error)),
            verbose=bool(self._config.verbose),
        )
        self._gateway = Gateway(RelayView(relay).prefixed(self._prefix), self._listener, self._master, hooks)


def _listen_on_loopback() -> socket.socket:
    """torch's client looks up its peer's name. For an IPv4 peer that takes the DNS, and often warns."""
    try:
        return listen("::1", 0)
    except OSError:
        return listen(LOOPBACK, 0)


def _asks_if_pythonpath_is_set(words: list[str]) -> bool:
    """A shell script that has a default for it must find it unset."""
    texts = list(map(os.fsencode, words))
    for path in filter(os.path.isfile, words[:3]):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            texts.append(file.read(_SCRIPT_BYTES))
    return any(map(_PYTHONPATH_TEST.search, texts))
