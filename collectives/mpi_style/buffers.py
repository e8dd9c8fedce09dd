"""The buffer arguments of `MPICommunicator`, read as mpi4py reads them."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from dlaunch.collectives.arguments import integer
from dlaunch.collectives.arrays.buffer import DTYPES, HOST
from dlaunch.collectives.arrays.library import Array, library_of
from dlaunch.collectives.arrays.staging import Operand, Output, inspect
from dlaunch.collectives.errors import UsageError

if TYPE_CHECKING:
    from mpi4py import MPI

    from dlaunch.collectives.group import Group


def loaded_mpi() -> Any:
    """mpi4py's module, or None. Whoever passes one of its objects has imported it."""
    return sys.modules.get("mpi4py.MPI")


def is_in_place(source: object) -> bool:
    return source is None or source is getattr(loaded_mpi(), "IN_PLACE", None)


class Message:
    """`count` elements in the order of their memory.

    Those of a dtype that dlaunch knows are the flat `array`. Others have a `datatype`, and `array` is bytes.
    """

    def __init__(self, given: Any, *, written: bool = False, blocks: int = 1) -> None:
        """`given` is an array, any buffer, or a list with one. A count in that is of one of the `blocks`."""
        data, count, skipped, datatype = _fields(given)
        self.datatype: MPI.Datatype | None = None
        self.is_described = data is not given
        self._output: Output | None = None
        self._spare_bytes = 0  # beyond the last whole element
        array = _in_memory_order(_as_array(data))
        if isinstance(array, np.ndarray) and array.dtype.name not in DTYPES and not array.dtype.hasobject:
            if datatype is None:
                datatype = _datatype_for(array.dtype)
            if not array.flags.c_contiguous:
                raise UsageError(f"an array of {array.dtype} must be contiguous")
            array = array.reshape(-1).view(np.uint8)
        self._take(array, written)
        if datatype is not None:
            self._reinterpret(datatype)
        self._select(None if count is None else count * blocks, skipped)

    @property
    def element(self) -> str:
        if self.datatype is None:
            return self.dtype.name
        return self.datatype.Get_name() or f"a datatype of {self.datatype.size} bytes"

    @property
    def nbytes(self) -> int:
        return self.count * (self.dtype.itemsize if self.datatype is None else self.datatype.size)

    def for_mpi(self, count: int | None = None) -> list[Any]:
        datatype = _datatype_for(self.dtype.name) if self.datatype is None else self.datatype
        return [self._bytes(), self.count if count is None else count, datatype]

    def check_device(self, group: Group, result: Message) -> None:
        if self._device != result._device:
            raise UsageError(f"the source is on {self._device} but the destination on {result._device}")
        group.check_device(inspect(self.array)[2])

    def finish(self) -> None:
        if self._output:
            self._output.finish()

    def _take(self, array: Array, written: bool) -> None:
        if written:
            library, _, spec = inspect(array)
            self._output = Output(library, spec, array)
            if self._output.fault:
                raise self._output.fault
            buffer = self._output.buffer
        else:
            source = Operand(array)
            library, spec, buffer = source.library, source.spec, source.buffer
        self.array = library.reshape(buffer.owner, (buffer.count,))
        self.count, self.dtype, self._device = buffer.count, spec.dtype, spec.device

    def _bytes(self) -> Array:
        if self._device != HOST:
            raise UsageError(f"MPI's own datatypes and ops work on host memory only, not on {self._device}")
        return Operand(self.array).buffer.view().view(np.uint8)

    def _reinterpret(self, datatype: MPI.Datatype) -> None:
        if not datatype:
            raise UsageError("this MPI datatype is null, or has been freed")
        name, extent = "", max(datatype.extent, 1)
        if datatype.is_predefined:
            with suppress(TypeError):
                name = np.dtype(datatype.typestr).name
        if name == self.dtype.name:
            return
        memory = self._bytes()
        self.count, self._spare_bytes = divmod(len(memory), extent)
        if name in DTYPES:
            self.array, self.dtype = memory[: self.count * extent].view(name), DTYPES[name]
        else:
            self.array, self.datatype = memory, datatype

    def _select(self, count: int | None, skipped: int) -> None:
        if count is None and self._spare_bytes:
            raise UsageError(f"the buffer is no whole number of {self.element}; give a count")
        wanted = self.count - skipped if count is None else count
        if self.datatype is None:
            fits = skipped + wanted <= self.count
            if fits and wanted != self.count:
                self.array = self.array[skipped : skipped + wanted]
        else:
            extent, (first, span) = self.datatype.extent, self.datatype.Get_true_extent()
            self.array = self.array[skipped * extent :]
            fits = not wanted or (first >= 0 and (wanted - 1) * extent + first + span <= len(self.array))
        if not fits or min(wanted, skipped) < 0:
            raise UsageError(f"the buffer has no room for {wanted} of {self.element} from element {skipped}")
        self.count = wanted


def _fields(given: Any) -> tuple[Any, int | None, int, Any]:
    """The data, count, displacement and datatype."""
    if not isinstance(given, list | tuple):
        return given, None, 0, None
    if not 2 <= len(given) <= 4:
        raise UsageError(f"expected an array, or [array, count, datatype], not a list of {len(given)}")
    data, *rest = given
    datatype: Any = None
    if len(rest) > 1 or (rest and isinstance(rest[0], (str, getattr(loaded_mpi(), "Datatype", str)))):
        datatype = rest.pop()
    if len(rest) == 1 and isinstance(rest[0], list | tuple):
        rest = list(rest[0])
    count, skipped = [*rest, None, None][:2]
    if isinstance(datatype, str):
        datatype = _datatype_for(datatype)
    elif datatype is not None and not isinstance(datatype, getattr(loaded_mpi(), "Datatype", ())):
        raise UsageError(f"expected an MPI datatype at the end of the buffer's list, not {datatype!r}")
    return (
        _as_array(data),
        None if count is None else integer(count, "a buffer's count"),
        0 if skipped is None else integer(skipped, "a buffer's displacement"),
        datatype,
    )


def _datatype_for(dtype: str | np.dtype[Any]) -> MPI.Datatype:
    with suppress(AttributeError, TypeError, ValueError):
        datatype: MPI.Datatype = loaded_mpi().Datatype.fromcode(np.dtype(dtype).char)
        if datatype and datatype.extent == np.dtype(dtype).itemsize:
            return datatype
    raise UsageError(f"MPI has no datatype for {dtype}; convert the array, or pass [array, datatype]")


def _as_array(data: Any) -> Array:
    try:
        library_of(data)
    except UsageError:
        with suppress(TypeError, ValueError):
            return np.asarray(memoryview(data))
        with suppress(AttributeError, BufferError, RuntimeError):
            return np.from_dlpack(data)
        raise
    return data


def _in_memory_order(array: Array) -> Array:
    """A column-major array with its axes reversed. MPI takes no strided one; here those go row by row."""
    library = library_of(array)
    plain = library.plain(array)
    if isinstance(plain, np.ndarray):
        return plain.T if plain.flags.f_contiguous else plain
    if library.is_packed(plain):
        return array
    turned = plain
    for axis in range(len(plain.shape) - 1):
        turned = library.move_axis(turned, len(plain.shape) - 1, axis)
    is_view = library.is_packed(turned) and library.address(turned) == library.address(plain)
    return turned if is_view else array
