"""One node's part of a run's record, as it lies on disk.

Every later release must read these files. Add fields with defaults; never rename or remove one.
"""

from __future__ import annotations

import dataclasses
import ipaddress
import os
from collections.abc import Callable
from dataclasses import field

from dlaunch.launcher import codec
from dlaunch.launcher.child import system
from dlaunch.launcher.events import LogFile
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.steps import history
from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import StoreError

FORMAT = 1
_LONGEST_PERIOD = 86400


@dataclass(frozen=True)
class Process:
    """An agent. A pid or a loopback address means something only in the namespace that it came from."""

    pid: int
    started: str  # as the system tells it: pids are used again
    pid_space: str
    network: str

    @classmethod
    def current(cls) -> Process:
        return cls(
            os.getpid(), system.start_time(os.getpid()), system.namespace("pid"), system.namespace("net")
        )

    def shares_our_loopback(self) -> bool:
        return bool(self.network) and self.network == system.namespace("net")

    def is_alive(self) -> bool | None:
        """None when that cannot be seen from here."""
        if not self.started or not self.pid_space or self.pid_space != system.namespace("pid"):
            return None
        return system.start_time(self.pid) == self.started


@dataclass(frozen=True)
class Note:
    elapsed: float
    text: str


@dataclass(frozen=True)
class Entry:
    job_id: str
    program: str
    process: Process
    view: NodeView
    period: float  # a live agent writes at least this often
    elapsed: float = 0.0  # from the agent's start to this write
    store: str = ""  # without its password
    output: dict[str, list[str]] = field(default_factory=dict)  # the last lines, by rank
    notes: list[Note] = field(default_factory=list)
    exit_code: int | None = None  # None until the job has ended
    verdict: str = ""
    version: int = FORMAT
    launch_id: str = ""  # the same for all nodes that one command started
    is_launcher: bool = False  # it started the nodes over ssh, and its view holds the ranks of all
    server_id: str = ""  # the same for all nodes that meet at one node's store, by whatever address
    command: list[str] = field(default_factory=list)  # as typed, with secrets masked
    folder: str = ""  # where it ran
    is_detached: bool = False  # it keeps its output beside this file
    logs: list[LogFile] = field(default_factory=list)  # oldest first
    world_size: int = 0  # the largest so far
    nnodes: int = 0
    roles: list[tuple[int, str]] = field(default_factory=list)  # each one's offset and name

    @classmethod
    def decode(cls, data: bytes) -> Entry:
        """Raises ValueError unless an agent of this format could have written it."""
        numbers = {
            "parse_int": _bounded(int),
            "parse_float": _bounded(float),
            "parse_constant": _bounded(float),
        }
        entry = codec.build(cls, codec.parse(data, **numbers))
        if not (
            entry.version <= FORMAT
            and entry.process.pid > 0
            and entry.period <= _LONGEST_PERIOD
            and (entry.job_id + entry.view.id).isprintable()
            and all(int(rank) >= 0 for rank in entry.output)
        ):
            raise ValueError("a value is out of range")
        return entry

    @property
    def store_is_local(self) -> bool:
        """Whether its address means another store on every other host."""
        host = self.store.partition("://")[2].rpartition(":")[0].strip("[]")
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.lower().partition(".")[0] in ("localhost", "ip6-localhost")
        return address.is_loopback or address.is_unspecified

    @property
    def store_identity(self) -> str:
        """Equal for the nodes of one store; empty while there is none."""
        return f"{self.store} {self.process.network}" if self.store_is_local else self.store

    def encode(self, limit: int) -> bytes:
        """Over `limit` bytes, the oldest output and notes go first and the verdict last.

        The history gets half of them at most, and the list of earlier attempts' log files a quarter.
        """
        past = self.view.history
        while past and len(codec.dumps(past)) > limit // 2 and (past.intervals or past.attempts):
            past = history.shrunk(past)
        logs = self.logs
        while logs and len(codec.dumps(logs)) > limit // 4 and logs[0].attempt < logs[-1].attempt:
            logs = [log for log in logs if 2 * log.attempt > logs[0].attempt + logs[-1].attempt]
        whole = dataclasses.replace(self, view=dataclasses.replace(self.view, history=past), logs=logs)
        entry, share = whole, limit
        while len(data := codec.dumps(entry)) > limit and share > 64:
            share //= 2
            entry = dataclasses.replace(
                whole,
                output={rank: _last(lines, share // len(self.output)) for rank, lines in self.output.items()},
                notes=_newest(self.notes, share),
                verdict=self.verdict[: share * 4],
            )
        return data


@dataclass(frozen=True)
class Secret:
    url: str = field(repr=False)
    token: str = field(repr=False)
    version: int = FORMAT
    control_key: str = field(default="", repr=False)
    debug_key: str = field(default="", repr=False)

    @classmethod
    def decode(cls, data: bytes) -> Secret:
        """Raises ValueError unless it can be used."""
        secret = codec.loads(cls, data)
        os.fsencode(secret.url + secret.token + secret.control_key + secret.debug_key)
        try:
            if secret.url:
                StoreAddress.parse(secret.url)
        except StoreError:
            raise ValueError("not a store's address") from None
        return secret


def _bounded(kind: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not abs(number := kind(text)) < 2**63:  # false for NaN too
            raise ValueError("a number is out of range")
        return number

    return read


def _last(lines: list[str], size: int) -> list[str]:
    return "\n".join(lines)[-size:].split("\n") if size and lines else []


def _newest(notes: list[Note], size: int) -> list[Note]:
    kept: list[Note] = []
    for note in reversed(notes):
        if kept and len(note.text) > size:
            break
        kept.insert(0, Note(note.elapsed, note.text[:size]))
        size -= len(kept[0].text)
    return kept
