"""Reads a file that the user names, up to a limit."""

from __future__ import annotations

import os

from dlaunch.launcher.errors import RequestError


def read_user_file(path: str, kind: str, most_bytes: int) -> bytes:
    """`kind` names it in errors, as in "hostfile"."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise RequestError(f"cannot read the {kind} {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise RequestError(f"{path} is too large for a {kind}")
    return data
