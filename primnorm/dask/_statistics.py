"""Means and variances: those of each chunk, merged in a tree."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array, Axis
from primnorm.dask._arguments import axes_of, check_call
from primnorm.dask._chunks import Along, map_chunks, reduce_chunks, unzip
from primnorm.dask._lazy_values import LazyStats
from primnorm.dask._sources import as_chunked

# A `Stats` as elements of an array, which Dask knows how to reduce.
_RECORD = np.dtype([("mean", np.float64), ("var", np.float64), ("count", np.int64)])


def moments(x: Any, axis: Axis | None = None, *, skip_nan: bool = False) -> LazyStats:
    """`primnorm.moments`, lazily.

    The `Stats` is delayed. Until it is computed, its `mean`, `var` and `std` are Dask arrays, and
    `merge` is lazy too. `fixed` is already known, and so is `count`, unless `skip_nan` makes it a
    Dask array.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.moments(da.from_array([1.0, 3.0, 5.0, 7.0], chunks=3)).compute()
    Stats(mean=4, var=5, count=4)
    """
    check_call(pn.moments, x := as_chunked(x), axis=axis, skip_nan=skip_nan)
    axes = axes_of(x, range(x.ndim) if axis is None else axis)
    records = _records(x, axes, skip_nan=skip_nan)
    count = _field(records, "count") if skip_nan else math.prod(x.shape[a] for a in axes)
    return LazyStats(_field(records, "mean"), _field(records, "var"), count, False)


def mean_and_var(
    x: da.Array, axes: Sequence[int], src_quant: pn.Quant | None = None, is_wide: bool = False
) -> tuple[da.Array, da.Array]:
    """`is_wide` asks for float64 arithmetic, whatever `x` holds."""
    records = _records(x, axes, src_quant=src_quant, is_wide=is_wide)
    return _field(records, "mean"), _field(records, "var")


def _field(records: da.Array, name: str) -> da.Array:
    meta = np.empty((0,) * records.ndim, _RECORD[name])
    return records.map_blocks(operator.itemgetter(name), meta=meta)  # type: ignore[no-any-return]


def _records(x: da.Array, axes: Sequence[int], **options: Any) -> da.Array:
    records = reduce_chunks(_moments, _merge, x, tuple(axes), options, _RECORD)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        return records.map_blocks(_with_all_digits, meta=records._meta)  # type: ignore[no-any-return]
    return records


def _with_all_digits(records: Array) -> Array:
    """Chunks share their means as float64, whose rounding must be small beside the spread."""
    size = abs(records["mean"])
    if ((size > 2.0**53) & (np.spacing(size) > 1e-5 * np.sqrt(records["var"]))).any():
        raise ValueError("x has integers beyond 2**53 that lie close together; subtract one first")
    return records


def of_groups(mean: da.Array, var: da.Array, groups: int) -> tuple[da.Array, da.Array]:
    """The statistics of groups from those of their channels, which are on the last axis."""
    mean, var = (a.rechunk({a.ndim - 1: -1}) for a in (mean, var))
    chunks, dtypes = (*mean.chunks[:-1], (groups,)), [np.float64] * 2
    options = {"var": Along(var, range(var.ndim)), "groups": groups}
    return unzip(map_chunks(_of_groups, mean, options, mean.dtype, chunks, mean.chunks), dtypes)  # type: ignore[return-value]


def _of_groups(mean: Array, var: Array, groups: int) -> tuple[Any, Array]:
    shape = *mean.shape[:-1], groups, mean.shape[-1] // groups
    between = pn.moments(mean.reshape(shape), -1)
    return between.mean, between.var + var.reshape(shape).mean(axis=-1)


def _moments(
    chunk: Array,
    axes: tuple[int, ...],
    src_quant: pn.Quant | None = None,
    is_wide: bool = False,
    skip_nan: bool = False,
) -> Array:
    if src_quant is not None or (is_wide and chunk.dtype != np.float64):
        chunk = pn.reorder(chunk, src_quant=src_quant, dtype=np.float64)
    return np.expand_dims(_as_records(pn.moments(chunk, axes, skip_nan=skip_nan)), axes)


def _as_records(stats: pn.Stats) -> Array:
    records = np.empty(stats.var.shape, _RECORD)
    records["mean"], records["var"], records["count"] = stats.mean, stats.var, stats.count
    return records


def _merge(records: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    stacked = np.moveaxis(records, axis, range(len(axis)))
    parts = (stacked[(*index, ...)] for index in np.ndindex(stacked.shape[: len(axis)]))
    stats = (pn.Stats(part["mean"], part["var"], part["count"]) for part in parts)
    unknown = np.full(stacked.shape[len(axis) :], np.nan)
    merged = _as_records(functools.reduce(pn.Stats.merge, stats, pn.Stats(unknown, unknown, 0)))
    return np.expand_dims(merged, axis) if keepdims else merged
