"""The requests of MPI's dynamic processes: to spawn, and to publish and look up names. No I/O.

MPICH sends values as they are, so they may hold spaces, and a program's arguments even newlines.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Literal

SPAWN_LIMIT = 1 << 20  # bytes in one request

_SPAWN_FIELD = re.compile(
    r"(nprocs|execname|totspawns|spawnssofar|argcnt|arg\d+|(?:preput|info)_(?:num|key_\d+|val_\d+))=(.*)",
    re.DOTALL,
)
_NAME_REQUEST = re.compile(r"cmd=(publish|unpublish|lookup)_name +service=(.*?)(?: port=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class SpawnCommand:
    words: tuple[str, ...]
    count: int
    info: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SpawnRequest:
    commands: tuple[SpawnCommand, ...]
    values: dict[str, str] = field(default_factory=dict)  # that the new world begins with: its parent's port
    problem: str = ""  # why it could not be read

    def reply(self, result: str | None) -> bytes:
        return b"cmd=spawn_result rc=-1 msg=refused\n" if result is None else b"cmd=spawn_result rc=0\n"


@dataclass(frozen=True)
class NameRequest:
    action: Literal["publish", "unpublish", "lookup"]
    service: str
    port: str = ""

    def reply(self, result: str | None) -> bytes:
        """`result` is None for a failure; after a lookup, it is the port."""
        words = "rc=1 msg=refused" if result is None else "rc=0"
        if result:
            words += " port=" + re.sub(r"[\\ ]", r"\\\g<0>", result)
        return os.fsencode(f"cmd={self.action}_result {words}\n")


DynamicRequest = SpawnRequest | NameRequest


def read_name_request(line: bytes | bytearray) -> NameRequest | None:
    match = _NAME_REQUEST.fullmatch(os.fsdecode(bytes(line)))
    return match and NameRequest(match[1], match[2], match[3] or "")  # type: ignore[arg-type]


def begins_spawn(line: bytes | bytearray) -> bool:
    return line == b"mcmd=spawn"


class SpawnReader:
    """A request is one block of lines for each command, and gets one reply, after the last."""

    def __init__(self) -> None:
        self._blocks: list[dict[str, str]] = []
        self._fields: dict[str, str] | None = None  # of the block that is being read
        self._size = 0

    def feed(self, line: bytes | bytearray) -> SpawnRequest | None:
        """The request, once it is whole."""
        self._size += len(line) + 1
        text, fields = os.fsdecode(bytes(line)), self._fields
        if fields is None:
            self._fields = {} if begins_spawn(line) else None
        elif text == "endcmd" and "info_num" in fields:  # the arguments come before that
            self._blocks.append(fields)
            self._fields = None
            if fields.get("spawnssofar") == fields.get("totspawns"):
                return self._request()
        elif (match := _SPAWN_FIELD.fullmatch(text)) and match[1] not in fields:
            fields[match[1]] = match[2] if self._size <= SPAWN_LIMIT else match[2][:9]
        elif fields and self._size <= SPAWN_LIMIT:
            fields[next(reversed(fields))] += f"\n{text}"
        return None

    def _request(self) -> SpawnRequest:
        if self._size > SPAWN_LIMIT:
            return SpawnRequest((), problem="its commands are over the limit of 1 MiB")
        try:
            return SpawnRequest(tuple(map(_command, self._blocks)), _pairs(self._blocks[0], "preput"))
        except (KeyError, ValueError):
            return SpawnRequest((), problem="its request is not in PMI-1's form")


def _command(fields: dict[str, str]) -> SpawnCommand:
    arguments = [fields[f"arg{number + 1}"] for number in range(int(fields.get("argcnt", 0)))]
    return SpawnCommand((fields["execname"], *arguments), int(fields["nprocs"]), _pairs(fields, "info"))


def _pairs(fields: dict[str, str], kind: str) -> dict[str, str]:
    numbers = range(int(fields.get(f"{kind}_num", 0)))
    return {fields[f"{kind}_key_{number}"]: fields[f"{kind}_val_{number}"] for number in numbers}
