"""What a redis:// or rediss:// URL says. No error repeats a part of it: any could be a misplaced password."""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from dlaunch.store import limits
from dlaunch.store.address import StoreAddress, split_host_port
from dlaunch.store.errors import StoreError

_DEFAULT_PORT = 6379
_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]"
# As redis-py names them, so that one URL serves both.
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_PARAMETERS = ("db", "expiry", *_TLS_FILES)


class RedisSettings(NamedTuple):
    user: str
    password: bytes
    database: int
    expiry: int
    ca_file: str | None
    certificate_file: str | None
    key_file: str | None

    def __repr__(self) -> str:
        return f"<RedisSettings for database {self.database}>"


def parse(scheme: str, rest: str) -> StoreAddress:
    login, _, rest = rest.rpartition("@")
    user, colon, password = login.partition(":")
    if login and (not colon or "?" in user or "/" in user or "password=" in password):
        raise StoreError(f"in a Redis URL a colon comes before the password, and a later @ is %40: {_FORM}")
    rest, _, query = rest.partition("?")
    place, _, database = rest.partition("/")
    try:
        host, port = split_host_port(place, _DEFAULT_PORT)
    except StoreError:
        host, port = "", 0
    if not port:
        raise StoreError(f"bad host or port in the Redis URL: expected {_FORM}, with IPv6 in brackets")
    given = _parameters(query)
    if database and "db" in given:
        raise StoreError("the Redis URL names its database twice; keep either /N or db=N")
    ca_file, certificate_file, key_file = files = [given.get(name) for name in _TLS_FILES]
    if any(files) and scheme != "rediss":
        raise StoreError("the Redis URL names TLS files, but redis:// is not encrypted; write rediss://")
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
    )
    return StoreAddress(scheme, host, port, settings)


def _parameters(query: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if any(name not in _PARAMETERS or not value for name, _, value in pairs):
        raise StoreError(
            f"the Redis URL has an unknown or empty parameter; there are {', '.join(_PARAMETERS)}, "
            f"and the rest is {_FORM}"
        )
    return {name: unquote(value) for name, _, value in pairs}


def _number(text: str, least: int, rule: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 9 and int(text) >= least):
        raise StoreError(f"bad Redis URL: {rule}")
    return int(text)
