"""Lists and sizes as people read them, for every layer's messages."""

from __future__ import annotations

from collections.abc import Sequence


def some(names: Sequence[str], total: int | None = None, limit: int = 8) -> str:
    shown = names[:limit]
    rest = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest > 0 else "")


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{round(nbytes, 1):g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
