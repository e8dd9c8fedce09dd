"""Reads a text file that the user has written, however it was saved, up to a limit."""

from __future__ import annotations

import json
import os
import re

from dlaunch.launcher.errors import RequestError


def read_user_file(path: str, kind: str, most_bytes: int, errors: str = "strict") -> str:
    """Its lines end in \\n. `kind` names it in errors, as in "hostfile", and `errors` is for `decode`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise RequestError(f"cannot read the {kind} {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise RequestError(f"{path} is too large for a {kind}")
    try:
        text = data.decode(json.detect_encoding(data), errors)  # Windows saves UTF-16 too
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)
