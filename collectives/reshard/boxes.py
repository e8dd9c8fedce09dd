"""Rectangular parts of an array, in the whole array's coordinates."""

from __future__ import annotations

import math

Span = tuple[int, int]  # start and stop
Box = tuple[Span, ...]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box | None) -> int:
    return 0 if box is None else math.prod(shape_of(box))


def part_of(span: Span, index: int, parts: int) -> Span:
    """As numpy.array_split divides: the first `length % parts` get one more."""
    least, extra = divmod(span[1] - span[0], parts)
    start = span[0] + index * least + min(index, extra)
    return start, start + least + (index < extra)


def overlap(one: Box, other: Box) -> Box:
    """For boxes that do overlap."""
    return tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))


def contains(outer: Box, inner: Box) -> bool:
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner, strict=True))


def index_in(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(b[0] - a[0], b[1] - a[0]) for a, b in zip(outer, inner, strict=True))


def offset_in(outer: Box, inner: Box) -> int | None:
    """Where `inner` starts in the packed memory of `outer`, or None if it is not one run there."""
    first = last = 0
    for (origin, end), (start, stop) in zip(outer, inner, strict=True):
        first = first * (end - origin) + start - origin
        last = last * (end - origin) + stop - 1 - origin
    return first if last - first + 1 == volume(inner) else None


def lie_in_order(outer: Box, boxes: list[Box | None]) -> bool:
    """Whether these boxes, one after another, are just the packed memory of `outer`."""
    offset = 0
    for box in boxes:
        if box is not None and volume(box):
            if offset_in(outer, box) != offset:
                return False
            offset += volume(box)
    return offset == volume(outer)
