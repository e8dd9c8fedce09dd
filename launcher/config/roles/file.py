"""Reads the file of `--roles`. Each mistake is named by its key."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import MAX_NODES, MAX_RANKS_PER_NODE
from dlaunch.launcher.config.role import MAX_ROLES, RoleSpec, endpoints_variable, is_address_variable
from dlaunch.launcher.config.user_file import read_user_file
from dlaunch.launcher.errors import RequestError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FILE_BYTES = 1 << 20
_EXAMPLE = 'as in:\n  [trainer]\n  command = ["train.py"]\n  nproc = 2'
# What people write for a key, where its spelling would not lead to it.
_OTHER_WORDS = {
    **dict.fromkeys(("cmd", "script", "args", "entrypoint", "run"), "command"),
    **dict.fromkeys(("n", "np", "ranks", "count", "replicas", "workers", "nproc_per_node"), "nproc"),
    **dict.fromkeys(("environment", "envs"), "env"),
    "daemon": "service",
    "port": "wait_for_port",
}
_BEFORE_A_SCRIPT = re.compile(r"--no-python|-u|(.*/)?python[\d.]*")
# Quoted and escaped text, and between it what shlex would take for words, unlike a shell.
_SHELL_SYNTAX = re.compile(
    r"""(?P<literal>'[^']*')|"(?:\\.|[^"\\])*"|\\ #|\\.|(?P<comment>(?<!\S)#[^\n]*)|(?P<operator>[|&;<>]+)""",
    re.DOTALL,
)


def read_roles(path: str) -> tuple[RoleSpec, ...]:
    tables = _parse(path)
    if len(tables) > MAX_ROLES:
        raise RequestError(f"{path} has {len(tables)} roles, which is over the limit of {MAX_ROLES}")
    try:
        roles = [_role(name, table) for name, table in tables.items()]
        _check_together(roles)
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from None
    return tuple(_finding_script(role, os.path.dirname(os.path.expanduser(path))) for role in roles)


def _parse(path: str) -> dict[str, Any]:
    text = read_user_file(path, "roles file", _FILE_BYTES)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise RequestError(f"{path} is nested too deeply") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise RequestError(
            f"{path} is not valid TOML: {error}\n{line.strip()[:200]}{_advice(line)}"
        ) from None


def _advice(line: str) -> str:
    if odd := re.search("[\u00a0\u200b\ufeff\u2018\u2019\u201c\u201d]", line):
        return f"\nIt holds U+{ord(odd[0]):04X}, as word processors write; use plain quotes and spaces."
    if re.search(r"=\s*(True|False|TRUE|FALSE|yes|no)\b", line):
        return "\nWrite true or false."
    if re.search(r"=\s*\[?\s*(?!true|false)[A-Za-z./]", line):
        return "\nText goes in double quotes."
    return "\nWrite KEY = VALUE." if re.match(r"\s*[\w-]+\s*:", line) else ""


def _role(name: str, table: object) -> RoleSpec:
    if not isinstance(table, dict):
        where = "goes into a role's table" if name in _KEYS else "is not a role's table"
        raise ValueError(f"{name} {where}, {_EXAMPLE}")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,31}", name, re.ASCII):
        raise ValueError(f"[{name}]: a role's name is a letter, then up to 31 letters, digits, _ and -")
    values = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"{name}.{key} is not a key of a role; {_suggestion(key, value)}")
        try:
            values[key] = _KEYS[key](value)
        except ValueError as expected:
            found = "" if key == "env" else f", not {_as_typed(value)}"  # variables may hold secrets
            raise ValueError(f"{name}.{key} takes {expected}{found}") from None
    if "command" not in values:
        raise ValueError(f'{name}.command is missing; add one, as in: command = ["train.py", "--lr", "0.1"]')
    return RoleSpec(name, **values)


def _suggestion(key: str, value: object) -> str:
    plain = key.lower().replace("-", "_")
    meant = _OTHER_WORDS.get(plain) or next(iter(difflib.get_close_matches(plain, _KEYS, 1)), "")
    if meant and (meant == "env" or not isinstance(value, dict)):  # [roles.server] is no slip for service
        return f"did you mean {meant}?"
    if isinstance(value, dict):
        return f"if it is a role, call its table [{key}]"
    return f"the keys are {', '.join(_KEYS)}"


def _as_typed(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value) if isinstance(value, str) else value
    return str(text)[:80]


def _check_together(roles: list[RoleSpec]) -> None:
    if not roles:
        raise ValueError(f"it has no role; give each a table, {_EXAMPLE}")
    if all(role.service for role in roles):
        raise ValueError(
            f"{roles[-1].name}.service: every role is a service, and services end when the other roles have; "
            "leave it out for the role that decides when the job is over"
        )
    by_variable: dict[str, str] = {}
    for role in roles:
        if (
            other := by_variable.setdefault(variable := endpoints_variable(role.name), role.name)
        ) != role.name:
            raise ValueError(f"[{other}] and [{role.name}] would both be {variable}; rename one")


def _finding_script(role: RoleSpec, folder: str) -> RoleSpec:
    """One that the working folder lacks may lie beside the file."""
    words = list(role.command)
    for at, word in enumerate(role.command):
        if not os.path.lexists(word) and os.path.isfile(
            path := os.path.join(folder, os.path.expanduser(word))
        ):
            words[at] = path
        if not _BEFORE_A_SCRIPT.fullmatch(word):
            break
    return replace(role, command=tuple(words))


# Each key's reader raises ValueError with what it expects.


def _text(value: object, expected: str = "text in quotes") -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(expected)
    return value


def _command(value: object) -> tuple[str, ...]:
    expected = 'a list of words, each in quotes, such as ["train.py", "--lr", "0.1"]'
    if isinstance(value, str):
        value = _SHELL_SYNTAX.sub(_for_shlex, value)
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(expected) from None
    if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError(expected)
    _text(words[0] if words else "", expected)
    return tuple(words)


def _for_shlex(match: re.Match[str]) -> str:
    if match["operator"]:
        raise ValueError(f'one command, which no shell runs. For its {match[0]}, write ["sh", "-c", "LINE"]')
    if match["comment"]:
        return ""
    return match["literal"] or re.sub(r"\\\n|(\\.)", r"\1", match[0])  # a line may be continued


def _count(most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"a whole number from 1 to {most}, without quotes")
        return value

    return read


def _one_of(choices: Collection[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            *others, last = (f'"{choice}"' for choice in choices)
            raise ValueError(f"{', '.join(others)} or {last}")
        return value

    return read


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def _env(value: object) -> tuple[str, ...]:
    if isinstance(value, list) and all(isinstance(pair, str) and "=" in pair for pair in value):  # as --env
        value = dict(pair.split("=", 1) for pair in value)
    if not isinstance(value, dict):
        raise ValueError('a table, such as { HF_HOME = "/data/hf" }')
    for name, text in value.items():
        if not name or "=" in name or "\0" in f"{name}{text}":
            raise ValueError(f"variables, and {name!r} cannot be one")
        if rank_env.is_identity(name) or is_address_variable(name):
            raise ValueError(f"no {name}: dlaunch gives each rank its own")
        if type(text) not in (str, int):  # 1.10 would become 1.1, and true could be spelled in many ways
            raise ValueError(f"text or whole numbers; put the value of {name} in quotes")
        if re.search(rf"\$\{{?{re.escape(name)}\b", str(text)):
            raise ValueError(f"values as they are, so ${name} would not be expanded; write out all of {name}")
    return tuple(f"{name}={text}" for name, text in value.items())


def _preload(value: object) -> str:
    expected = '"auto", "none", or modules such as ["numpy", "torch"]'
    names = value if isinstance(value, list) else [value]
    return ",".join(_text(name, expected) for name in names) or "none"


_KEYS: dict[str, Callable[[object], Any]] = {
    "command": _command,
    "nproc": _count(MAX_RANKS_PER_NODE),
    "nodes": _count(MAX_NODES),
    "device": _one_of(("auto", "cpu", "gpu", "xpu")),
    "env": _env,
    "python": lambda value: os.path.expanduser(_text(value)),
    "preload": _preload,
    "service": _switch,
    "wait_for_port": _switch,
    "restart": _one_of(("job", "rank")),
}
