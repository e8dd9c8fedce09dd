"""Work on buffers in device memory, done on the current stream by the library whose arrays own them."""

from __future__ import annotations

import math

from dlaunch.collectives.arrays.buffer import Buffer
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, library_of


def current_stream(buffer: Buffer) -> int:
    return library_of(buffer.owner).stream(buffer.owner)


def scratch(model: Buffer, count: int) -> Buffer:
    """It may be dropped while work on it is queued: the frameworks reuse memory in the stream's order."""
    library = library_of(model.owner)
    array = library.empty((count,), model.dtype, library.device(model.owner))
    return Buffer(library.address(array), count, model.dtype, array)


def copy_on_device(send: Buffer | None, recv: Buffer | None) -> None:
    if send is None or recv is None or not send.count or send.address == recv.address:
        return
    source, target = library_of(send.owner), library_of(recv.owner)
    values = _elements(source, send)
    target.copy(values if source is target else target.borrowed(values), _elements(target, recv))


def folded(rows: Buffer, count: int, op: str) -> Buffer:
    """The reduction of the `count` equal parts of a whole scratch buffer."""
    if not rows.count:
        return rows
    library, length = library_of(rows.owner), rows.count // count
    array = library.fold(library.reshape(rows.owner, (count, length)), op)
    return Buffer(library.address(array), length, rows.dtype, array)


def _elements(library: ArrayLibrary, buffer: Buffer) -> Array:
    owner: Array = buffer.owner
    start = (buffer.address - library.address(owner)) // buffer.dtype.itemsize
    return library.reshape(owner, (math.prod(owner.shape),))[start : start + buffer.count]
