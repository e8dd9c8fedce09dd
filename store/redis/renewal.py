"""Keeps alive, for as long as a client is open, the keys that it may still need."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from dlaunch.store.errors import StoreError

if TYPE_CHECKING:
    from dlaunch.store.redis.backend import RedisBackend

# So seven renewals in a row may fail.
RENEWALS_PER_LIFETIME = 8
# For the first renewal, since the keys may be old already, and after one that failed.
_SOON = 5.0


def start_renewing(backend: RedisBackend, lifetime: float, closed: threading.Event) -> threading.Thread:
    arguments = (weakref.ref(backend), lifetime / RENEWALS_PER_LIFETIME, closed)
    thread = threading.Thread(target=_renew, args=arguments, name="dlaunch-renewal", daemon=True)
    thread.start()
    return thread


def _renew(reference: weakref.ref[RedisBackend], interval: float, closed: threading.Event) -> None:
    pause = soon = min(_SOON, interval)
    while not closed.wait(pause) and (backend := reference()):
        try:
            backend.renew(interval / 2)
            pause = interval
        except StoreError:  # whoever uses the store is told by their own requests
            pause = soon
        del backend  # a store that was dropped without `close` can be collected
