"""The collectives on arrays of any library, shape and layout, built on an engine's flat primitives."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy import ndarray

from dlaunch.collectives.announcement import (
    FRAME_BYTES,
    Offer,
    concatenation,
    decode,
    decode_all,
    encode,
    framed,
)
from dlaunch.collectives.arguments import member
from dlaunch.collectives.arrays.buffer import BYTE, DTYPES, HOST, Buffer
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, library_named, library_of
from dlaunch.collectives.arrays.staging import Form, Operand, Result
from dlaunch.collectives.calls import Channel, Handle, collective, point_to_point
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines.engine import Engine, check_op
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.progress import progress

A = TypeVar("A")


class Operations(Channel):
    """Every rank makes the same calls in the same order. Inputs stay unchanged unless passed as `out`."""

    _devices: DeviceEngines | None = None  # None over a foreign MPI communicator

    def __init__(self, host: Engine, checked_as: int | None = None) -> None:
        super().__init__(host, checked_as)
        self._try_all_reduce = host.try_all_reduce if self._checked_as is None else no_short_cut
        self.rank = host.rank
        self.size = host.size
        self._announced: dict[int, Form] = {}  # by sender: a message that `recv` has not taken yet
        self._frames = bytearray(FRAME_BYTES * self.size)  # where a collective's announcements arrive
        self._frames_buffer = Buffer.over(self._frames)
        self._first_frame = self._frames_buffer.split([FRAME_BYTES])[0]

    @overload
    def all_reduce(
        self, x: A, op: str = ..., *, out: A | None = ..., async_op: Literal[False] = ...
    ) -> A: ...

    @overload
    def all_reduce(self, x: A, op: str = ..., *, out: A | None = ..., async_op: Literal[True]) -> Handle: ...

    def all_reduce(self, x: Array, op: str = "sum", *, out: Array = None, async_op: bool = False) -> Any:
        """Combine all ranks' arrays by sum, prod, min, max or avg. `async_op` returns a handle at once."""
        # The hot path. It repeats what `_run` does, since each Python call shows beside a small all-reduce.
        if type(x) is ndarray and type(op) is str and not async_op and not self._unusable:
            result = np.empty(x.shape, x.dtype) if out is None else out
            progress.entered += 1
            progress.current = "all_reduce"
            try:
                if type(result) is ndarray and self._try_all_reduce(x, result, op):
                    return result
            except self._host.errors as error:
                raise self._failure("all_reduce", error) from None
            finally:
                progress.current = None
            progress.entered -= 1
            del result
        elif (
            (out is x or out is None)
            and not async_op
            and (done := self._try_on_device(x, op, out)) is not None
        ):
            return done
        return self._all_reduce(x, op, out, async_op)

    def _try_on_device(self, x: Array, op: str, out: Array) -> Array | None:
        """The same short cut for device memory, where the host's work limits small all-reduces."""
        devices = self._devices
        if not devices or not devices.whole or self._unusable or self._checked_as is not None:
            return None
        library = library_of(x)
        seen = library.glance(x)
        if seen is None or seen[3] != devices.pinned or type(op) is not str:
            return None
        send, count, dtype, device, stream = seen
        result = library.empty(x.shape, DTYPES[dtype], device) if out is None else out
        recv = library.address(result) if out is None else send
        progress.entered += 1
        progress.current = "all_reduce"
        try:
            if not devices.whole.try_queue_all_reduce(send, recv, count, dtype, op, stream):
                progress.entered -= 1
                return None
        finally:
            progress.current = None
        if out is not None:
            library.note_written(out)
        return result

    @collective
    def _all_reduce(self, x: Array, op: str, out: Array, async_op: bool) -> Any:
        source = self._operand(x)
        check_op(op, source.form.dtype)
        engine = self._engine(source.form)
        result = Result(source.library, source.form, out, source, in_place=True)
        if async_op:
            return Handle(self, engine.start_all_reduce(source.buffer, result.buffer, op), result)
        engine.all_reduce(source.buffer, result.buffer, op)
        return result.finish()

    @collective
    def reduce(self, x: Array, op: str = "sum", root: int = 0, *, out: Array = None) -> Array | None:
        """As all_reduce, but only `root` gets the result; the others get None."""
        root = member(root, "root", self.size)
        source = self._operand(x)
        check_op(op, source.form.dtype)
        result = (
            Result(source.library, source.form, out, source, in_place=True) if self.rank == root else None
        )
        self._engine(source.form).reduce(source.buffer, result.buffer if result else None, op, root)
        return result.finish() if result else None

    @collective
    def reduce_scatter(self, x: Array, op: str = "sum", axis: int = 0, *, out: Array = None) -> Array:
        """This rank's piece of the reduced array, divided as numpy.array_split does."""
        source = self._operand(x, axis)
        check_op(op, source.form.dtype)
        pieces = source.form.divided(self.size)
        result = Result(source.library, pieces[self.rank], out, source)
        self._engine(source.form).reduce_scatter(source.buffer, result.buffer, op, _counts(pieces))
        return result.finish()

    @collective
    def all_gather(self, x: Array, axis: int = 0, *, out: Array = None) -> Array:
        """All ranks' arrays, concatenated along `axis`, where their lengths may differ."""
        return self._all_gather(Offer(partial(self._operand, x, axis, scalar_as_row=True)), out)[0]

    def _all_gather(self, offer: Offer, out: Array = None) -> tuple[Array, list[Form]]:
        source, forms = self._announce_to_all(offer)
        result = Result(source.library, concatenation(source.form, forms), out, source)
        self._engine(source.form).all_gather(source.buffer, result.buffer, _counts(forms))
        return result.finish(), forms

    @collective
    def gather(self, x: Array, axis: int = 0, root: int = 0) -> Array | None:
        """As all_gather, but only `root` gets the result; the others get None."""
        root = member(root, "root", self.size)
        source, forms = self._announce_to_all(Offer(partial(self._operand, x, axis, scalar_as_row=True)))
        whole = concatenation(source.form, forms)
        result = Result(source.library, whole, None, source) if self.rank == root else None
        pieces = result.buffer.split(_counts(forms)) if result else []
        self._engine(source.form).exchange({root: source.buffer}, dict(enumerate(pieces)))
        return result.finish() if result else None

    @collective
    def broadcast(self, x: Array, root: int = 0, *, out: Array = None) -> Array:
        """The root's array. Off the root, `x` may be None, and only chooses the result's array type."""
        root = member(root, "root", self.size)
        return self._broadcast(Offer(partial(self._operand, x)) if self.rank == root else None, root, x, out)

    def _broadcast(self, offer: Offer | None, root: int, like: Array = None, out: Array = None) -> Array:
        source, form = self._announce_from(root, offer)
        result = (
            Result(source.library, form, out, source, in_place=True) if source else _arrival(form, like, out)
        )
        self._engine(form).broadcast(source.buffer if source else None, result.buffer, root)
        return result.finish()

    @collective
    def scatter(self, x: Array, axis: int = 0, root: int = 0) -> Array:
        """This rank's piece of the root's array, as numpy.array_split cuts. `x` is as for broadcast."""
        root = member(root, "root", self.size)
        offer = Offer(partial(self._operand, x, axis)) if self.rank == root else None
        source, form = self._announce_from(root, offer)
        pieces = form.divided(self.size)
        own = pieces[self.rank]
        result = Result(source.library, own, None, source) if source else _arrival(own, x)
        sends = source.buffer.split(_counts(pieces)) if source else []
        self._engine(form).exchange(dict(enumerate(sends)), {root: result.buffer})
        return result.finish()

    @collective
    def all_to_all(self, xs: Sequence[Array]) -> list[Array]:
        """Send `xs[r]` to rank r, and return the array from each rank. Shapes may differ."""
        sources: list[Operand] = []

        def stage() -> Operand:
            if not isinstance(xs, list | tuple) or len(xs) != self.size:
                given = len(xs) if isinstance(xs, list | tuple) else f"a {type(xs).__name__}"
                raise UsageError(
                    f"all_to_all takes a list of {self.size} arrays, one for each rank, not {given}"
                )
            operands = [self._operand(x) for x in xs]
            _check_one_place([operand.form for operand in operands])
            sources.extend(operands)
            return sources[0]

        offer = Offer(stage)
        told = [encode(source.form) for source in sources] or [offer.frame] * self.size
        heard = bytearray(FRAME_BYTES * self.size)
        sends, recvs = (
            Buffer.over(data).split([FRAME_BYTES] * self.size) for data in (b"".join(told), heard)
        )
        self._host.exchange(dict(enumerate(sends)), dict(enumerate(recvs)))
        own, forms = offer.operand().form, decode_all(heard)
        _check_one_place(forms)
        engine = self._engine(own)
        results = [
            Result(source.library, self._localised(form), None, source)
            for source, form in zip(sources, forms, strict=True)
        ]
        engine.exchange(
            {peer: source.buffer for peer, source in enumerate(sources)},
            {peer: result.buffer for peer, result in enumerate(results)},
        )
        return [result.finish() for result in results]

    @point_to_point
    def send(self, x: Array, dst: int) -> None:
        """Send to one rank. It may block until that rank calls `recv`."""
        dst = self._peer(dst, "dst")
        source = self._operand(x)
        self._host.send(framed(encode(source.form)), dst)
        engine, peer = self._line_to(dst, source.form)
        engine.send(source.buffer, peer)

    @point_to_point
    def recv(self, src: int, out: Array = None) -> Array:
        """The next array that `src` sent. If `out` does not fit, the message stays for the next call."""
        src = self._peer(src, "src")
        if src not in self._announced:
            frame = bytearray(FRAME_BYTES)
            self._host.recv(Buffer.over(frame), src)
            self._announced[src] = self._localised(decode(frame, src))
        result = _arrival(self._announced[src], None, out)
        if result.fault:
            raise result.fault
        engine, peer = self._line_to(src, self._announced.pop(src))
        engine.recv(result.buffer, peer)
        return result.finish()

    @collective
    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._host.barrier()

    @collective
    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """A copy of the root's picklable object."""
        root = member(root, "root", self.size)
        return pickle.loads(
            self._broadcast(Offer(partial(_pickled, obj)) if self.rank == root else None, root)
        )

    @collective
    def all_gather_object(self, obj: Any) -> list[Any]:
        """Copies of every rank's picklable object, in rank order."""
        return self._all_gather_object(obj)

    def _all_gather_object(self, obj: Any) -> list[Any]:
        data, forms = self._all_gather(Offer(partial(_pickled, obj)))
        return [
            pickle.loads(piece.data) for piece in np.split(data, np.cumsum(_counts(forms[:-1]), dtype=int))
        ]

    def _engine(self, form: Form) -> Engine:
        return self._host if form.device == HOST else self._devices_for(form).for_all()

    def _line_to(self, peer: int, form: Form) -> tuple[Engine, int]:
        return (self._host, peer) if form.device == HOST else self._devices_for(form).for_pair(peer)

    def _localised(self, form: Form) -> Form:
        return form if form.device == HOST else self._devices_for(form).localised(form)

    def _devices_for(self, form: Form) -> DeviceEngines:
        if self._devices is None:
            raise UsageError(
                f"this array is on {form.device}, and mpi4py's communicator works on host memory only; "
                "wrap dlaunch.init() instead"
            )
        return self._devices

    def _operand(self, x: Array, axis: int | None = None, *, scalar_as_row: bool = False) -> Operand:
        operand = Operand(x, axis, scalar_as_row=scalar_as_row)
        if operand.form.device != HOST:  # refuse it now, before the peers are told to expect it
            self._devices_for(operand.form).check(operand.form)
        return operand

    def _peer(self, value: int, name: str) -> int:
        peer = member(value, name, self.size)
        if peer == self.rank:
            raise UsageError(f"{name} is this rank itself ({peer}), which would wait for ever")
        return peer

    def _announce_to_all(self, offer: Offer) -> tuple[Operand, list[Form]]:
        self._host.all_gather(framed(offer.frame), self._frames_buffer, [FRAME_BYTES] * self.size)
        return offer.operand(), decode_all(self._frames)

    def _announce_from(self, root: int, offer: Offer | None) -> tuple[Operand | None, Form]:
        if offer:
            frame = framed(offer.frame)
            self._host.broadcast(frame, frame, root)
            source = offer.operand()
            return source, source.form
        self._host.broadcast(None, self._first_frame, root)
        return None, self._localised(decode(self._frames[:FRAME_BYTES], root))


def no_short_cut(x: Array, out: Array, op: str) -> bool:
    return False


def _counts(forms: Sequence[Form]) -> list[int]:
    return [form.elements for form in forms]


def _check_one_place(forms: Sequence[Form]) -> None:
    if len(kinds := {form.device_kind for form in forms}) > 1:
        raise UsageError(
            f"all_to_all takes arrays on one kind of device, not on {' and '.join(sorted(kinds))}"
        )


def _arrival(form: Form, like: Array, out: Array = None) -> Result:
    """Room for a peer's array, of the array type of `out` or `like` if there is one, else of the peer's."""
    try:
        return Result(_first_library(out, like) or library_named(form.library), form, out)
    except UsageError as fault:
        # This rank cannot hold such an array. It still takes the bytes, so that the sender goes on.
        name = "numpy" if form.device == HOST else form.library
        result = Result(
            library_named(name), Form(name, form.device, BYTE, (form.elements * form.dtype.itemsize,))
        )
        result.fault = fault
        return result


def _first_library(*models: Array) -> ArrayLibrary | None:
    for model in models:
        if model is not None:
            with suppress(UsageError):
                return library_of(model)
    return None


def _pickled(obj: object) -> Operand:
    try:
        return Operand(np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8))
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise UsageError(f"cannot pickle this {type(obj).__name__}: {error}") from error
