"""What a rank tells its peers before sending an array whose shape they cannot know.

An announcement is a fixed-size frame on the host engine: JSON of the array's form, or of the reason why
there is no array. So one rank's bad argument raises on all of them, and leaves none waiting.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.arrays.staging import Form, Operand
from dlaunch.collectives.errors import CommunicationError, UsageError

FRAME_BYTES = 256  # a shape of 64 dimensions fits


class Offer:
    """An operand or the failure to make one, with the frame that announces either."""

    def __init__(self, make: Callable[[], Operand]) -> None:
        self._outcome: Operand | UsageError
        try:
            self._outcome = make()
            self.frame = encode(self._outcome.form)
        except UsageError as fault:
            self._outcome = fault
            self.frame = (b"!" + str(fault).encode(errors="replace"))[:FRAME_BYTES].ljust(FRAME_BYTES)

    def operand(self) -> Operand:
        """Call this once the peers have the frame."""
        if isinstance(self._outcome, UsageError):
            raise self._outcome
        return self._outcome


@functools.lru_cache(maxsize=1024)
def encode(form: Form) -> bytes:
    fields = [form.library, form.device, form.dtype.name, form.shape, form.axis]
    return json.dumps(fields, separators=(",", ":")).encode().ljust(FRAME_BYTES)


@functools.lru_cache(maxsize=1024)
def framed(frame: bytes) -> Buffer:
    """A frame as an engine takes it, for sending only."""
    return Buffer.over(frame)


@functools.lru_cache(maxsize=1024)
def _decode(frame: bytes) -> Form:
    library, device, dtype, shape, axis = json.loads(frame)
    return Form(library, device, DTYPES[dtype], tuple(shape), axis)


def decode(frame: bytes | bytearray, sender: int) -> Form:
    if frame.startswith(b"!"):
        raise UsageError(f"on rank {sender}: {frame[1:].decode(errors='replace').rstrip()}")
    try:
        return _decode(bytes(frame))
    except (ValueError, KeyError, TypeError):
        raise CommunicationError(f"rank {sender} is in another call; all ranks must keep one order") from None


def decode_all(frames: bytearray) -> list[Form]:
    starts = range(0, len(frames), FRAME_BYTES)
    return [decode(frames[start : start + FRAME_BYTES], rank) for rank, start in enumerate(starts)]


def concatenation(own: Form, forms: Sequence[Form]) -> Form:
    """The form of all ranks' arrays joined along their axis. Every rank raises, or none."""
    first = forms[0]
    for rank, form in enumerate(forms):
        if form is not first and _cross_section(form) != _cross_section(first):
            raise UsageError(
                f"cannot concatenate: rank 0 has {first} and axis {first.axis}, rank {rank} has {form} and "
                f"axis {form.axis}; only the length along the axis may differ"
            )
    return own.with_length(sum([form.length for form in forms]))


def _cross_section(form: Form) -> tuple[object, ...]:
    return form.dtype, form.axis, form.with_length(0).shape, form.device_kind
