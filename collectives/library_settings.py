"""The variables that communication libraries also read from files.

The environment outranks those files, so a default of ours would silently replace the site's choice.
"""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Iterator, Mapping


def with_files(env: Mapping[str, str]) -> dict[str, str]:
    """The settings that a process with this environment has, in it or in a file."""
    settings: dict[str, str] = {}
    for prefix, path in _files(env):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            for name, is_set, value in (line.partition("=") for line in file):
                if is_set and name.strip().startswith(prefix):
                    settings.setdefault(name.strip(), value.strip())
    return {**settings, **env}


def _files(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each with the prefix of its variables, the strongest first."""
    home = env.get("HOME", "")
    homes = [home]
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)  # only the newest NCCL goes by HOME
    for name in ("nccl.conf", "rccl.conf"):
        for folder in homes:
            yield "NCCL_", env.get("NCCL_CONF_FILE") or f"{folder}/.{name}"
        yield "NCCL_", f"/etc/{name}"
    # A site's own UCX and libfabric keep theirs in the `etc` beside their `lib`.
    libraries = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    etcs = [*(f"{folder}/../etc" for folder in libraries), "/etc"]
    for folder in filter(None, (".", env.get("UCX_CONFIG_DIR"), home, *(f"{etc}/ucx" for etc in etcs))):
        yield "UCX_", f"{folder}/ucx.conf"
    for etc in etcs:
        yield "FI_", f"{etc}/libfabric.conf"
