"""Plain NumPy formulas for a workload: a peer as they are, and the reference in float64."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import numpy as np

from bench import formulas
from bench.race.job import Job
from bench.race.onednn import Array, physical_shape
from bench.race.workload import SCALE, Workload


def job(w: Workload) -> Job:
    only_moves_values = w.op in ("reorder", "max_pool") and not w.quantizes
    arithmetic = w.dtype if only_moves_values else np.promote_types(w.dtype, np.float32)
    compute = _formula(w, arithmetic)

    def run() -> Array:
        y = compute()
        if w.out_dtype.kind in "iu" and y.dtype.kind == "f":
            y = np.rint(y)
        return y.astype(w.out_dtype, order="C", copy=w.op == "reorder")

    return Job(run)


def exact_sample(w: Workload) -> Array:
    """The float64 result before rounding, at the elements that every job samples."""
    sample = Job(_formula(w, np.dtype(np.float64))).sample()
    assert sample is not None
    return sample


def error(sample: Array | None, exact: Array) -> float:
    """The largest error: absolute for small values, relative for large ones."""
    assert sample is not None
    return float(np.max(np.abs(sample - exact) / (1 + np.abs(exact))))


def _formula(w: Workload, arithmetic: np.dtype[np.generic]) -> Callable[[], Array]:
    """The whole computation, from the stored input to the result before it is narrowed."""
    if w.post not in (None, "relu"):
        raise NotImplementedError

    def load(array: Array, dims: tuple[int, ...]) -> Array:
        return _to_logical(array, dims, w.layout).astype(arithmetic, copy=False)

    operation = _operation(w, lambda: load(w.x, w.dims), lambda: load(w.dy, w.y_dims))

    def compute() -> Array:
        y = operation()
        if w.post:
            y = np.maximum(y, 0)
        if w.quantizes:
            y = y / SCALE
        if w.out_dtype.kind in "iu" and y.dtype.kind == "f":
            y = y.clip(np.iinfo(w.out_dtype).min, np.iinfo(w.out_dtype).max)
        return _to_physical(y, w.to)

    return compute


def _operation(w: Workload, x: Callable[[], Array], dy: Callable[[], Array]) -> Callable[[], Array]:
    """The operation on logical arrays. What a forward pass would have saved is made now."""
    window = w.k, w.s, w.p
    match w.op:
        case "layer_norm":
            return lambda: formulas.layer_norm(x(), w.weight, w.bias)
        case "rms_norm":
            return lambda: formulas.rms_norm(x(), w.weight)
        case "group_norm":
            return lambda: formulas.group_norm(x(), w.groups, w.weight, w.bias)
        case "batch_norm":
            wide = np.promote_types(x().dtype, w.var.dtype)  # the square root must be wide too
            mean, var = w.mean.astype(wide), w.var.astype(wide)
            return lambda: formulas.batch_norm(
                x(), weight=w.weight, bias=w.bias, mean=mean, var=var
            )
        case "batch_norm_train":
            return lambda: formulas.batch_norm(x(), weight=w.weight, bias=w.bias)
        case "layer_norm_backward" | "batch_norm_backward":
            axes = (1,) if w.op.startswith("layer") else formulas.batch_axes(x())
            saved = formulas.moments(x(), axes)
            return lambda: formulas.norm_backward(dy(), x(), w.weight, *saved, axes)[0]
        case "max_pool":
            return lambda: formulas.max_pool(x(), *window)
        case "avg_pool":
            return lambda: formulas.avg_pool(x(), *window)
        case "max_pool_backward" | "avg_pool_backward":
            winners = formulas.winning_taps(x(), *window) if w.op.startswith("max") else None
            return lambda: formulas.pool_backward(dy(), x(), *window, winners)
        case "softmax":
            return lambda: formulas.softmax(x())
        case "reorder":
            return x
    raise NotImplementedError


def _by_dimension(tag: str) -> list[list[int]]:
    """For each logical dimension, the array's axes that it is cut into, outermost first."""
    letters = re.findall("[a-z]", tag.lower())
    order = sorted(set(letters), key="gnocidhw".index if {*"nohw"} & {*letters} else None)
    return [[axis for axis, c in enumerate(letters) if c == letter] for letter in order]


def _to_logical(array: Array, dims: tuple[int, ...], tag: str) -> Array:
    """The array with one axis per logical dimension; a view unless the layout is blocked."""
    groups = _by_dimension(tag)
    padded = [math.prod(array.shape[axis] for axis in group) for group in groups]
    merged = array.transpose([axis for group in groups for axis in group]).reshape(padded)
    return merged[tuple(map(slice, dims))]


def _to_physical(logical: Array, tag: str) -> Array:
    """The inverse of `_to_logical`, with zeros in the padding."""
    shape, groups = physical_shape(logical.shape, tag), _by_dimension(tag)
    padded = [math.prod(shape[axis] for axis in group) for group in groups]
    if tuple(padded) != logical.shape:
        logical = np.pad(logical, [(0, missing) for missing in np.subtract(padded, logical.shape)])
    axes = [axis for group in groups for axis in group]
    return logical.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
