"""From the caller's arrays to flat buffers, and back."""

from __future__ import annotations

import math
from typing import NamedTuple

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.buffer import Buffer, DType
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, Shape, library_of
from dlaunch.collectives.errors import UsageError


class ArraySpec(NamedTuple):
    """All about an array but its values. In a buffer, `axis` comes first, so pieces along it are flat."""

    library: str
    device: str
    dtype: DType
    shape: Shape
    axis: int = 0

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def device_kind(self) -> str:
        """Without the index, which differs between ranks."""
        return self.device.partition(":")[0]

    def with_length(self, length: int) -> ArraySpec:
        library, device, dtype, shape, axis = self  # several times as fast as _replace
        return ArraySpec(library, device, dtype, (*shape[:axis], length, *shape[axis + 1 :]), axis)

    def along(self, axis: int, *, scalar_as_row: bool = False) -> ArraySpec:
        """With the caller's axis, checked and counted from the front."""
        shape = self.shape or ((1,) if scalar_as_row else ())
        axis = integer(axis, "axis")
        if not -len(shape) <= axis < len(shape):
            raise UsageError(f"axis {axis} is out of range for an array of shape {self.shape}")
        if axis == self.axis and self.shape:
            return self
        return ArraySpec(self.library, self.device, self.dtype, shape, axis % len(shape))

    def divided(self, parts: int) -> list[ArraySpec]:
        """As numpy.array_split divides: the first `length % parts` get one more."""
        least, extra = divmod(self.length, parts)
        return [self.with_length(least + 1)] * extra + [self.with_length(least)] * (parts - extra)

    def __str__(self) -> str:
        return f"{self.dtype.name} of shape {self.shape} on {self.device}"


def inspect(array: Array) -> tuple[ArrayLibrary, Array, ArraySpec]:
    library = library_of(array)
    plain = library.plain(array)
    return (
        library,
        plain,
        ArraySpec(library.name, library.device(plain), library.dtype(plain), tuple(plain.shape)),
    )


def _buffer(library: ArrayLibrary, packed: Array, spec: ArraySpec) -> Buffer:
    return Buffer(library.address(packed), spec.elements, spec.dtype, packed)


class Operand:
    """An input. It is copied only if its memory is not packed with `axis` first."""

    def __init__(self, array: Array, axis: int | None = None, *, scalar_as_row: bool = False) -> None:
        self.library, self.array, self.spec = inspect(array)
        moved = self.array
        if axis is not None:
            self.spec = self.spec.along(axis, scalar_as_row=scalar_as_row)
            if self.spec.axis and self.spec.elements:
                moved = self.library.move_axis(moved, self.spec.axis, 0)
        self.buffer = _buffer(self.library, self.library.packed(moved), self.spec)


class Output:
    """An output. The engine writes straight into `out` where that is safe, else into a new array.

    An unfit `out` is reported by `finish`, after the collective, so that no other rank is left waiting.
    `source` may share memory with `buffer` only under `in_place`, and then shares all of it.
    """

    def __init__(
        self,
        library: ArrayLibrary,
        spec: ArraySpec,
        out: Array | None = None,
        source: Operand | None = None,
        *,
        in_place: bool = False,
    ) -> None:
        self.fault: UsageError | None = None
        self._library, self._spec, self._source, self._out = library, spec, source, out
        self._moved = spec.axis != 0 and spec.elements > 0
        if out is not None:
            try:
                self._library, self._plain_out = _fit(out, spec)
            except UsageError as fault:
                self.fault = fault
            else:
                if not self._moved and self._library.is_packed(self._plain_out):
                    self._array = self._plain_out
                    self.buffer = _buffer(self._library, self._array, spec)
                    if source is None or not self.buffer.overlaps(source.buffer):
                        return
                    if in_place and self.buffer.address == source.buffer.address:
                        return
        shape = spec.shape
        if self._moved:
            shape = (spec.length, *shape[: spec.axis], *shape[spec.axis + 1 :])
        self._array = self._library.empty(shape, spec.dtype, spec.device)
        self.buffer = _buffer(self._library, self._array, spec)

    def finish(self) -> Array:
        if self.fault:
            raise self.fault
        library, array = self._library, self._array
        if self._moved:
            array = library.move_axis(array, 0, self._spec.axis)
        if self._out is None:
            if self._moved:
                array = library.packed(array)
            return library.styled_like(array, self._source.array) if self._source else array
        if array is not self._plain_out:
            library.copy(array, self._plain_out)
        library.mark_written(self._plain_out)
        return self._out


def _fit(out: Array, spec: ArraySpec) -> tuple[ArrayLibrary, Array]:
    try:
        library, plain, actual = inspect(out)
    except UsageError as error:
        raise UsageError(f"out: {error}") from None
    if (actual.device, actual.dtype, actual.shape) != (spec.device, spec.dtype, spec.shape):
        raise UsageError(f"out must be {spec}, but is {actual}")
    if not library.is_writable(plain):
        raise UsageError("out is read-only, or a broadcast view; pass a writable array")
    return library, plain
