"""Lists of hosts, as people write them for Open MPI, MPICH, DeepSpeed and pdsh, and as schedulers do."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dlaunch.collectives import slurm
from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.user_file import read_user_file
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass

LOCALHOST = "localhost"
_FILE_BYTES = 16 << 20
_FORMS = "write HOST, HOST:4 or HOST slots=4"
_SETTINGS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "max-slots", "slots_max", "slots-max"), "max_slots"),
}
_OUTSIDE_BRACKETS = r"(?![^\[]*\])"
# Grid Engine's: host, slots, queue and cores, the last of which may hold commas.
_WITH_QUEUE = re.compile(r"([^\s,]+\s+[0-9]+)\s+(?:[^\s,=]+@[^\s,]+(?:\s+\S+)?|\S+\s+(?:UNDEFINED|<NULL>))")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None
    user: str = ""

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def listed_hosts(request: LaunchRequest) -> list[Host]:
    if request.hosts is not None and request.hostfile is not None:
        raise RequestError("--hosts and --hostfile both list the hosts; give only one")
    return parse_hosts(request.hosts or "") if request.hostfile is None else read_hostfile(request.hostfile)


def format_hosts(hosts: Iterable[Host]) -> str:
    """As `parse_hosts` reads them."""
    return ",".join(f"{host.login} slots={host.slots}" if host.slots else host.login for host in hosts)


def parse_hosts(text: str, source: str = "--hosts") -> list[Host]:
    try:
        hosts = [host for line in text.splitlines() for host in _parse_line(line)]
    except ValueError as error:
        raise RequestError(f"{source}: {error}") from None
    return _merge(hosts, source)


def read_hostfile(path: str) -> list[Host]:
    # Names are ASCII, so a comment may be in any encoding. Joined files have marks in the middle.
    text = re.sub("[\ufeff\u200b\x1a]", "", read_user_file(path, "hostfile", _FILE_BYTES, errors="replace"))
    hosts: list[Host] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            hosts += _parse_line(line.partition("#")[0])
        except ValueError as error:
            raise RequestError(f"{path}, line {number}: {line.strip()[:80]!r}: {error}") from None
    return _merge(hosts, f"the hostfile {path}")


def _parse_line(line: str) -> Iterator[Host]:
    if queued := _WITH_QUEUE.fullmatch(line.strip()):
        line = queued[1]
    for entry in re.split("," + _OUTSIDE_BRACKETS, line):
        words = re.sub(r"\s*=\s*", "=", entry).split()
        if len(words) % 2 == 0 and all(count.isdecimal() for count in words[1::2]):  # LSF's: a 2 b 2
            for name, count in zip(words[::2], words[1::2], strict=True):
                yield from _parse_entry(name, [f"slots={count}"])
        else:
            yield from _parse_entry(words[0], words[1:])


def _parse_entry(address: str, settings: list[str]) -> list[Host]:
    user, at, address = address.rpartition("@")
    if at and not re.fullmatch(r"\w[\w.@$\\-]*", user, re.ASCII):
        raise ValueError(f"{user!r} is not a user's name")
    bracketed = re.fullmatch(r"\[(.*)\](?::(.*))?", address)
    count: str | None = None
    if _is_ipv6(address):
        names = [address]
    elif bracketed and _is_ipv6(bracketed[1]):
        names, count = [bracketed[1]], bracketed[2]
    else:
        pattern, colon, rest = address.partition(":")
        names, count = _expand(pattern), rest if colon else None
    slots = _slots(settings if count is None else [f"slots={count}", *settings])
    return [Host(name, slots, user) for name in names]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[\w:.%-]+", text, re.ASCII) is not None


def _slots(settings: list[str]) -> int | None:
    found: dict[str, int] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if (name := _SETTINGS.get(key.lower())) is None:
            raise ValueError(
                f"cannot use {setting!r}; {_FORMS}, with a comma or a new line before the next host"
            )
        if not re.fullmatch(r"[0-9]{1,9}", value):
            raise ValueError(f"{value!r} is not a number of slots; {_FORMS}")
        if found.setdefault(name, int(value)) != int(value):
            raise ValueError(f"{name} is given twice")
    slots = found.get("slots", found.get("max_slots"))
    if slots is not None and slots > found.get("max_slots", slots):
        raise ValueError("slots is above max_slots")
    return slots


def _expand(pattern: str) -> list[str]:
    """n[01-03,07] as n01, n02, n03, n07."""
    try:
        names = slurm.expand(pattern)
    except ValueError as error:
        raise ValueError(
            f"{pattern!r} is not a host's name or a rising range, such as n[01-04,07]: {error}"
        ) from None
    # A bare number would be taken for an IPv4 address, and a leading dash for an option of ssh.
    if not all(re.fullmatch(r"\w[\w.-]*", name, re.ASCII) and not name.isdigit() for name in names):
        raise ValueError(f"{pattern!r} is not a host's name; {_FORMS}")
    return names


def _merge(entries: list[Host], source: str) -> list[Host]:
    """A repeated host adds up its slots. Only localhost makes a node each time, for rehearsals."""
    keys = [
        index if host.name.lower() == LOCALHOST else (host.user, host.name.lower())
        for index, host in enumerate(entries)
    ]
    times = Counter(keys)
    line_per_slot = any(
        times[key] > 1 and host.slots is None for key, host in zip(keys, entries, strict=True)
    )
    merged: dict[object, Host] = {}
    for key, host in zip(keys, entries, strict=True):
        if host.slots is None and line_per_slot:
            host = replace(host, slots=1)
        if earlier := merged.get(key):
            host = replace(earlier, slots=(earlier.slots or 0) + (host.slots or 0))
        merged[key] = host
    hosts = [host for host in merged.values() if host.slots != 0]
    if not hosts:
        raise RequestError(f"{source} names no host{' with slots' if entries else ''}; {_FORMS}")
    if len(hosts) > MAX_NODES:
        raise RequestError(f"{source} names more than {MAX_NODES} hosts")
    return hosts
