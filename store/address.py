"""Store URLs and HOST:PORT pairs."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from dlaunch.store.errors import StoreError

if TYPE_CHECKING:
    from dlaunch.store.redis.url import RedisSettings

DEFAULT_PORT = 29400


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(text: str, default_port: int | None = None) -> tuple[str, int]:
    """Split `host:port` or `[v6]:port`. The port may be 0, or absent if there is a default."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*(?:%[\w.-]+)?)\]|([\w.-]+))(?::([^:]*))?", text)
    if match is None:
        if text.count(":") > 1 and "[" not in text:
            raise StoreError(f"bad address {text!r}: an IPv6 address goes in brackets, as in [::1]:29400")
        raise StoreError(f"bad address {text!r}: expected HOST:PORT")
    host, port = match[1] or match[2], match[3]
    if port is None:
        if default_port is None:
            raise StoreError(f"bad address {text!r}: it has no port; expected HOST:PORT")
        return host, default_port
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise StoreError(f"bad address {text!r}: the port must be a number up to 65535")
    return host, int(port)


class StoreAddress(NamedTuple):
    """Neither `str` nor `repr` shows a secret, so neither gives back the URL."""

    scheme: str
    host: str
    port: int
    redis: RedisSettings | None = None

    @classmethod
    def parse(cls, url: str) -> StoreAddress:
        """Read a store's URL, or a bare `HOST[:PORT]`. No error repeats what could be a password."""
        if not isinstance(url, str):
            raise StoreError(f"a store URL must be a str, not {type(url).__name__}")
        scheme, separator, rest = url.strip().partition("://")
        if not separator:
            scheme, rest = "tcp", scheme
        if scheme.lower() in ("redis", "rediss"):
            from dlaunch.store.redis.url import parse

            return parse(scheme.lower(), rest)
        if scheme.lower() != "tcp":
            named = f" {scheme}://" if scheme.isalnum() else ""
            raise StoreError(f"unsupported store scheme{named}; use tcp://, redis:// or rediss://")
        if "@" in rest:
            raise StoreError(
                "a tcp:// store URL takes no user or password; use --token-file or DLAUNCH_TOKEN"
            )
        rest = rest.removesuffix("/")
        if any(mark in rest for mark in "/?#"):
            raise StoreError("a tcp:// store URL takes no path or query; use tcp://HOST:PORT")
        host, port = split_host_port(rest, DEFAULT_PORT)
        if port == 0:
            raise StoreError(f"bad address {rest!r}: nobody can connect to port 0; name a port")
        return cls("tcp", host, port)

    def __str__(self) -> str:
        database = f"/{self.redis.database}" if self.redis and self.redis.database else ""
        return f"{self.scheme}://{join_host_port(self.host, self.port)}{database}"
