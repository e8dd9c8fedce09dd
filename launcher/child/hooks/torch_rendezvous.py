"""Leads torch's rendezvous to the agent's gateway, when the script asks for the job's own address and port.

TORCHELASTIC_USE_AGENT_STORE would not do: under it nobody serves a port that the script chose itself.
"""

from __future__ import annotations

import os
import sys

from ..after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from datetime import timedelta
    from types import FrameType
    from typing import Any

# The gateway's address and port, the rank in the job, MASTER_PORT, and the names that stand for MASTER_ADDR.
VARIABLE = "DLAUNCH_ATTEMPT_TORCH"

# Those whose protocol the gateway speaks, and whose functions are as this module expects.
_KNOWN_VERSIONS = tuple(f"2.{minor}." for minor in range(4, 14))
_C10D = "torch.distributed.distributed_c10d"
_UNANSWERED = ("set", "multi_set", "append", "queue_push")


def install_on_import() -> None:
    if words := os.environ.get(VARIABLE, "").split():
        after_import(_C10D, lambda: _install(words))


def _install(words: list[str]) -> None:
    gateway, asker, port = (words[0], int(words[1])), int(words[2]), int(words[3])
    version = str(getattr(sys.modules.get("torch.version"), "__version__", ""))
    create_store = getattr(sys.modules.get("torch.distributed.rendezvous"), "_create_c10d_store", None)
    if not version.startswith(_KNOWN_VERSIONS) or create_store is None:
        _ask(gateway, {"version": version})
    elif not hasattr(create_store, "__self__"):  # a launch within a rank that is a program comes here twice
        _Rendezvous(gateway, asker, port, words[4:])


class _Rendezvous:
    def __init__(self, gateway: tuple[str, int], asker: int, port: int, hosts: list[str]) -> None:
        self._gateway, self._asker, self._port, self._hosts = gateway, asker, port, hosts
        self._loopback = gateway[0]
        self._dist: Any = sys.modules["torch.distributed"]
        self._addresses: set[tuple[str, int]] = set()  # of the gateway, one for each initialisation
        self._current: tuple[int, int] | None = None  # the size and the port, until the group is destroyed
        self._server: object = None
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
        c10d: Any = sys.modules[_C10D]
        self._torchs_own, rendezvous._create_c10d_store = rendezvous._create_c10d_store, self.create_store
        self._update_default, c10d._update_default_pg = c10d._update_default_pg, self.update_default

    def create_store(
        self, hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True
    ) -> Any:
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_group = world_size > 1 and 0 <= rank < world_size
        if port == self._port and hostname in self._hosts and is_group and not is_torchruns:
            # RPC and direct callers share the keys of the group that there is, as they do in torch.
            if not self._current or _is_called_by("init_process_group", sys._getframe()):
                self._join(rank, world_size, timeout, use_libuv)
            if self._current and self._current[0] == world_size:
                store = self._dist.TCPStore(
                    self._loopback, self._current[1], timeout=timeout, use_libuv=use_libuv
                )
                self._keep_server_with(store)
                return store
        return self._torchs_own(hostname, port, rank, world_size, timeout, use_libuv)

    def update_default(self, group: object) -> None:
        self._update_default(group)
        if group is None:
            self._current = self._server = None
        else:
            self._keep_server_with(group)

    def _join(self, rank: int, size: int, timeout: timedelta, use_libuv: bool) -> None:
        self._current = self._server = None
        server = self._serve_master_port(timeout, use_libuv) if rank == 0 else None
        request = {"asker": self._asker, "rank": rank, "size": size, "timeout": timeout.total_seconds()}
        reply = _ask(self._gateway, request)
        if "error" in reply:
            del server  # the traceback would hold the port
            raise self._dist.DistStoreError(reply["error"])
        self._server = server  # ranks that go torch's own way may be at it already
        if "port" in reply:
            if not self._addresses:
                self._confirm_writes()
            self._addresses.add((self._loopback, reply["port"]))
            self._current = size, reply["port"]

    def _serve_master_port(self, timeout: timedelta, use_libuv: bool) -> object:
        """For the script's own clients, and for ranks that do not come through here."""
        try:
            return self._dist.TCPStore(
                self._loopback,
                self._port,
                is_master=True,
                timeout=timeout,
                multi_tenant=True,
                use_libuv=use_libuv,
            )
        except RuntimeError:  # the script serves something there itself
            return None

    def _keep_server_with(self, owner: object) -> None:
        """torch's own would last as long as any group or store that uses it."""
        import weakref

        if self._server:
            weakref.finalize(owner, id, self._server).atexit = False

    def _confirm_writes(self) -> None:
        """Not in `Store`: torch would take the wrapper for a Python subclass's override, and recurse."""
        for name in filter(vars(self._dist.Store).__contains__, _UNANSWERED):
            for kind in (self._dist.TCPStore, self._dist.PrefixStore):
                setattr(kind, name, self._confirming(getattr(kind, name)))

    def _confirming(self, write: Callable[..., None]) -> Callable[..., None]:
        """These writes have no reply. With one server, a read after a barrier would still see them, but
        here it might reach the store first, by way of another node's gateway.
        """
        import functools

        @functools.wraps(write)
        def write_and_confirm(store: Any, *args: Any, **kwargs: Any) -> None:
            write(store, *args, **kwargs)
            while type(store) is self._dist.PrefixStore:
                store = store.underlying_store
            if type(store) is self._dist.TCPStore and (store.host, store.port) in self._addresses:
                store.check([])

        return write_and_confirm


def _is_called_by(function: str, frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def _ask(gateway: tuple[str, int], request: dict[str, Any]) -> dict[str, Any]:
    """Nothing, if the agent is out of reach, as it is from a container with a network of its own."""
    import json
    import socket

    with socket.socket(socket.AF_INET6 if ":" in gateway[0] else socket.AF_INET) as sock:
        sock.settimeout(None)  # whatever default the script has set
        if sock.connect_ex(gateway):
            return {}
        sock.sendall(json.dumps(request).encode() + b"\n")
        with sock.makefile("rb") as replies:
            return dict(json.loads(replies.readline() or "{}"))
