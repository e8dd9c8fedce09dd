"""What a dialect is, and what it works with: a launcher's flags, and where each setting came from."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any, NoReturn

import click

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.frozen import dataclass
from dlaunch.store.address import join_host_port, split_host_port
from dlaunch.store.errors import StoreError

LAST_PORT = 65535


@dataclass(frozen=True, eq=False)
class Flag:
    name: str  # as its launcher's parser calls it
    spellings: tuple[str, ...]
    takes_value: bool = True
    takes_pair: bool = False  # NAME VALUE in two words, or NAME=VALUE in one; its value is the latter

    def read(self, spelling: str, joined: str | None, words: Iterator[str]) -> ForeignArg:
        """`joined` is what came in the flag's own word. Without it, the value is taken from `words`."""
        value = joined or ""
        if self.takes_value and joined is None:
            value = next(words, "")
        if self.takes_pair and joined is None and "=" not in value:
            value += "=" + next(words, "")
        return ForeignArg(spelling, value if "=" in value else value.strip())  # in NAME=VALUE, spaces count


@dataclass(frozen=True, eq=False)
class Dialect:
    launcher: str  # as messages name it
    flags: tuple[Flag, ...]
    translate: Callable[[LaunchRequest, ForeignArgs, Translation], LaunchRequest]
    variable_prefix: str = ""  # if its flags can also be given as variables
    shares: tuple[str, ...] = ()  # the flags of an earlier dialect that it has too
    mixes: bool = False  # its flags may stand beside another launcher's


@dataclass(frozen=True)
class ForeignArg:
    """One flag or variable of another launcher."""

    source: str  # as the user wrote it
    value: str
    typed: bool = True
    earlier: tuple[ForeignArg, ...] = ()  # where the flag was typed before; mostly the last one wins

    @property
    def every_use(self) -> tuple[ForeignArg, ...]:
        return (*self.earlier, self)

    def __str__(self) -> str:
        return f"{self.source}{' ' if self.typed else '='}{self.value}".strip()

    def reject(self, expected: str) -> NoReturn:
        raise click.UsageError(f"{self}: expected {expected}")

    def refuse(self, instead: str) -> NoReturn:
        raise click.UsageError(f"{self} is not supported: {instead}")

    def number(self, least: int = 0, most: int = 10**9) -> int:
        if not re.fullmatch(r"-?[0-9]{1,9}", self.value) or not least <= int(self.value) <= most:
            self.reject(f"a whole number from {least} {'up' if most == 10**9 else f'to {most}'}")
        return int(self.value)

    def address(self, default_port: int | None) -> tuple[str, int]:
        try:
            return split_host_port(re.sub(r"^(tcp|http)://", "", self.value), default_port)
        except StoreError as error:
            raise click.UsageError(f"{self.source}: {error}") from None


ForeignArgs = Mapping[str, ForeignArg]  # by their flags' names


def by_name(typed: Iterable[tuple[Flag, ForeignArg]]) -> dict[str, ForeignArg]:
    found: dict[str, ForeignArg] = {}
    for flag, given in typed:
        earlier = found.get(flag.name)
        found[flag.name] = replace(given, earlier=earlier.every_use if earlier else ())
    return found


@dataclass
class Translation:
    """Gathers the notes for the user, and settles which source of a setting wins.

    What is typed outranks any variable, and a DLAUNCH_ variable outranks another launcher's.
    """

    types: Mapping[str, Any]  # click's, of our options
    typed: Collection[str]  # our options that were typed
    from_variables: Collection[str]  # and those that their variables gave
    dry_run: bool
    notes: list[str] = field(default_factory=list)
    _set_by: dict[str, ForeignArg] = field(default_factory=dict)

    def is_set(self, name: str) -> bool:
        return name in self.typed or name in self.from_variables or name in self._set_by

    def is_outranked(self, name: str, given: ForeignArg) -> bool:
        return self.is_set(name) and not given.typed

    def set(self, request: LaunchRequest, name: str, given: ForeignArg, value: Any) -> LaunchRequest:
        """Give one of our options a value, unless it is outranked. Text is read as the option reads it."""
        if self.is_outranked(name, given):
            return request
        if isinstance(value, str):
            try:
                value = self.types[name].convert(value, None, None)
            except click.BadParameter as error:
                raise click.UsageError(f"{given.source}: {error.message}") from None
        earlier = self._set_by.get(name)
        if (name in self.typed or (earlier and earlier.typed)) and getattr(request, name) != value:
            other = earlier or f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{given} contradicts {other}; give only one")
        self._set_by[name] = given
        return replace(request, **{name: value})

    def name_job(self, request: LaunchRequest, given: ForeignArg) -> LaunchRequest:
        """Other launchers take any text, while our ids name folders."""
        plain = re.sub(r"^[.-]|[^\w.@+=:-]", "_", given.value, flags=re.ASCII)[:100]
        if plain != given.value:
            plain += f"-{zlib.crc32(given.value.encode(errors='replace')):08x}"
        return self.set(request, "job_id", given, plain)

    def withhold_local_rank(self, request: LaunchRequest, given: ForeignArg) -> LaunchRequest:
        """It outranks --pass-local-rank, which stands for a launcher's name, and may be in an alias."""
        return (
            request if self.is_outranked("pass_local_rank", given) else replace(request, local_rank_flag="")
        )

    def unneeded(self, given: ForeignArg, reason: str) -> None:
        self.notes.append(f"{given.source} is not needed: {reason}")

    def unsupported(self, given: ForeignArg, instead: str) -> None:
        """For what a job computes the same without. `ForeignArg.refuse` is for the rest."""
        self.notes.append(f"{given.source} is not supported, and the job runs without it: {instead}")

    def approximated(self, given: ForeignArg, ours: str) -> None:
        self.notes.append(f"{given} is taken as {ours}, the nearest that dlaunch has")

    def meets_elsewhere(self, request: LaunchRequest, given: ForeignArg | None) -> bool:
        """Whether our own options say where. A variable counts: a URL with a password is moved into one."""
        elsewhere = request.lists_hosts or bool(request.store)
        if elsewhere and given and given.typed:
            self.unneeded(given, "the nodes meet where --store, --hosts or --hostfile says")
        return elsewhere

    def meet_at(self, request: LaunchRequest, host: str, port: int, busy_port_hint: str) -> LaunchRequest:
        """Put the store there. Such nodes are often pods, which share no home and so no token file."""
        url = f"tcp://{join_host_port(host, port)}"
        request = replace(request, store=url, busy_port_hint=busy_port_hint)
        if request.token_file or request.no_auth or os.environ.get("DLAUNCH_TOKEN", "").strip():
            return request
        self.notes.append(
            f"warning: this job runs unauthenticated: anyone who reaches {url}, by any address of that host, "
            "can disturb it, and remote `dlaunch stop` and `dlaunch stacks` are off. "
            "The same DLAUNCH_TOKEN on every node changes both."
        )
        return replace(request, no_auth=True, open_store=True)
