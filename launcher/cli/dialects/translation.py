"""Our options' values while another launcher's flags are worked into them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import click

from dlaunch.launcher.config.rank_env import NODE_MARK
from dlaunch.store.address import join_host_port, split_host_port
from dlaunch.store.errors import StoreError

LAST_PORT = 65535


@dataclass(frozen=True)
class ForeignArg:
    """One flag or variable of another launcher."""

    source: str  # as the user wrote it
    value: str
    typed: bool = True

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


@dataclass
class Translation:
    """What is typed outranks any variable, and a DLAUNCH_ variable outranks another launcher's."""

    values: dict[str, Any]
    types: Mapping[str, Any]  # click's, of our options
    typed: Collection[str]  # our options that were typed
    from_variables: Collection[str]  # and those that their variables gave
    env: Mapping[str, str]
    habits: dict[str, Any] = field(default_factory=dict)  # fields of LaunchRequest
    notes: list[str] = field(default_factory=list)
    _settled_by: dict[str, ForeignArg] = field(default_factory=dict)

    def result(self) -> dict[str, Any]:
        return {**self.values, **self.habits}

    def is_set(self, name: str) -> bool:
        return name in self.typed or name in self.from_variables or name in self._settled_by

    def set(self, name: str, given: ForeignArg, value: object) -> bool:
        """Give one of our options a value, unless it is outranked. Text is read as the option reads it."""
        if self.is_set(name) and not given.typed:
            return False
        if isinstance(value, str):
            try:
                value = self.types[name].convert(value, None, None)
            except click.BadParameter as error:
                raise click.UsageError(f"{given.source}: {error.message}") from None
        earlier = self._settled_by.get(name)
        if (name in self.typed or (earlier and earlier.typed)) and self.values[name] != value:
            other = earlier or f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{given} contradicts {other}; give only one")
        self.values[name], self._settled_by[name] = value, given
        return True

    def name_job(self, given: ForeignArg) -> None:
        """Other launchers take any text, while our ids name folders."""
        plain = re.sub(r"^[.-]|[^\w.@+=:-]", "_", given.value, flags=re.ASCII)[:100]
        if plain != given.value:
            plain += f"-{zlib.crc32(given.value.encode(errors='replace')):08x}"
        self.set("job_id", given, plain)

    def unneeded(self, given: ForeignArg, reason: str) -> None:
        self.notes.append(f"{given.source} is not needed: {reason}")

    def unsupported(self, given: ForeignArg, instead: str) -> None:
        """For what a job computes the same without. `ForeignArg.refuse` is for the rest."""
        self.notes.append(f"{given.source} is not supported, and the job runs without it: {instead}")

    @property
    def most_nodes(self) -> int:
        return int((self.values["nnodes"] or (1, 1))[1])

    @property
    def lists_hosts(self) -> bool:
        return self.values["hosts"] is not None or self.values["hostfile"] is not None

    @property
    def is_inside_a_job(self) -> bool:
        """A rank inherits the variables that were meant for its launcher."""
        return NODE_MARK in self.env

    def meets_elsewhere(self, given: ForeignArg | None) -> bool:
        """Whether our own options say where. A variable counts: a URL with a password is moved into one."""
        elsewhere = self.lists_hosts or bool(self.values["store"])
        if elsewhere and given and given.typed:
            self.unneeded(given, "the nodes meet where --store, --hosts or --hostfile says")
        return elsewhere

    def meet_at(self, host: str, port: int, if_busy: str) -> None:
        """Put the store there. Such nodes are often pods, which share no home and so no token file."""
        url = self.values["store"] = f"tcp://{join_host_port(host, port)}"
        self.habits["busy_port_hint"] = if_busy
        if self.values["token_file"] or self.values["no_auth"] or self.env.get("DLAUNCH_TOKEN", "").strip():
            return
        self.values["no_auth"] = self.habits["open_store"] = True
        self.notes.append(
            f"warning: this job runs unauthenticated: anyone who reaches {url} can disturb it, and remote "
            "`dlaunch stop` and `dlaunch stacks` are off. "
            "The same DLAUNCH_TOKEN on every node changes both."
        )
