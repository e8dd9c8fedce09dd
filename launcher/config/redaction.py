"""Recognises secrets in URLs, arguments and variables, so that they are neither shown nor stored."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable

MASK = "***"
# Every launch imports these, and few use them, so they are not compiled here.
_LOGIN = r"(?<=://).*@"
_WORD = r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd?|credentials?|auth(?:orization)?|sig(?:nature)?)"
_NAME = rf"(?i:{_WORD})(?![a-z])(?!(?<=[A-Z])[A-Z])"
_BARE_LOGIN = r"[^\s/:]+:[^\s/]+@"
_ASSIGNMENT = rf"(?is)({_WORD}(?![a-z])[\w-]*[\"']?[=:\s]).*"
_RANDOM = r"[\w-]*(?:(?=[A-Za-z]*\d)[A-Za-z0-9]{16}|[A-Za-z]{28}|[0-9a-f]{4}-[0-9a-f]{12})[\w-]*"
_SHORTEST_SECRET = 6


def masked(text: str) -> str:
    """Without the login of a URL."""
    return re.sub(_LOGIN, f"{MASK}@", text)


def names_secret(name: str) -> bool:
    """HF_TOKEN, --api-key and apiKey do; --max-tokens and TOKENIZERS_PARALLELISM do not."""
    return re.search(_NAME, name) is not None


def without_secrets(text: str, known: Iterable[str]) -> str:
    """For text whose meaning is unknown. What merely looks like a key can still be told from another."""
    for secret in known:
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
    text = re.sub(_ASSIGNMENT, rf"\1{MASK}", re.sub(_BARE_LOGIN, f"{MASK}@", masked(text)))
    return re.sub(_RANDOM, lambda found: checksum(found[0]), text)


def checksum(text: str) -> str:
    """Too short to confirm a guess."""
    return f"<{zlib.crc32(text.encode(errors='replace')) & 0xFFFF:04x}>"
