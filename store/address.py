"""Store URLs and HOST:PORT pairs."""

from __future__ import annotations

import re
from typing import NamedTuple

from dlaunch.store import limits
from dlaunch.store.errors import StoreError

DEFAULT_PORT = 29400
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_REDIS_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]"
_SENTINEL_FORM = "redis+sentinel://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/MASTER_NAME[/DATABASE]"
_SENTINEL = "+sentinel"
# As redis-py names them, so that one URL serves both.
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_REDIS_PARAMETERS = ("db", "expiry", *_TLS_FILES)
_SENTINEL_PARAMETERS = (*_REDIS_PARAMETERS, "sentinel_username", "sentinel_password")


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


class SentinelSettings(NamedTuple):
    places: tuple[tuple[str, int], ...]
    service: str  # the name by which they know the master
    user: str
    password: bytes

    def __repr__(self) -> str:
        return f"<SentinelSettings for {self.service}>"


class RedisSettings(NamedTuple):
    user: str
    password: bytes
    database: int
    expiry: int
    ca_file: str | None
    certificate_file: str | None
    key_file: str | None
    sentinel: SentinelSettings | None = None

    def __repr__(self) -> str:
        return f"<RedisSettings for database {self.database}>"


class StoreAddress(NamedTuple):
    """Neither `str` nor `repr` shows a secret, so neither gives back the URL."""

    scheme: str
    host: str  # of the first, where there are several Sentinels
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
        if scheme.lower().removesuffix(_SENTINEL) in ("redis", "rediss"):
            return _parse_redis(scheme.lower(), rest)
        if scheme.lower() != "tcp":
            named = f" {scheme}://" if re.fullmatch(r"[\w+-]+", scheme) else ""
            raise StoreError(
                f"unsupported store scheme{named}; use tcp://, redis://, rediss:// or redis+sentinel://"
            )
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

    def of_server(self, host: str, port: int) -> StoreAddress:
        """One of the servers behind a Sentinel URL."""
        return StoreAddress(self.scheme.removesuffix(_SENTINEL), host, port)

    def __str__(self) -> str:
        database = f"/{self.redis.database}" if self.redis and self.redis.database else ""
        if self.redis and (sentinel := self.redis.sentinel):
            places = ",".join(join_host_port(*place) for place in sentinel.places)
            return f"{self.scheme}://{places}/{sentinel.service}{database}"
        return f"{self.scheme}://{join_host_port(self.host, self.port)}{database}"


def _parse_redis(scheme: str, rest: str) -> StoreAddress:
    """No error repeats a part of the URL: any could be a misplaced password."""
    from urllib.parse import unquote, unquote_to_bytes  # slow to import, and every process loads this module

    has_sentinels = scheme.endswith(_SENTINEL)
    form = _SENTINEL_FORM if has_sentinels else _REDIS_FORM
    login, _, rest = rest.rpartition("@")
    user, colon, password = login.partition(":")
    if login and (not colon or "?" in user or "/" in user or "password=" in password):
        raise StoreError(f"in a Redis URL a colon comes before the password, and a later @ is %40: {form}")
    rest, _, query = rest.partition("?")
    place, _, database = rest.partition("/")
    quoted = _parameters(query, _SENTINEL_PARAMETERS if has_sentinels else _REDIS_PARAMETERS, form)
    given, sentinel = {name: unquote(value) for name, value in quoted.items()}, None
    if has_sentinels:
        places = tuple(_place(each, _SENTINEL_PORT, form) for each in place.split(","))
        service, _, database = database.partition("/")
        if not re.fullmatch(r"[\w.:-]+", service):
            raise StoreError(f"the URL must name the master as its Sentinels do: {form}")
        secret = unquote_to_bytes(quoted.get("sentinel_password", "").encode(errors="surrogateescape"))
        if "sentinel_username" in given and not secret:
            raise StoreError("the Redis URL has sentinel_username without sentinel_password; give both")
        sentinel = SentinelSettings(places, service, given.get("sentinel_username", ""), secret)
    host, port = sentinel.places[0] if sentinel else _place(place, _REDIS_PORT, form)
    if database and "db" in given:
        raise StoreError("the Redis URL names its database twice; keep either /N or db=N")
    ca_file, certificate_file, key_file = files = [given.get(name) for name in _TLS_FILES]
    if any(files) and not scheme.startswith("rediss"):
        secure = scheme.replace("redis", "rediss")
        raise StoreError(
            f"the Redis URL names TLS files, but {scheme}:// is not encrypted; write {secure}://"
        )
    if key_file and not certificate_file:
        raise StoreError("the Redis URL has ssl_keyfile without ssl_certfile; give both")
    settings = RedisSettings(
        unquote(user),
        unquote_to_bytes(password.encode(errors="surrogateescape")),
        _number(database or given.get("db", "0"), 0, "the database must be a number, as in redis://HOST/2"),
        _number(given.get("expiry", str(limits.REDIS_KEY_SECONDS)), 1, "expiry must be whole seconds from 1"),
        ca_file,
        certificate_file,
        key_file,
        sentinel,
    )
    return StoreAddress(scheme, host, port, settings)


def _place(text: str, default_port: int, form: str) -> tuple[str, int]:
    try:
        host, port = split_host_port(text, default_port)
    except StoreError:
        host, port = "", 0
    if not port:
        raise StoreError(f"bad host or port in the Redis URL: expected {form}, with IPv6 in brackets")
    return host, port


def _parameters(query: str, known: tuple[str, ...], form: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if any(name not in known or not value for name, _, value in pairs):
        raise StoreError(
            f"the Redis URL has an unknown or empty parameter; there are {', '.join(known)}, "
            f"and the rest is {form}"
        )
    return {name: value for name, _, value in pairs}


def _number(text: str, least: int, rule: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 9 and int(text) >= least):
        raise StoreError(f"bad Redis URL: {rule}")
    return int(text)
