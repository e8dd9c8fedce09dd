"""The communicators' errors, by what the caller does next."""

from __future__ import annotations

from collections.abc import Sequence

from dlaunch.store.errors import DlaunchError

ALREADY_IN_A_CALL = (
    "this communicator is already in a call, on another thread or under this signal handler; "
    "give each thread a group of its own, and have a handler only set a flag"
)


class UsageError(DlaunchError, ValueError):
    """The call is wrong; repeating it will not help."""


class PeerRefused(UsageError):
    """This rank's call was sound, but a peer refused its own. The communicator still works."""


class CommunicationError(DlaunchError, RuntimeError):
    """The library or a peer failed; the communicator may be of no further use."""


class BootstrapTimeout(DlaunchError, TimeoutError):
    """A group did not form in time. `missing` holds the world ranks, or the endpoints, that were awaited."""

    def __init__(self, message: str, missing: Sequence[int] | Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)
