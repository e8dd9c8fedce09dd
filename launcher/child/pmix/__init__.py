"""The PMIx host: runs libpmix's server for one world's ranks on this node, and passes its upcalls on.

It is a process of its own, so that libpmix can neither crash nor block the agent. See agent/pmix/.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import socket

from .. import channel, system
from .library import (
    ALL_RANKS,
    ARRAY,
    BOOL,
    NOT_SUPPORTED,
    RANK,
    STRING,
    SUCCESS,
    UINT16,
    UINT32,
    PmixError,
    Server,
    strings_in,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..channel import Message
    from .library import Entry


class Host:
    def __init__(self, agent: socket.socket, setup: Message) -> None:
        self._agent, self._setup, self._sending = agent, setup, _thread.allocate_lock()
        self._namespace = setup["namespace"].encode()
        self._waiting: dict[int, Callable[[bytes], None]] = {}  # upcalls, by libpmix's pointer to each
        self._nodes: list[range] = []  # the ranks on each
        for count, nproc in setup["layout"]:
            for _ in range(count):
                first = self._nodes[-1].stop if self._nodes else 0
                self._nodes.append(range(first, first + nproc))

    def serve(self) -> None:
        ranks = self._nodes[self._setup["node_rank"]]
        self._server = server = self._start()
        server.register(self._namespace, ranks, self._facts(ranks))
        self._tell({"event": "ready", "port": server.port(self._namespace, ranks[0])})
        while received := channel.receive(self._agent):
            if (request := received[0])["do"] == "ping":
                server.ping(self._namespace)
                self._tell({"event": "pong"})
            else:
                self._waiting.pop(request["id"])(bytes.fromhex(request["data"]))

    def _start(self) -> Server:
        setup = self._setup
        settings: list[Entry] = [
            ("pmix.srv.nspace", STRING, setup["server"]),
            ("pmix.srv.rank", RANK, 0),
            ("pmix.hname", STRING, setup["host"]),
            ("pmix.srvr.tmpdir", STRING, setup["folder"]),
            ("pmix.sys.tmpdir", STRING, setup["folder"]),
            ("pmix.srvr.share", BOOL, True),  # or each rank would survey the hardware again
        ]
        upcalls: dict[str, Any] = {"abort": self._abort, "fence": self._fence, "log": self._log}
        upcalls |= {name: self._refusing(name) for name in ("spawn", "publish", "lookup", "unpublish")}
        problems = []
        for path in setup["libraries"]:
            try:
                return Server(path, settings, upcalls)
            except OSError as error:
                problems.append(str(error))
        raise PmixError("; ".join(problems))

    def _facts(self, ranks: range) -> list[Entry]:
        """What mpirun would tell of the job."""
        setup, size = self._setup, self._nodes[-1].stop
        # Nodes may share a host, and a rank needs no true name but its own.
        names = [
            setup["host"] if each == ranks else f"dlaunch-node-{n}" for n, each in enumerate(self._nodes)
        ]
        lists = [",".join(map(str, each)) for each in self._nodes]
        apps = [app for app, count in enumerate(setup["programs"]) for _ in range(count)]
        return [
            ("pmix.jobid", STRING, setup["namespace"]),
            ("pmix.job.size", UINT32, size),
            ("pmix.max.size", UINT32, size),
            ("pmix.univ.size", UINT32, setup["universe_size"]),
            ("pmix.job.napps", UINT32, len(setup["programs"])),
            ("pmix.num.nodes", UINT32, len(names)),
            ("pmix.nmap", STRING, self._server.compress("regex", ",".join(names))),
            ("pmix.pmap", STRING, self._server.compress("ppn", ";".join(lists))),
            ("pmix.local.size", UINT32, len(ranks)),
            ("pmix.lpeers", STRING, lists[setup["node_rank"]]),
            ("pmix.tmpdir", STRING, setup["folder"]),
            ("pmix.nsdir", STRING, setup["folder"]),
            ("pmix.tdir.rmclean", BOOL, True),
            *(
                ("pmix.pdata", ARRAY, _rank_facts(rank, local_rank, node, names[node], apps[rank]))
                for node, its_ranks in enumerate(self._nodes)
                for local_rank, rank in enumerate(its_ranks)
            ),
        ]

    def _tell(self, message: Message) -> None:
        with self._sending:
            channel.send(self._agent, message)

    # Upcalls

    def _abort(self, who: Any, _: int, code: int, *rest: Any) -> int:
        """The rank exits once this is answered, and by then the agent must know why."""
        done, context = rest[-2:]
        self._waiting[context] = lambda _: done(SUCCESS, context)
        self._tell({"event": "abort", "id": context, "rank": who[0].rank, "code": code})
        return SUCCESS

    def _fence(self, who: Any, count: int, *rest: Any) -> int:
        address, length, done, context = rest[-4:]
        data = ctypes.string_at(address, length) if address else b""
        if len(self._nodes) == 1:
            self._server.end_fence(done, context, data)
        elif count == 1 and who[0].rank == ALL_RANKS:
            self._waiting[context] = lambda gathered: self._server.end_fence(done, context, gathered)
            self._tell({"event": "fence", "id": context, "data": data.hex()})
        else:
            return NOT_SUPPORTED
        return SUCCESS

    def _log(self, who: Any, infos: Any, count: int, *rest: Any) -> None:
        """Open MPI 5 hands over its error messages. Where that fails it prints them itself."""
        done, context = rest[-2:]
        self._waiting[context] = lambda _: done(NOT_SUPPORTED, context)
        self._tell({"event": "log", "id": context, "rank": who[0].rank, "texts": strings_in(infos, count)})

    def _refusing(self, call: str) -> Callable[[Any], int]:
        def refuse(who: Any) -> int:
            self._tell({"event": "refused", "rank": who[0].rank, "call": call})
            return NOT_SUPPORTED

        return refuse


def _rank_facts(rank: int, local_rank: int, node: int, host: str, app: int) -> list[Entry]:
    return [
        ("pmix.rank", RANK, rank),  # it must come first
        ("pmix.lrank", UINT16, local_rank),
        ("pmix.nrank", UINT16, local_rank),
        ("pmix.nodeid", UINT32, node),
        ("pmix.hname", STRING, host),
        ("pmix.appnum", UINT32, app),
    ]


def main(arguments: list[str]) -> None:
    for signum in channel.JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    system.die_with(int(arguments[0]))
    agent = socket.socket(fileno=0)
    try:
        if received := channel.receive(agent):
            Host(agent, received[0]).serve()
    except PmixError as error:
        os.write(2, f"{error}\n".encode())
        os._exit(1)
    os._exit(0)
