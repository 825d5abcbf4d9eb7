"""Records NumPy's reductions, as sums, minima and maxima of formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from primnorm._fuse.recording.shaping import get_item
from primnorm._fusion.array_types import ArrayType, array_type, dense_type
from primnorm._fusion.promotion import BOOL, FLOAT32, FLOAT64, INT32, INT64, Dtype, is_float
from primnorm._fusion.tracing import Handler, Op, Role, Unfused, remembered, written
from primnorm._plan import tuning

_COMBINING = {"sum": "add", "min": "minimum", "max": "maximum"}
_NO_POSITION = np.int32(np.iinfo(np.int32).max)


@remembered
def _fold_op(name: str, axes: tuple[int, ...], dtype: Dtype, kind: ArrayType) -> Op:
    """Its result keeps the axes, with one element."""
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(kind.shape))
    return Op(Role.FOLD, name, dense_type(dtype, shape, kind.order), axes)


@remembered
def _position_op(axes: tuple[int, ...], kind: ArrayType) -> Op:
    """Of each element among those of its cell, in C order."""
    shape = tuple(n if axis in axes else 1 for axis, n in enumerate(kind.shape))
    steps = dense_type(BOOL, shape).strides
    return Op(Role.POSITION, "position", array_type(INT32, shape, steps))


class _Cells(NamedTuple):
    """The sets of elements that one reduction takes together."""

    tracer: Any
    axes: tuple[int, ...]
    length: int  # elements in each

    def fold(self, name: str, a: Any, dtype: Dtype | None = None) -> Any:
        tracer, dtype = self.tracer, dtype or a.dtype
        if self.axes != (a._type.innermost,) or self.length > tuning.MOST_COLOURS:
            return tracer.record(_fold_op(name, self.axes, dtype, a._type), a)
        # A pixel's colours would not fill a vector, so each is an operand of its own.
        outer = (slice(None),) * self.axes[0]
        colours = (get_item(tracer, a, (*outer, slice(n, n + 1))) for n in range(self.length))
        inner = FLOAT32 if is_float(a.dtype) and a.itemsize <= 4 else dtype
        combine = functools.partial(tracer.apply, _COMBINING[name])
        return tracer.astype(
            functools.reduce(combine, (tracer.astype(c, inner) for c in colours)), dtype
        )

    def total(self, a: Any) -> Any:
        return self.fold("sum", a if is_float(a.dtype) else self.tracer.astype(a, FLOAT64), FLOAT64)

    def present(self, a: Any, skips_nan: bool) -> tuple[Any, Any]:
        """The elements with 0 for those that are skipped; and how many are not."""
        if not (skips_nan and is_float(a.dtype)):
            return a, self.length
        is_number = self.tracer.apply("equal", a, a)
        return self.tracer.apply("where", is_number, a, 0), self.fold("sum", is_number, INT64)


def _reduction(compute: Callable[..., Any], *parameters: str) -> Handler:
    """`parameters` are those of NumPy's function that may follow `axis` without their names."""

    def handler(tracer: Any, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        options |= zip(parameters[: len(args)], args, strict=True)
        out, keepdims = options.pop("out", None), options.pop("keepdims", False)
        a, out = tracer.lazy(a), out[0] if type(out) is tuple else out
        if not (a._type.is_fusable and a.ndim) or type(keepdims) is not bool:
            raise Unfused(f"an array of {a.dtype} and shape {a.shape}")
        if type(axis) is list or type(axis) is bool:
            raise TypeError
        axes = tuple(sorted(range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)))
        result = compute(_Cells(tracer, axes, math.prod(a.shape[n] for n in axes)), a, **options)
        shape = tuple(n for each, n in enumerate(result.shape) if keepdims or each not in axes)
        if out is not None and (out.dtype != result.dtype or out.shape != shape):
            raise Unfused("an out of another dtype or shape")
        return written(tracer, out, result if keepdims else tracer.squeezed(result, shape))

    return handler


def _with_dtype(cells: _Cells, a: Any, dtype: Any) -> Any:
    if dtype is None or np.dtype(dtype) == a.dtype:
        return a
    if np.dtype(dtype).kind != "f":
        raise Unfused(f"dtype={np.dtype(dtype)}")
    return cells.tracer.astype(a, dtype)


def _sum(cells: _Cells, a: Any, dtype: Any = None, skips_nan: bool = False) -> Any:
    if is_float(a.dtype) or dtype is not None:
        a, _ = cells.present(_with_dtype(cells, a, dtype), skips_nan)
        if not is_float(a.dtype):
            raise Unfused(f"dtype={a.dtype}")
        return cells.fold("sum", a)
    return cells.fold("sum", a, np.dtype(np.uint64) if a.dtype.kind == "u" else INT64)


def _fractional(dtype: Dtype) -> Dtype:
    return dtype if is_float(dtype) else FLOAT64


def _mean(cells: _Cells, a: Any, dtype: Any = None, skips_nan: bool = False) -> Any:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise Unfused(f"dtype={np.dtype(dtype)}")
    a, count = cells.present(_with_dtype(cells, a, dtype), skips_nan)
    mean = cells.tracer.apply("divide", cells.total(a), count)
    return cells.tracer.astype(mean, _fractional(a.dtype))


def _variance(
    cells: _Cells,
    a: Any,
    dtype: Any = None,
    ddof: float = 0,
    skips_nan: bool = False,
    takes_root: bool = False,
) -> Any:
    """About the rounded mean, whose error the sum of the distances then corrects."""
    tracer, apply = cells.tracer, cells.tracer.apply
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise Unfused(f"dtype={np.dtype(dtype)}")
    if type(ddof) not in (int, float) or not ddof < cells.length:
        raise Unfused("a ddof that leaves no degrees of freedom")
    a = _with_dtype(cells, a, dtype)
    result = _fractional(a.dtype)
    values, count = cells.present(a, skips_nan)
    mean = apply("divide", cells.total(values), count)
    distance = apply("subtract", a, tracer.astype(mean, FLOAT64 if result == FLOAT64 else FLOAT32))
    if values is not a:
        distance = apply("where", apply("equal", a, a), distance, 0)
    shift, squares = cells.total(distance), cells.total(apply("square", distance))
    squares = apply("subtract", squares, apply("multiply", apply("divide", shift, count), shift))
    freedom = count - ddof if values is a else apply("subtract", count, ddof)
    variance = apply("divide", apply("maximum", squares, 0.0), freedom)
    if values is not a:
        variance = apply("where", apply("greater", freedom, 0), variance, math.nan)
    return tracer.astype(apply("sqrt", variance) if takes_root else variance, result)


def _extreme(name: str, cells: _Cells, a: Any, skips_nan: bool = False) -> Any:
    if not (skips_nan and is_float(a.dtype)):
        return cells.fold(name, a)
    apply, is_number = cells.tracer.apply, cells.tracer.apply("equal", a, a)
    worst = a.dtype.type(math.inf if name == "min" else -math.inf)
    extreme = cells.fold(name, apply("where", is_number, a, worst))
    return apply("where", cells.fold("max", is_number), extreme, a.dtype.type(math.nan))


def _truth(name: str, cells: _Cells, a: Any) -> Any:
    return cells.fold(name, cells.tracer.astype(a, BOOL))


def _first_extreme(name: str, cells: _Cells, a: Any) -> Any:
    tracer, apply = cells.tracer, cells.tracer.apply
    if cells.length > _NO_POSITION:
        raise Unfused("2**31 elements or more")
    is_extreme = apply("equal", a, cells.fold(name, a))
    if is_float(a.dtype):
        is_extreme = apply("bitwise_or", is_extreme, apply("isnan", a))
    positions = tracer.record(_position_op(cells.axes, a._type))
    return cells.fold("min", apply("where", is_extreme, positions, _NO_POSITION), INT64)


def _length(cells: _Cells, a: Any, ord: Any) -> Any:
    apply, a = cells.tracer.apply, a if is_float(a.dtype) else cells.tracer.astype(a, FLOAT64)
    if a.dtype.kind != "f" or ord not in (None, 1, 2, math.inf):
        raise Unfused(f"ord={ord} of {a.dtype}")
    if ord is not None and len(cells.axes) != 1:
        raise Unfused("a norm of matrices")
    if ord in (1, math.inf):
        return cells.fold("sum" if ord == 1 else "max", apply("absolute", a))
    return apply("sqrt", cells.fold("sum", apply("square", a)))


def _norm(tracer: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if type(axis) is tuple and len(axis) not in (1, 2):
        raise ValueError
    return _reduction(_length)(tracer, x, axis, ord=ord, keepdims=keepdims)


def _over_one_axis(handler: Handler) -> Handler:
    def checked(tracer: Any, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        if type(axis) is tuple:
            raise TypeError
        return handler(tracer, a, axis, *args, **options)

    return checked


def _of_ufunc(handler: Handler) -> Handler:
    return lambda tracer, a, axis=0, **options: handler(tracer, a, axis, **options)


def _with_nan_version(name: str, compute: Any, *parameters: str) -> dict[Any, Handler]:
    return {
        getattr(np, name): _reduction(compute, *parameters),
        getattr(np, f"nan{name}"): _reduction(
            functools.partial(compute, skips_nan=True), *parameters
        ),
    }


FUNCTIONS: dict[Any, Handler] = {
    **_with_nan_version("sum", _sum, "dtype", "out", "keepdims"),
    **_with_nan_version("mean", _mean, "dtype", "out", "keepdims"),
    **_with_nan_version("var", _variance, "dtype", "out", "ddof", "keepdims"),
    **_with_nan_version(
        "std", functools.partial(_variance, takes_root=True), "dtype", "out", "ddof", "keepdims"
    ),
    **_with_nan_version("min", functools.partial(_extreme, "min"), "out", "keepdims"),
    **_with_nan_version("max", functools.partial(_extreme, "max"), "out", "keepdims"),
    np.any: _reduction(functools.partial(_truth, "max"), "out", "keepdims"),
    np.all: _reduction(functools.partial(_truth, "min"), "out", "keepdims"),
    np.argmin: _over_one_axis(_reduction(functools.partial(_first_extreme, "min"), "out")),
    np.argmax: _over_one_axis(_reduction(functools.partial(_first_extreme, "max"), "out")),
    np.linalg.norm: _norm,
}
FUNCTIONS |= {
    np.amin: FUNCTIONS[np.min],
    np.amax: FUNCTIONS[np.max],
    np.add.reduce: _of_ufunc(FUNCTIONS[np.sum]),
    np.minimum.reduce: _of_ufunc(FUNCTIONS[np.min]),
    np.maximum.reduce: _of_ufunc(FUNCTIONS[np.max]),
}
