"""One connection to Redis: our socket and our errors around redis-py's login and protocol."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import redis

from dlaunch.store.address import RedisSettings, StoreAddress
from dlaunch.store.connection import Connection, NoAnswer
from dlaunch.store.errors import StoreDenied, StoreError, StoreUnavailable

Argument = bytes | str | int

NAMESPACE = b"dlaunch:"
_INDEX = NAMESPACE + b"index"
_SCRIPT = Path(__file__).with_name("operations.lua").read_bytes()
_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
# The server is busy or failing over, and has not run the command.
_TRANSIENT = ("BUSY ", "MASTERDOWN", "Link with MASTER", "read only replica", "NOREPLICAS", "UNBLOCKED")


def tls_context(settings: RedisSettings) -> ssl.SSLContext:
    reading = settings.ca_file
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.certificate_file:
            reading = " with ".join(filter(None, (settings.certificate_file, settings.key_file)))
            # The empty password keeps OpenSSL from asking for one on the terminal.
            context.load_cert_chain(settings.certificate_file, settings.key_file, password="")
    except OSError as error:
        raise StoreError(
            f"cannot load {reading} for TLS ({error.strerror}); it must be an unencrypted PEM file"
        ) from None
    return context


class Full(StoreError):
    """Redis is at its maxmemory."""


class _GivenSocketConnection(redis.Connection):
    """redis-py's connection, over a socket that we have opened."""

    given: socket.socket | None = None

    def _connect(self) -> socket.socket:
        given, self.given = self.given, None
        if given is None:
            raise OSError(errno.ENOTCONN, "not connected")
        return given


class RedisConnection(Connection):
    """Its session, by which Redis tells a repeated change from a new one, outlasts its sockets."""

    RIGHTS = "~dlaunch:* +@read +@write +@scripting +time +select"

    def __init__(
        self,
        address: StoreAddress,
        settings: RedisSettings,
        tls: ssl.SSLContext | None,
        closed: threading.Event,
    ) -> None:
        super().__init__(address, closed)
        self._settings, self._tls = settings, tls
        self._session = NAMESPACE + b"session:" + os.urandom(16).hex().encode()
        self._tries = 0
        make: Callable[..., Any] = (
            _GivenSocketConnection  # redis-py's annotations differ between its versions
        )
        login = {"username": settings.user or None, "password": settings.password or None}
        self._client = make(address.host, address.port, db=settings.database, protocol=2, **login)

    def open(self, timeout: float) -> None:
        store = f"the store at {self._address}"
        connection = self.dial(timeout, refusal_is_final=False)
        connection.settimeout(timeout)
        try:
            if self._tls:
                host = self._address.host.partition("%")[0]
                self.socket = self._tls.wrap_socket(
                    connection, server_hostname=host, do_handshake_on_connect=False
                )
                self.socket.do_handshake()
            self._client.given = self.socket
            with self._translating(timeout):
                self._client.connect()
            self._greet(timeout)
        except ssl.SSLCertVerificationError as error:
            raise StoreDenied(
                f"the certificate of {store} is not trusted ({error.verify_message}); use a host name "
                "that it lists, and name its authority with ?ssl_ca_certs=FILE"
            ) from None
        except OSError as error:
            detail = error.strerror or "no answer"
            if "ALERT" in detail or "WRONG_VERSION" in detail:
                raise StoreDenied(
                    f"{store} and this client cannot agree on TLS ({detail}); check that the port speaks "
                    "TLS, and if it asks for a certificate add ?ssl_certfile=FILE&ssl_keyfile=FILE"
                ) from None
            hint = "does not speak TLS (redis://)" if self._tls else "speaks only TLS (rediss://)"
            raise StoreUnavailable(
                f"{store} accepts connections but does not serve them ({detail}): "
                f"it is not ready, is not Redis, or {hint}",
                "unreachable" if isinstance(error, NoAnswer | TimeoutError) else "dropped",
            ) from None

    def call(self, commands: Sequence[Sequence[Argument]], timeout: float) -> Any:
        """Send the commands together, and return the last one's reply."""
        with self._translating(timeout):
            return self._call(commands, timeout)[-1]

    def run(self, operation: str, lifetime: int, arguments: Sequence[Argument], timeout: float) -> Any:
        """Run one of operations.lua. `lifetime` is in seconds."""
        script_arguments = (1, _INDEX, operation, lifetime * 1000, *arguments)
        with self._translating(timeout):
            try:
                return self._call([("EVALSHA", _DIGEST, *script_arguments)], timeout)[0]
            except redis.exceptions.NoScriptError:
                return self._call([("EVAL", _SCRIPT, *script_arguments)], timeout)[0]

    def change(self, operation: str, lifetime: int, arguments: Sequence[Argument], timeout: float) -> Any:
        """As `run`, but with effect at most once for each `sequence`."""
        self._tries += 1
        request_id = (self._session, self.sequence, self._tries)
        return self.run(operation, lifetime, (*request_id, *arguments), timeout)

    def close(self) -> None:
        if self.socket:
            self._client.disconnect()  # which leaves a parent process's connection working
        super().close()

    def _greet(self, timeout: float) -> None:
        self.run("hello", 0, (), timeout)

    def _call(self, commands: Sequence[Sequence[Argument]], timeout: float) -> list[Any]:
        self._send(self._client.pack_commands(commands), timeout)
        return [self._read(timeout) for _ in commands]

    def _send(self, pieces: Sequence[bytes], timeout: float) -> None:
        """The socket has that timeout already."""
        self._client.send_packed_command(pieces)

    def _read(self, timeout: float) -> Any:
        """The socket has that timeout already."""
        return self._client.read_response()

    @contextlib.contextmanager
    def _translating(self, timeout: float) -> Iterator[None]:
        """What is worth another try becomes an `OSError`, and the rest a `StoreError`."""
        if self.socket is None:
            raise OSError(errno.ENOTCONN, "not connected")
        self.socket.settimeout(timeout)
        deadline = time.monotonic() + timeout
        try:
            yield
        except redis.TimeoutError as error:
            if time.monotonic() >= deadline:
                raise NoAnswer(errno.ETIMEDOUT, "no answer") from None
            cause: BaseException = error
            while cause.__context__ and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause from None  # the kernel's, or that of the script's own alarm handler
        except redis.RedisError as error:
            raise self._translate(error) from None

    def _translate(self, error: redis.RedisError) -> Exception:
        store, kinds = f"the store at {self._address}", redis.exceptions
        # An unknown command is quoted with its arguments, which may be the password.
        text = str(error).partition(", with args")[0].partition(" script: ")[0].rstrip(".")
        if refusal := self._explain_refusal(error, text):
            return refusal
        if isinstance(error, kinds.InvalidResponse):
            return StoreDenied(f"what listens at {self._address} is not Redis; check the scheme and the port")
        if text.startswith("DENIED"):
            return StoreDenied(f"{store} is in protected mode, and serves only its own host; set a password")
        if isinstance(error, kinds.ConnectionError) or any(mark in text for mark in _TRANSIENT):
            return OSError(errno.ECONNRESET, text)
        if "maxmemory" in text:
            return Full(f"{store} is full; delete keys that are no longer needed, or raise maxmemory")
        if "DB index" in text:
            return StoreError(f"{store} has no database {self._settings.database}; choose a lower number")
        return StoreError(f"{store} answered: {text}. dlaunch needs Redis 6.2 or later, not in cluster mode")

    def _explain_refusal(self, error: Exception, text: str) -> Exception | None:
        store = f"the store at {self._address}"
        if self._is_refused_login(error, text):
            if not self._settings.password:
                return StoreDenied(f"{store} asks for a password; write redis://[USER]:PASSWORD@HOST")
            if "without any password" in text:
                return StoreDenied(f"{store} has no password, but the URL gives one; check the address")
            return StoreDenied(f"{store} refused the user or the password; in a URL, a % is written %25")
        if self._lacks_rights(error, text):
            return StoreDenied(f"{store} does not let this user do its work ({text}); grant it {self.RIGHTS}")
        if text.lower().startswith(("unknown command 'evalsha'", "unknown command `evalsha`")):
            return StoreError(
                f"{store} runs no scripts. If it is a Sentinel, write redis+sentinel://HOST:PORT/MASTER_NAME"
            )
        return None

    @staticmethod
    def _is_refused_login(error: Exception, text: str) -> bool:
        return isinstance(error, redis.exceptions.AuthenticationError) or "AUTH" in text

    @staticmethod
    def _lacks_rights(error: Exception, text: str) -> bool:
        is_named = isinstance(error, redis.exceptions.NoPermissionError)
        return is_named or "user executing" in text or "ACL" in text
