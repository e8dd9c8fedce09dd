"""The collectives on arrays of any library, shape and layout, built on an engine's flat primitives."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy import ndarray

from dlaunch.collectives.arguments import member
from dlaunch.collectives.arrays.buffer import BYTE, DTYPES, HOST, Buffer
from dlaunch.collectives.arrays.library import Array, ArrayLibrary, library_named, library_of
from dlaunch.collectives.arrays.staging import ArraySpec, Operand, Output
from dlaunch.collectives.calls import collective, harmless, point_to_point
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import check_op
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group, Handle
from dlaunch.collectives.header import (
    HEADER_BYTES,
    PendingOperand,
    as_buffer,
    concatenation,
    decode,
    decode_all,
    encode,
)
from dlaunch.collectives.progress import progress

A = TypeVar("A")


class Operations:
    """Every rank makes the same calls in the same order. Inputs stay unchanged unless passed as `out`."""

    def __init__(self, group: Group) -> None:
        self._group, self._host = group, group.host
        self.rank, self.size = group.rank, group.size
        self._incoming: dict[int, ArraySpec] = {}  # by sender: a message that `recv` has not taken yet
        self._headers = bytearray(HEADER_BYTES * self.size)  # where a collective's headers arrive
        self._headers_buffer = Buffer.over(self._headers)
        self._first_header = self._headers_buffer.split([HEADER_BYTES])[0]

    @overload
    def all_reduce(
        self, x: A, op: str = ..., *, out: A | None = ..., async_op: Literal[False] = ...
    ) -> A: ...

    @overload
    def all_reduce(self, x: A, op: str = ..., *, out: A | None = ..., async_op: Literal[True]) -> Handle: ...

    def all_reduce(self, x: Array, op: str = "sum", *, out: Array = None, async_op: bool = False) -> Any:
        """Combine all ranks' arrays by sum, prod, min, max or avg. `async_op` returns a handle at once."""
        # The hot path. It repeats `Group.run`, since each Python call shows beside a small all-reduce.
        try:
            if type(x) is ndarray and type(op) is str and not async_op:
                result = np.empty(x.shape, x.dtype) if out is None else out
                progress.entered += 1
                progress.current = "all_reduce"
                try:
                    if type(result) is ndarray and self._group.try_all_reduce(x, result, op):
                        return result
                except BaseException as error:
                    self._group.fail("all_reduce", error)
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
            return self._all_reduce(x, op, out, async_op=async_op)
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    def _try_on_device(self, x: Array, op: str, out: Array) -> Array | None:
        """The same fast path for device memory, where the host's work limits small all-reduces."""
        group, devices = self._group, self._group.devices
        if not devices or not devices.whole or group.unusable or group.aborted or group.checked:
            return None
        try:
            library = library_of(x)
        except UsageError:
            return None
        seen = library.describe_fast(x)
        if seen is None or seen[3] != devices.pinned or type(op) is not str:
            return None
        send, count, dtype, device, stream = seen
        result = library.empty(x.shape, DTYPES[dtype], device) if out is None else out
        recv = library.address(result) if out is None else send
        progress.entered += 1
        progress.current = "all_reduce"
        assert group.mpi
        queued = False
        try:
            group.mpi.device_calls += 1  # first, since a library's call may block
            queued = devices.whole.try_queue_all_reduce(send, recv, count, dtype, op, stream)
        finally:
            progress.current = None
            group.mpi.device_calls -= not queued
        if not queued:
            progress.entered -= 1
            return None
        if out is not None:
            library.mark_written(out)
        return result

    @collective
    def _all_reduce(self, x: Array, op: str, out: Array, async_op: bool) -> Any:
        source = self._operand(x)
        check_op(op, source.spec.dtype)
        result = Output(source.library, source.spec, out, source, in_place=True)
        engine = self._group.engine_for(source.spec)
        if async_op:
            return Handle(self, engine.start_all_reduce(source.buffer, result.buffer, op), result)
        engine.all_reduce(source.buffer, result.buffer, op)
        return result.finish()

    @collective
    def reduce(self, x: Array, op: str = "sum", root: int = 0, *, out: Array = None) -> Array | None:
        """As all_reduce, but only `root` gets the result; the others get None."""
        root = member(root, "root", self.size)
        source = self._operand(x)
        check_op(op, source.spec.dtype)
        result = (
            Output(source.library, source.spec, out, source, in_place=True) if self.rank == root else None
        )
        self._group.engine_for(source.spec).reduce(source.buffer, result.buffer if result else None, op, root)
        return result.finish() if result else None

    @collective
    def reduce_scatter(self, x: Array, op: str = "sum", axis: int = 0, *, out: Array = None) -> Array:
        """This rank's piece of the reduced array, divided as numpy.array_split does."""
        source = self._operand(x, axis)
        check_op(op, source.spec.dtype)
        pieces = source.spec.divided(self.size)
        result = Output(source.library, pieces[self.rank], out, source)
        self._group.engine_for(source.spec).reduce_scatter(source.buffer, result.buffer, op, _counts(pieces))
        return result.finish()

    @collective
    def all_gather(self, x: Array, axis: int = 0, *, out: Array = None) -> Array:
        """All ranks' arrays, concatenated along `axis`, where their lengths may differ."""
        return self._all_gather(partial(self._operand, x, axis, scalar_as_row=True), out)[0]

    def _all_gather(self, make: Callable[[], Operand], out: Array = None) -> tuple[Array, list[ArraySpec]]:
        source, specs = self._all_gather_headers(make)
        result = Output(source.library, concatenation(source.spec, specs), out, source)
        self._group.engine_for(source.spec).all_gather(source.buffer, result.buffer, _counts(specs))
        return result.finish(), specs

    @collective
    def gather(self, x: Array, axis: int = 0, root: int = 0) -> Array | None:
        """As all_gather, but only `root` gets the result; the others get None."""
        root = member(root, "root", self.size)
        source, specs = self._all_gather_headers(partial(self._operand, x, axis, scalar_as_row=True))
        # No transfer here has a root to compare. Pieces sent to the wrong one would reach its next call.
        checking.compare(self._host, f"gather(root={root})")
        whole = concatenation(source.spec, specs)
        result = Output(source.library, whole, None, source) if self.rank == root else None
        pieces = result.buffer.split(_counts(specs)) if result else []
        self._group.engine_for(source.spec).exchange({root: source.buffer}, dict(enumerate(pieces)))
        return result.finish() if result else None

    @collective
    def broadcast(self, x: Array, root: int = 0, *, out: Array = None) -> Array:
        """The root's array. Off the root, `x` may be None, and only chooses the result's array type."""
        root = member(root, "root", self.size)
        return self._broadcast(partial(self._operand, x), root, x, out)

    def _broadcast(
        self, make: Callable[[], Operand], root: int, like: Array = None, out: Array = None
    ) -> Array:
        source, spec = self._broadcast_header(make, root)
        if source:
            result = Output(source.library, spec, out, source, in_place=True)
        else:
            result = _output_for(spec, like, out)
        self._group.engine_for(spec).broadcast(source.buffer if source else None, result.buffer, root)
        return result.finish()

    @collective
    def scatter(self, x: Array, axis: int = 0, root: int = 0) -> Array:
        """This rank's piece of the root's array, as numpy.array_split cuts. `x` is as for broadcast."""
        root = member(root, "root", self.size)
        source, spec = self._broadcast_header(partial(self._operand, x, axis), root)
        pieces = spec.divided(self.size)
        own = pieces[self.rank]
        result = Output(source.library, own, None, source) if source else _output_for(own, x)
        sends = source.buffer.split(_counts(pieces)) if source else []
        self._group.engine_for(spec).exchange(dict(enumerate(sends)), {root: result.buffer})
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
            _check_one_device_kind([operand.spec for operand in operands])
            sources.extend(operands)
            return sources[0]

        pending = PendingOperand(stage)
        sent = [encode(source.spec) for source in sources] or [pending.header] * self.size
        received = bytearray(HEADER_BYTES * self.size)
        sends, recvs = (
            Buffer.over(data).split([HEADER_BYTES] * self.size) for data in (b"".join(sent), received)
        )
        self._group.transfer().exchange(dict(enumerate(sends)), dict(enumerate(recvs)))
        own, specs = pending.operand().spec, decode_all(received)
        _check_one_device_kind(specs)
        engine = self._group.engine_for(own)
        results = [
            _output_for(self._group.localised(spec), source.array, source=source)
            for source, spec in zip(sources, specs, strict=True)
        ]
        engine.exchange(
            {peer: source.buffer for peer, source in enumerate(sources)},
            {peer: result.buffer for peer, result in enumerate(results)},
        )
        return [result.finish() for result in results]

    @point_to_point
    def send(self, x: Array, dst: int) -> None:
        """Send to one rank. It may block until that rank calls `recv`, which raises too if `x` is refused."""
        dst = self._peer(dst, "dst")
        pending = PendingOperand(partial(self._operand, x))
        self._host.send(as_buffer(pending.header), dst)
        source = pending.operand()
        engine, peer = self._group.engine_to(dst, source.spec)
        engine.send(source.buffer, peer)

    @point_to_point
    def recv(self, src: int, out: Array = None) -> Array:
        """The next array that `src` sent. If `out` does not fit, the message stays for the next call."""
        src = self._peer(src, "src")
        if src not in self._incoming:
            with harmless():
                self._host.await_message(src)
            header = bytearray(HEADER_BYTES)
            self._host.recv(Buffer.over(header), src)
            self._incoming[src] = self._group.localised(decode(header, src))
        result = _output_for(self._incoming[src], None, out)
        if result.fault:
            raise result.fault
        engine, peer = self._group.engine_to(src, self._incoming.pop(src))
        engine.recv(result.buffer, peer)
        return result.finish()

    @collective
    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._group.transfer().barrier()

    @collective
    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """A copy of the root's picklable object."""
        root = member(root, "root", self.size)
        data = self._broadcast(partial(_pickled, obj), root)
        with harmless():
            return pickle.loads(data)

    @collective
    def all_gather_object(self, obj: Any) -> list[Any]:
        """Copies of every rank's picklable object, in rank order."""
        pickles = self._all_gather_pickles(obj)
        with harmless():
            return [pickle.loads(data) for data in pickles]

    def _all_gather_pickles(self, obj: Any) -> list[memoryview]:
        data, specs = self._all_gather(partial(_pickled, obj))
        return [piece.data for piece in np.split(data, np.cumsum(_counts(specs[:-1]), dtype=int))]

    def _operand(self, x: Array, axis: int | None = None, *, scalar_as_row: bool = False) -> Operand:
        operand = Operand(x, axis, scalar_as_row=scalar_as_row)
        if operand.spec.device != HOST:  # refuse it now, before the peers are told to expect it
            self._group.check_device(operand.spec)
        return operand

    def _peer(self, value: int, name: str) -> int:
        peer = member(value, name, self.size)
        if peer == self.rank:
            raise UsageError(f"{name} is this rank itself ({peer}), which would wait for ever")
        return peer

    def _all_gather_headers(self, make: Callable[[], Operand]) -> tuple[Operand, list[ArraySpec]]:
        pending = PendingOperand(make)
        host = self._group.transfer()
        host.all_gather(as_buffer(pending.header), self._headers_buffer, [HEADER_BYTES] * self.size)
        return pending.operand(), decode_all(self._headers)

    def _broadcast_header(self, make: Callable[[], Operand], root: int) -> tuple[Operand | None, ArraySpec]:
        if self.rank == root:
            pending = PendingOperand(make)
            header = as_buffer(pending.header)
            self._group.transfer().broadcast(header, header, root)
            source = pending.operand()
            return source, source.spec
        self._group.transfer().broadcast(None, self._first_header, root)
        return None, self._group.localised(decode(self._headers[:HEADER_BYTES], root))


def _counts(specs: Sequence[ArraySpec]) -> list[int]:
    return [spec.elements for spec in specs]


def _check_one_device_kind(specs: Sequence[ArraySpec]) -> None:
    if len(kinds := {spec.device_kind for spec in specs}) > 1:
        raise UsageError(
            f"all_to_all takes arrays on one kind of device, not on {' and '.join(sorted(kinds))}"
        )


def _output_for(spec: ArraySpec, like: Array, out: Array = None, source: Operand | None = None) -> Output:
    """Memory for a peer's array, of the array type of `out` or `like` if there is one, else of the peer's."""
    try:
        return Output(_first_library(out, like) or library_named(spec.library), spec, out, source)
    except UsageError as fault:
        # This rank cannot hold such an array. It still takes the bytes, so that the sender goes on.
        name = "numpy" if spec.device == HOST else spec.library
        result = Output(
            library_named(name), ArraySpec(name, spec.device, BYTE, (spec.elements * spec.dtype.itemsize,))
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
