"""Visibility masks, read as CUDA reads CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import re
from collections.abc import Sequence


def apply(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """The places in `uuids` of the devices that the mask shows, in its order.

    An entry is an index, or a UUID or a prefix of just one. The list ends before an entry that names no
    device, or is of another form than the first. Naming a device twice hides them all.
    """
    if mask is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in mask.split(",")]
    by_uuid = entries[0].startswith("GPU-")
    shown: list[int] = []
    for entry in entries:
        place = unique_match(entry, uuids) if by_uuid else _index(entry, len(uuids))
        if place is None:
            break
        if place in shown:
            return []
        shown.append(place)
    return shown


def unique_match(prefix: str, uuids: Sequence[str]) -> int | None:
    matches = [place for place, uuid in enumerate(uuids) if uuid.lower().startswith(prefix.lower())]
    return matches[0] if len(matches) == 1 and prefix.partition("-")[2] else None


def _index(entry: str, count: int) -> int | None:
    digits = re.match(r"\+?[0-9]{1,9}", entry)  # as strtoul, which passes over what follows the number
    return int(digits[0]) if digits and int(digits[0]) < count else None
