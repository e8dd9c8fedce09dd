"""The commands that give a host what it lacks: an interpreter, or this very dlaunch."""

from __future__ import annotations

import json
import os
import shlex
import sys
from urllib.parse import unquote, urlsplit

import dlaunch

_SYSTEM_PREFIXES = ("", "/", "/usr", "/usr/local")
_SPARE_PREFIX = "~/.venvs/dlaunch"


def quote_path(path: str) -> str:
    """For a shell on the host, which alone knows what `~/` means there."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def fix_for_interpreter(login: str, python: str) -> str:
    prefix, bin_folder = os.path.split(os.path.dirname(python))
    is_environment = bin_folder == "bin" and prefix not in _SYSTEM_PREFIXES
    prefix = prefix if is_environment else _SPARE_PREFIX
    install = f"python3 -m venv {quote_path(prefix)} && {quote_path(prefix)}/bin/python -m pip install"
    then = "" if is_environment else f"\nThen add: --python '{_SPARE_PREFIX}/bin/python'"
    return (
        f"A host needs an interpreter with dlaunch where --python says, or at the same path: {sys.executable}"
        f"\nTo make one: {_command(login, install)}{then}"
    )


def fix_for_package(login: str, python: str, *, has_another: bool) -> str:
    options = " --force-reinstall --no-deps" if has_another else ""
    return (
        f"Install this dlaunch there: {_command(login, f'{quote_path(python)} -m pip install{options}')}"
        "\nOr name an interpreter there that has it: --python PATH"
    )


def _command(login: str, install: str) -> str:
    """It takes dlaunch from where this machine's came."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("dlaunch").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url, copy, package = origin.get("url", ""), "", f"dlaunch=={dlaunch.__version__}"
    if vcs := origin.get("vcs_info"):
        package = f"dlaunch@{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif "dir_info" in origin:
        package, source = f"dlaunch-{dlaunch.__version__}-*.whl", shlex.quote(unquote(urlsplit(url).path))
        copy = f"{shlex.quote(sys.executable)} -m pip wheel --no-deps {source} && scp {package} {login}: && "
    elif url.startswith("file:"):
        path = unquote(urlsplit(url).path)
        copy, package = f"scp {shlex.quote(path)} {login}: && ", shlex.quote(os.path.basename(path))
    elif url:
        package = shlex.quote(f"dlaunch@{url}")
    return f"{copy}ssh {login} {shlex.quote(f'{install} {package}')}"
