"""What a rank tells its peers before sending an array whose shape they cannot know.

A header has a fixed size and goes by the host engine: JSON of the array's spec, or of the reason why
there is no array. So one rank's bad argument raises on all of them, and leaves none waiting.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.arrays.staging import ArraySpec, Operand
from dlaunch.collectives.errors import CommunicationError, PeerRefused, UsageError

HEADER_BYTES = 256  # a shape of 64 dimensions fits


class PendingOperand:
    """An operand or the failure to make one, with the header that describes either."""

    def __init__(self, make: Callable[[], Operand]) -> None:
        self._outcome: Operand | UsageError
        try:
            self._outcome = make()
            self.header = encode(self._outcome.spec)
        except UsageError as fault:
            self._outcome = fault
            self.header = (b"!" + str(fault).encode(errors="replace"))[:HEADER_BYTES].ljust(HEADER_BYTES)

    def operand(self) -> Operand:
        """Call this once the peers have the header."""
        if isinstance(self._outcome, UsageError):
            raise self._outcome
        return self._outcome


@functools.lru_cache(maxsize=1024)
def encode(spec: ArraySpec) -> bytes:
    fields = [spec.library, spec.device, spec.dtype.name, spec.shape, spec.axis]
    return json.dumps(fields, separators=(",", ":")).encode().ljust(HEADER_BYTES)


@functools.lru_cache(maxsize=1024)
def as_buffer(header: bytes) -> Buffer:
    """A header as an engine takes it, for sending only."""
    return Buffer.over(header)


@functools.lru_cache(maxsize=1024)
def _decode(header: bytes) -> ArraySpec:
    library, device, dtype, shape, axis = json.loads(header)
    return ArraySpec(library, device, DTYPES[dtype], tuple(shape), axis)


def decode(header: bytes | bytearray, sender: int) -> ArraySpec:
    if header.startswith(b"!"):
        raise PeerRefused(f"on rank {sender}: {header[1:].decode(errors='replace').rstrip()}")
    try:
        return _decode(bytes(header))
    except (ValueError, KeyError, TypeError):
        raise CommunicationError(f"rank {sender} is in another call; all ranks must keep one order") from None


def decode_all(headers: bytearray) -> list[ArraySpec]:
    starts = range(0, len(headers), HEADER_BYTES)
    return [decode(headers[start : start + HEADER_BYTES], rank) for rank, start in enumerate(starts)]


def concatenation(own: ArraySpec, specs: Sequence[ArraySpec]) -> ArraySpec:
    """The spec of all ranks' arrays joined along their axis. Every rank raises, or none."""
    first = specs[0]
    for rank, spec in enumerate(specs):
        if spec is not first and _cross_section(spec) != _cross_section(first):
            raise UsageError(
                f"cannot concatenate: rank 0 has {first} and axis {first.axis}, rank {rank} has {spec} and "
                f"axis {spec.axis}; only the length along the axis may differ"
            )
    return own.with_length(sum([spec.length for spec in specs]))


def _cross_section(spec: ArraySpec) -> tuple[object, ...]:
    return spec.dtype, spec.axis, spec.with_length(0).shape, spec.device_kind
