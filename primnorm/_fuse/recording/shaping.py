"""Records views, copies, concatenations and assignments."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from primnorm._args.coerce import NOTHING
from primnorm._fuse.views import basic_key, can_reshape, indexing, reshaping, transposing
from primnorm._fusion.array_types import ArrayType, Shape, dense_type
from primnorm._fusion.promotion import BOOL, is_supported
from primnorm._fusion.tracing import Handler, Op, Proxy, Role, Unfused, conversion_op, remembered
from primnorm._plan import tuning


def _shape_of(a: Any) -> Any:
    """An array without memory, on which NumPy works out a new shape, and checks the arguments."""
    return np.empty(a.shape, NOTHING)


def get_item(tracer: Any, a: Any, key: Any) -> Any:
    parsed = basic_key(key, a.shape)
    is_whole = parsed == tuple(map(range, a.shape))
    return tracer.view(a, None if is_whole else (indexing, parsed))


def _permuting(function: Callable[..., Any]) -> Handler:
    def permute(tracer: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
        axes = function(np.empty(range(a.ndim), NOTHING), *args, **kwargs).shape
        return tracer.view(a, (transposing, axes))

    return permute


def _reshaping(function: Callable[..., Any]) -> Handler:
    def handler(tracer: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("order", "C") != "C" or "copy" in kwargs or (args and type(args[-1]) is str):
            raise Unfused("order= or copy=")
        return reshaped(tracer, a, function(_shape_of(a), *args, **kwargs).shape)

    return handler


def reshaped(tracer: Any, a: Any, shape: Shape) -> Any:
    a = tracer.lazy(a)
    if not a._type.size or (a._is_scalar and not shape):
        raise Unfused("a reshape of an empty array or a scalar")
    return tracer.view(a if can_reshape(a._type, shape) else copy(tracer, a), (reshaping, shape))


transpose, reshape = _permuting(np.ndarray.transpose), _reshaping(np.ndarray.reshape)


def ravel(tracer: Any, a: Any) -> Any:
    is_dense = a._type.strides == dense_type(a.dtype, a.shape).strides
    return reshaped(tracer, a if is_dense else copy(tracer, a), (a.size,))


def flatten(tracer: Any, a: Any) -> Any:
    return reshaped(tracer, copy(tracer, a), (a.size,))


def _flip(tracer: Any, m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    steps = (-1 if each in axes else 1 for each in range(m.ndim))
    return get_item(tracer, m, tuple(slice(None, None, step) for step in steps))


def _splitting(function: Callable[..., Any]) -> Handler:
    def split(tracer: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
        if isinstance(cuts, int | np.integer):
            parts = function(np.empty(ary.shape[axis], NOTHING), cuts)
            cuts = list(itertools.accumulate(map(len, parts)))[:-1]
        ranges = itertools.pairwise([0, *map(operator.index, cuts), None])
        return [get_item(tracer, ary, (*[slice(None)] * axis, slice(*each))) for each in ranges]

    return split


def _new(tracer: Any, like: Any, values: Any, dtype: Any, order: Any, shape: Any = None) -> Any:
    """An array of these values, which are broadcast."""
    kind, dtype = like._type, like.dtype if dtype is None else np.dtype(dtype)
    if not (kind.is_fusable and is_supported(dtype)):
        raise Unfused(f"an array of {dtype} and shape {kind.shape}")
    if order not in ("C", "K") or shape is not None:
        raise Unfused("order= or shape=")
    if order == "K" and not all(s or n == 1 for s, n in zip(kind.strides, kind.shape, strict=True)):
        raise Unfused("the order of a broadcast array")
    op = conversion_op(kind.with_dtype(dtype) if order == "K" else dense_type(dtype, kind.shape))
    result = tracer.record(op, values)
    result._is_scalar = False
    return result


def astype(tracer: Any, a: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    if not copy and np.dtype(dtype) == a.dtype:
        if order != "K":
            raise Unfused("order=")
        return a
    result = _new(tracer, a, a, np.dtype(dtype), order)
    result._is_scalar = a._is_scalar
    return result


def copy(tracer: Any, a: Any, order: str = "C") -> Any:
    return astype(tracer, a, a.dtype, order)


def _as_element(value: Any, dtype: Any) -> Any:
    """What is assigned. NumPy converts a number by other rules than an array."""
    if isinstance(value, Proxy) and not value._is_scalar:
        return value
    if (
        isinstance(value, Proxy)
        and not np.can_cast(value._type.dtype, dtype)
        and dtype.kind in "iu"
    ):
        raise Unfused("a scalar that may not fit")
    if isinstance(value, Proxy) or type(value) is np.ndarray:
        return value
    if not isinstance(value, int | float | np.generic):
        raise Unfused(f"assigning a {type(value).__name__}")
    element = np.empty(1, dtype)
    element[0] = value
    return element[0]


def _full_like(
    tracer: Any, a: Any, fill_value: Any, dtype: Any = None, order: str = "K", shape: Any = None
) -> Any:
    if not isinstance(fill_value, int | float):
        raise Unfused(f"filling with a {type(fill_value).__name__}")
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    return _new(tracer, a, _as_element(fill_value, dtype), dtype, order, shape)


def _filling(value: int) -> Handler:
    return lambda tracer, a, *args, **kwargs: _full_like(tracer, a, value, *args, **kwargs)


def set_item(tracer: Any, a: Any, key: Any, value: Any) -> None:
    if a._is_scalar:
        raise TypeError
    value = _as_element(value, a.dtype)
    if not (isinstance(key, np.ndarray) and key.dtype == BOOL):
        tracer.write(get_item(tracer, a, key), value)
        return
    if value.shape or not key.shape or key.shape != a.shape[: key.ndim]:
        raise Unfused("assigning an array by a mask")
    mask = reshaped(tracer, key, key.shape + (1,) * (a.ndim - key.ndim))
    tracer.write(a, tracer.apply("where", mask, tracer.astype(value, a.dtype), a))


def fill(tracer: Any, a: Any, value: Any) -> None:
    if not isinstance(value, int | float):
        raise Unfused(f"filling with a {type(value).__name__}")
    set_item(tracer, a, ..., value)


@remembered
def _concatenation(axis: int, *pieces: ArrayType) -> Op:
    first, dtype = pieces[0], np.result_type(*(each.dtype for each in pieces))
    others = {each.shape[:axis] + each.shape[axis + 1 :] for each in pieces}
    if len(others) > 1 or len({len(each.shape) for each in pieces}) > 1:
        raise ValueError
    if len(pieces) > tuning.MOST_PIECES or not all(each.is_fusable for each in pieces):
        raise Unfused("many pieces, or one that is empty or of another dtype")
    if len({each.order for each in pieces}) > 1:
        raise Unfused("pieces in different orders")
    length = sum(each.shape[axis] for each in pieces)
    shape = *first.shape[:axis], length, *first.shape[axis + 1 :]
    return Op(Role.CONCATENATE, "concatenate", dense_type(dtype, shape, first.order), axis)


def _concatenate(tracer: Any, arrays: Any, axis: int = 0) -> Any:
    if type(arrays) not in (list, tuple):
        raise Unfused(f"pieces in a {type(arrays).__name__}")
    pieces = list(map(tracer.lazy, arrays))
    axis = normalize_axis_index(axis, pieces[0].ndim)
    return tracer.record(_concatenation(axis, *(each._type for each in pieces)), *pieces)


def _stack(tracer: Any, arrays: Any, axis: int = 0) -> Any:
    if type(arrays) not in (list, tuple) or len({np.shape(each) for each in arrays}) > 1:
        raise ValueError
    shape = np.expand_dims(_shape_of(tracer.lazy(arrays[0])), operator.index(axis)).shape
    return _concatenate(tracer, [reshaped(tracer, each, shape) for each in arrays], axis)


FUNCTIONS: dict[Any, Handler] = {
    **{each: _permuting(each) for each in (np.transpose, np.swapaxes, np.moveaxis)},
    **{each: _reshaping(each) for each in (np.reshape, np.squeeze, np.expand_dims)},
    **{each: _splitting(each) for each in (np.split, np.array_split)},
    np.ravel: ravel,
    np.flip: _flip,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.astype: lambda tracer, x, dtype, copy=True: astype(tracer, x, dtype, copy=copy),
    np.copy: lambda tracer, a, order="K": _new(tracer, a, a, None, order),
    np.zeros_like: _filling(0),
    np.ones_like: _filling(1),
    np.full_like: _full_like,
    np.shape: lambda _, a: a.shape,
    np.ndim: lambda _, a: a.ndim,
    np.size: lambda _, a: a.size,
    np.result_type: lambda _, *kinds: np.result_type(
        *(each._type.dtype if isinstance(each, Proxy) else each for each in kinds)
    ),
}
