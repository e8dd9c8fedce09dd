"""On a store that is open to anyone, a node obeys only those who can read its record.

The key never enters the store. A request carries a signature, which is good for one use.
"""

from __future__ import annotations

import hmac

_GUARDED = ("stop", "stacks")
REFUSAL = (
    "it runs without a token, so anyone could be asking, and a node obeys only those who can read its "
    "record. Run this on the node, as the job's user; or start jobs with the same DLAUNCH_TOKEN on every node"
)


def sign(key: str, kind: str, reply_to: str) -> str:
    return hmac.new(key.encode(), f"{kind} {reply_to}".encode(errors="replace"), "sha256").hexdigest()


class RequestVerifier:
    """Without a key it admits all: the store has then checked the asker, or the user wants it open."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._used: set[str] = set()

    def admits(self, kind: str, reply_to: str, proof: str) -> bool:
        if not self._key or kind not in _GUARDED:
            return True
        expected = sign(self._key, kind, reply_to)
        if proof in self._used or not hmac.compare_digest(proof.encode(errors="replace"), expected.encode()):
            return False
        self._used.add(proof)
        return True
