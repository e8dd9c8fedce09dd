"""What the relay needs of a store: any number of requests at once, over a fixed number of connections."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from dlaunch.store.errors import StoreError, StoreUnavailable
from dlaunch.store.relay.call import OnReply
from dlaunch.store.tcp.protocol import Code


class Request:
    """As in the TCP protocol, but it waits either not at all or until it is withdrawn.

    A barrier's fields are its name and size, and its `ranks` are apart.
    """

    __slots__ = ("as_of", "code", "fields", "on_reply", "ranks", "waits")

    def __init__(
        self,
        code: int,
        fields: Sequence[bytes],
        on_reply: OnReply,
        *,
        waits: bool = False,
        ranks: Collection[int] = (),
    ) -> None:
        self.code, self.fields, self.on_reply, self.waits = code, fields, on_reply, waits
        self.ranks = ranks  # those that have not left, once it is submitted
        self.as_of = 0.0  # by our monotonic clock: the store gave the reply no earlier than this


class Link(ABC):
    """It lives on the relay's event loop, and never replies from within a call.

    Requests reach the store in order, and changes take effect once. They outlast the store's outages.
    """

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def withdraw(self, request: Request, ranks: Collection[int] = ()) -> None:
        """A wait for keys, which then may or may not get a reply; or these ranks from a barrier.

        Unless the barrier opens first, that gets LEFT, which is the last reply if no rank remains.
        """

    @abstractmethod
    def call_roll(self, request: Request) -> None:
        """Every relay that waits at this barrier gets CALLED."""

    def expect_flush(self) -> None:
        """Requests leave together in the loop's next turn. A caller that will `flush` saves that turn."""
        return

    def flush(self) -> None:
        return

    @abstractmethod
    def close(self) -> None: ...


def refusal(error: StoreError) -> tuple[int, Sequence[bytes]]:
    text = str(error).encode(errors="replace")
    if isinstance(error, StoreUnavailable):
        return Code.UNAVAILABLE, (error.reason.encode(), text)
    return Code.ERROR, (text,)
