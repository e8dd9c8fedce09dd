"""A fast check of each step's gradients, which spares the usual ones a full inspection.

It may flag a good gradient, but passes only one that fits the plan and that a bucket can take as is.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

from numpy import ndarray

from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import ArraySpec
from dlaunch.collectives.engines.shm import capacity

FastCheck = Callable[[Sequence[Array]], Sequence[int]]  # gives the indices of those that need the inspection


def fast_check_for(specs: Sequence[ArraySpec], models: Sequence[Array]) -> FastCheck:
    """`models` are plain arrays of these specs. None of them is kept."""
    libraries = {spec.library for spec in specs}
    if libraries == {"numpy"}:
        return _numpy_check(models)
    if libraries == {"torch"}:
        return _torch_check(models)
    if libraries == {"paddle"}:
        return _paddle_check(models)
    return lambda arrays: range(len(arrays))


def _numpy_check(models: Sequence[Array]) -> FastCheck:
    indices = range(len(models))
    shapes = [model.shape for model in models]
    dtypes = [model.dtype if model.dtype.isnative else model.dtype.newbyteorder() for model in models]
    if not capacity.extension_problem():
        from dlaunch.collectives.engines.shm.native import find_mismatches

        return partial(find_mismatches, ndarray, shapes, dtypes)
    return lambda arrays: [
        index
        for index, array, shape, dtype in zip(indices, arrays, shapes, dtypes, strict=True)
        if type(array) is not ndarray
        or array.shape != shape
        or (array.dtype is not dtype and array.dtype != dtype)
        or not array.flags.carray  # packed and writable
    ]


def _torch_check(models: Sequence[Array]) -> FastCheck:
    torch = sys.modules["torch"]
    plain, strided = (torch.Tensor, torch.nn.Parameter), torch.strided
    traits = [
        (index, model.shape, model.dtype, model.device, model.is_complex())
        for index, model in enumerate(models)
    ]
    return lambda arrays: [
        index
        for array, (index, shape, dtype, device, is_complex) in zip(arrays, traits, strict=True)
        if type(array) not in plain
        or array.layout is not strided
        or array.is_nested
        or array.shape != shape
        or array.dtype is not dtype
        or array.device != device
        or not (array.is_contiguous() or all(array.stride()))  # channels-last passes; a broadcast does not
        or array.is_neg()
        or (is_complex and array.is_conj())
    ]


def _paddle_check(models: Sequence[Array]) -> FastCheck:
    tensor = sys.modules["paddle"].Tensor
    traits = [(index, model.shape, model.dtype, model.place) for index, model in enumerate(models)]
    return lambda arrays: [
        index
        for array, (index, shape, dtype, place) in zip(arrays, traits, strict=True)
        if not isinstance(array, tensor)
        or not array.is_dense()
        or array.is_dist()
        or array.shape != shape
        or array.dtype != dtype
        or not array.place._equals(place)
        or not array.is_contiguous()
    ]
