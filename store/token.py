"""Finding and making the TCP store's secret."""

from __future__ import annotations

import contextlib
import os
import stat

from dlaunch.store.errors import StoreError

_FILE_BYTES = 4096
_USE_ANOTHER = "or give the token with --token-file or DLAUNCH_TOKEN"


def new_token() -> str:
    return os.urandom(32).hex()


def default_token_file() -> str:
    config = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(config):  # the XDG specification says to ignore a relative path
        config = os.path.expanduser("~/.config")
    return os.path.join(config, "dlaunch", "token")


def find_token(token_file: str | None, *, create: bool) -> str | None:
    """The token in `token_file`, else DLAUNCH_TOKEN, else the per-user file, which `create` makes."""
    if token_file:
        return _read(os.path.expanduser(token_file), private=False)
    if token := os.environ.get("DLAUNCH_TOKEN", "").strip():
        return token
    path = default_token_file()
    if not os.path.lexists(path):
        if not create:
            return None
        _create(path)
    return _read(path, private=True)


def ambient_token() -> str:
    """The token of a client that was given none: its job's if it is a rank, else the user's, else ""."""
    if (own := os.environ.get("DLAUNCH_ATTEMPT_TOKEN")) is not None:
        return own
    if token := os.environ.get("DLAUNCH_TOKEN", "").strip():
        return token
    return find_token(os.environ.get("DLAUNCH_TOKEN_FILE"), create=False) or ""


def _read(path: str, *, private: bool) -> str:
    try:
        with open(path, "rb") as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            content = file.read(_FILE_BYTES + 1)
    except OSError as error:
        raise StoreError(f"cannot read the token file {path}: {error.strerror}") from None
    if private and mode & 0o077:
        raise StoreError(f"other users have access to the token file {path}; run: chmod 600 {path}")
    if len(content) > _FILE_BYTES:
        raise StoreError(f"{path} is over {_FILE_BYTES} bytes; a token file holds one line of text")
    token = content.decode("utf-8-sig", "surrogateescape").strip()
    if not token:
        raise StoreError(f"the token file {path} is empty; write a secret into it, the same on every node")
    if "\0" in token:  # it could not travel in a rank's environment
        raise StoreError(f"the token file {path} is not text; write one line, as `openssl rand -hex 32` does")
    return token


def _create(path: str) -> None:
    """Publish a finished file by link(), which unlike rename() lets only the first racer win, on NFS too."""
    if not os.path.isabs(path):
        raise StoreError(f"there is no home folder for the token file; set HOME, {_USE_ANOTHER}")
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(new_token() + "\n")
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    except OSError as error:
        raise StoreError(
            f"cannot create the token file {path}: {error.strerror}; create it yourself, {_USE_ANOTHER}"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
