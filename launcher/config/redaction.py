"""Recognises secrets in URLs, arguments and variables, so that they are neither shown nor stored."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Sequence

MASK = "***"
# Every launch imports these, and few use them, so they are not compiled here.
_LOGIN = r"(?<=://).*@"
_PASSWORD_PARAMETER = r"([?&]\w*password=)\S*[^\s'\":;,]"
_WORD = r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd?|credentials?|auth(?:orization)?|sig(?:nature)?)"
_NAME = rf"(?i:{_WORD})(?![a-z])(?!(?<=[A-Z])[A-Z])"
_BARE_LOGIN = r"[^\s/:]+:[^\s/]+@"
_ASSIGNMENT = rf"(?is)({_WORD}(?![a-z])[\w-]*[\"']?[=:\s]).*"
_RANDOM = r"[\w-]*(?:(?=[A-Za-z]*\d)[A-Za-z0-9]{16}|[A-Za-z]{28}|[0-9a-f]{4}-[0-9a-f]{12})[\w-]*"
_FLAG = r"--no[-_]|--pass-local-rank$"  # takes no value, whatever its name says
_SHORTEST_SECRET = 6
LONGEST_SEARCHED = 640  # the search for secrets takes quadratic time
_LONGEST_WORD, _LONGEST_COMMAND = 320, 4096


def masked(text: str) -> str:
    """Without the login of a URL, or a password in its query and what follows that."""
    return re.sub(_LOGIN, f"{MASK}@", re.sub(_PASSWORD_PARAMETER, rf"\1{MASK}", text))


def names_secret(name: str) -> bool:
    """HF_TOKEN, --api-key and apiKey do; --max-tokens and TOKENIZERS_PARALLELISM do not."""
    return re.search(_NAME, name) is not None


def holds_secret(variable: str) -> bool:
    from dlaunch.launcher.config.host_variables import is_host_specific  # it compiles a pattern

    return names_secret(variable) and not is_host_specific(variable)


def masked_command(words: Sequence[str], env: Iterable[tuple[str, str]], token: str) -> list[str]:
    """A command line, cut short if it is long."""
    known = [token, *(value for name, value in (*os.environ.items(), *env) if holds_secret(name))]
    shown: list[str] = []
    room, awaits_secret = _LONGEST_COMMAND, False
    for word in words:
        if room < 0:
            return [*shown, "..."]
        name, equals, _ = word[:LONGEST_SEARCHED].partition("=")
        is_secret = re.fullmatch(r"[-+~\w.]+", name) is not None and names_secret(name)
        if awaits_secret and not word.startswith("--"):
            text, is_secret = MASK, False
        elif is_secret and equals:
            text = f"{name}={MASK}"
        else:
            text = without_secrets(word[:LONGEST_SEARCHED], known)
        awaits_secret = is_secret and not equals and (name.startswith("-") or name.isupper())
        awaits_secret &= re.match(_FLAG, name) is None
        shown.append(text if max(len(text), len(word)) <= _LONGEST_WORD else f"{text[:_LONGEST_WORD]}...")
        room -= len(shown[-1]) + 3
    return shown


def without_secrets(text: str, known: Iterable[str]) -> str:
    """For text whose meaning is unknown. What merely looks like a key can still be told from another."""
    for secret in known:
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
    text = re.sub(_ASSIGNMENT, rf"\1{MASK}", re.sub(_BARE_LOGIN, f"{MASK}@", masked(text)))
    return re.sub(_RANDOM, lambda found: checksum(found[0]), text)


def checksum(text: str) -> str:
    """Too short to confirm a guess."""
    return f"<{zlib.crc32(text.encode(errors='replace')) & 0xFFFF:04x}>"
