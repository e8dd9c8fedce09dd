"""The names that ranks publish. They are in the store, so all of an attempt's worlds and nodes share them."""

from __future__ import annotations

import hashlib
import os
import threading

from dlaunch.collectives.pmi.dynamic import NameRequest
from dlaunch.store import Store, StoreTimeout
from dlaunch.store.retry import persist

_STAMP = 8  # bytes before the port, by which a repeated write knows itself from another's


def serve(store: Store, request: NameRequest, cancelled: threading.Event) -> str | None:
    """None for a failure; after a lookup, the port. `store` is the attempt's part. It blocks."""
    key = f"names/{hashlib.sha256(os.fsencode(request.service)).hexdigest()}"  # a key's length is limited
    if request.action == "publish":
        entry = os.urandom(_STAMP) + os.fsencode(request.port)
        return "" if persist(lambda: store.compare_set(key, None, entry), cancelled) == entry else None
    if request.action == "unpublish":
        return "" if persist(lambda: store.delete(key), cancelled) else None
    try:
        return os.fsdecode(persist(lambda: store.get(key, timeout=0), cancelled)[_STAMP:])
    except StoreTimeout:
        return None
