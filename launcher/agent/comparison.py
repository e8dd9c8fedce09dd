"""The script's arguments and the collective libraries' variables, in the form in which nodes compare them.

They travel with every status, so they are few and short, and they hold no secrets.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dlaunch.launcher.config import redaction
from dlaunch.launcher.config.host_variables import is_host_specific
from dlaunch.launcher.rendezvous.differences import POSITIONAL

_MOST_ENTRIES, _LONGEST_TEXT = 100, 160
_OPTION = re.compile(r"(--?[A-Za-z_][\w.-]*)(?:=(.*))?", re.S)
_OVERRIDE = re.compile(r"([+~]*[A-Za-z_][\w.-]*)=(.*)", re.S)  # as Hydra takes them
_OWN_OPTION = re.compile(
    r"""(.*\.)?(rank|node|shard|host|hostname|ip|nic|gpus?|(gpu|device)_ids?
    |(node|machine|host|group|worker|process|proc|task|trainer|shard|local|global)_?(rank|id|index|idx)
    |(local|node|host|bind|my)_(name|ip|addr|address)|(.*_)?(ifname|iface|interface))""",
    re.VERBOSE,
)
_LIBRARIES = ("NCCL_", "TORCH_NCCL_", "RCCL_", "CCL_", "BKCL_")
_OWN_VARIABLE = re.compile(r".*_(FILE|GID_INDEX|HOME|ROOT|DIR|PATH|LOCAL_RANK|LOCAL_SIZE|AFFINITY)")


def options_to_compare(arguments: Sequence[str], env: Mapping[str, str], token: str) -> dict[str, str]:
    """By name. Those that rightly differ from node to node are left out."""
    known = [token, *(value for name, value in env.items() if redaction.holds_secret(name))]
    found = {
        name: value
        for name, value in sorted(env.items())
        if name.startswith(_LIBRARIES) and not (is_host_specific(name) or _OWN_VARIABLE.fullmatch(name))
    }
    for name, values in _by_name(arguments).items():
        if not _is_own(name):
            found[name] = " ".join(values) if values else "given"
    entries = [
        (_shown(name, known), redaction.MASK if redaction.names_secret(name) else _shown(value, known))
        for name, value in found.items()
    ]
    if rest := entries[_MOST_ENTRIES:]:
        entries[_MOST_ENTRIES:] = [("the rest of the script's arguments", redaction.checksum(repr(rest)))]
    return dict(entries)


def _is_own(option: str) -> bool:
    return _OWN_OPTION.fullmatch(option.lstrip("-+").lower().replace("-", "_")) is not None


def _by_name(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Only the script knows its syntax, so the words after an option count as its value."""
    values: dict[str, list[str]] = {}
    name = POSITIONAL
    for word in arguments:
        awaits_secret = redaction.names_secret(name) and not values[name] and not word.startswith("--")
        if not awaits_secret and (match := _OPTION.fullmatch(word) or _OVERRIDE.fullmatch(word)):
            values.setdefault(match[1], []).extend([] if match[2] is None else [match[2]])
            name = match[1] if match[2] is None else POSITIONAL
        else:
            if _is_own(name) and values[name] and not word.isdecimal():  # as in `--node-rank 1 large.yaml`
                name = POSITIONAL
            values.setdefault(name, []).append(word)
    return values


def _shown(text: str, secrets: Sequence[str]) -> str:
    start = redaction.without_secrets(text[: redaction.LONGEST_SEARCHED], secrets)
    if len(start) <= _LONGEST_TEXT and len(text) <= redaction.LONGEST_SEARCHED:
        return start
    return f"{start[:_LONGEST_TEXT]}... {redaction.checksum(text)}"
