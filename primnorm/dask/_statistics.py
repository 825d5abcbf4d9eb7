"""Means and variances: those of each chunk, merged in a tree."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

import primnorm as pn
from primnorm._core.coerce import Array, Axis
from primnorm.dask._arguments import as_chunked, axes_of, check_call
from primnorm.dask._chunks import map_chunks

# A `Stats` as elements of an array, which Dask knows how to reduce.
_RECORD = np.dtype([("mean", np.float64), ("var", np.float64), ("count", np.int64)])


class LazyStats(Delayed):
    """A `Stats` that is yet to be computed. Its `mean` and `var` are Dask arrays."""

    __slots__ = "count", "fixed", "mean", "var"

    def __init__(self, mean: da.Array | None, var: da.Array, count: int, fixed: bool) -> None:
        stats = dask.delayed(pn.Stats, pure=True)(mean, var, count, fixed)
        super().__init__(stats.key, stats.dask)
        self.mean, self.var, self.count, self.fixed = mean, var, count, fixed

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyStats, (self.mean, self.var, self.count, self.fixed)

    def __repr__(self) -> str:
        return f"LazyStats(shape={self.var.shape}, count={self.count}{', fixed=True' * self.fixed})"

    def update_running(self, *args: Any, **kwargs: Any) -> NoReturn:
        """As a delayed call it would update nothing, or a worker's copy."""
        raise TypeError("these statistics are lazy; use stats.compute().update_running(...)")


def moments(x: Any, axis: Axis | None = None) -> LazyStats:
    """`primnorm.moments`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    axis : int or tuple of int, optional
        By default all axes.

    Returns
    -------
    dask.delayed.Delayed
        Computes to a `primnorm.Stats`. Until then its `mean` and `var` are Dask arrays, and its
        `count` and `fixed` are already known.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.moments(da.from_array([1.0, 3.0, 5.0, 7.0], chunks=3)).compute()
    Stats(mean=4, var=5, count=4)
    """
    check_call(pn.moments, x := as_chunked(x), axis=axis)
    axes = axes_of(x, range(x.ndim) if axis is None else axis)
    return LazyStats(*mean_and_var(x, axes), math.prod(x.shape[a] for a in axes), False)


def mean_and_var(
    x: da.Array, axes: Sequence[int], src_quant: pn.Quant | None = None, is_wide: bool = False
) -> tuple[da.Array, da.Array]:
    """`is_wide` asks for float64 arithmetic, whatever `x` holds."""
    chunks = tuple((1,) * len(sizes) if a in axes else sizes for a, sizes in enumerate(x.chunks))
    options = {"axes": tuple(axes), "src_quant": src_quant, "is_wide": is_wide}
    records = map_chunks(_moments, x, options, _RECORD, chunks, cut_as=x.chunks)
    if axes:
        records = da.reduction(
            records, _unchanged, _merge, tuple(axes), dtype=_RECORD, name="merge_moments"
        )
    return records["mean"], records["var"]


def of_groups(mean: da.Array, var: da.Array, groups: int) -> tuple[da.Array, da.Array]:
    """The statistics of groups from those of their channels, which are on the last axis."""
    mean, var = (a.rechunk({a.ndim - 1: -1}) for a in (mean, var))
    shape = (*mean.shape[:-1], groups, mean.shape[-1] // groups)
    mean, between = mean_and_var(mean.reshape(shape), [len(shape) - 1])
    return mean, between + var.reshape(shape).mean(axis=-1)


def _moments(
    chunk: Array, axes: tuple[int, ...], src_quant: pn.Quant | None, is_wide: bool
) -> Array:
    if src_quant is not None or (is_wide and chunk.dtype != np.float64):
        chunk = pn.reorder(chunk, src_quant=src_quant, dtype=np.float64)
    return np.expand_dims(_as_records(pn.moments(chunk, axes)), axes)


def _as_records(stats: pn.Stats) -> Array:
    records = np.empty(stats.var.shape, _RECORD)
    records["mean"], records["var"], records["count"] = stats.mean, stats.var, stats.count
    return records


def _unchanged(records: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    return records


def _merge(records: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    stacked = np.moveaxis(records, axis, range(len(axis)))
    zeros = np.zeros(stacked.shape[len(axis) :])
    parts = (stacked[(*index, ...)] for index in np.ndindex(stacked.shape[: len(axis)]))
    stats = (pn.Stats(part["mean"], part["var"], part["count"].max(initial=0)) for part in parts)
    merged = _as_records(functools.reduce(pn.Stats.merge, stats, pn.Stats(zeros, zeros, 0)))
    return np.expand_dims(merged, axis) if keepdims else merged
