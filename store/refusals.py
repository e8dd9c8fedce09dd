"""Refusals that every backend words alike."""

from __future__ import annotations

from dlaunch.store.errors import StoreError


def not_a_counter(key: bytes, value: bytes) -> StoreError:
    return StoreError(f"cannot add to {_quoted(key)}: it holds {value[:24]!r}, which is not an integer")


def overflow(key: bytes) -> StoreError:
    return StoreError(f"cannot add to {_quoted(key)}: the sum does not fit in 64 bits")


def other_size(barrier: bytes, rank: int, size: int, agreed: int) -> StoreError:
    return StoreError(f"barrier {_quoted(barrier)}: rank {rank} gives the size {size}, others {agreed}")


def rank_twice(barrier: bytes, rank: int) -> StoreError:
    return StoreError(f"barrier {_quoted(barrier)}: two callers claim to be rank {rank}")


def foreign_cursor(cursor: str) -> StoreError:
    return StoreError(f"{cursor!r} is not a cursor that this store gave out")


def _quoted(key: bytes) -> str:
    return repr(key.decode(errors="replace"))
