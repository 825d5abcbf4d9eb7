"""The graph that finds scales: from whole cells, or else from each chunk's extrema."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array, as_format
from primnorm._args.quant import as_granularity
from primnorm.dask._arguments import axes_of, blocks_of
from primnorm.dask._chunks import (
    Along,
    PerChunk,
    each_of,
    in_blocks,
    map_chunks,
    reduced_chunks,
    unzip,
)
from primnorm.dask._lazy_values import LazyQuant


def calibrated(x: da.Array, axis: Any, block_size: Any, options: dict[str, Any]) -> LazyQuant:
    """For a checked call, whose chunks split no block."""
    axis, block_size = as_granularity(axis, block_size)
    axes, blocks = () if axis is None else axes_of(x, axis), blocks_of(x, axis, block_size)
    reduced = () if blocks else tuple(a for a in range(x.ndim) if a not in axes)
    if x.size and any(x.numblocks[a] > 1 for a in reduced):
        of_chunks = _largest_of_chunks if options["full_range"] else _extrema_of_chunks
        x = of_chunks(x, reduced, options["skip_nan"])
    x = x.rechunk(dict.fromkeys(reduced, -1))
    chunks = tuple(
        (1,) if a in reduced else in_blocks(sizes, blocks.get(a, 1))
        for a, sizes in enumerate(x.chunks)
    )
    # Without blocks, a chunk's scales keep its order of axes.
    kept_axes = axes if blocks else tuple(sorted(axes)) or None
    options = options | {"axis": kept_axes, "block_size": block_size, "reduced": reduced}
    example = _calibrate(np.empty((0,) * x.ndim, x.dtype), **options)
    pairs = map_chunks(_calibrate, x, options, example[0].dtype, chunks)
    arrays = unzip(pairs, [each.dtype for each in example])
    if not blocks:
        order = [sorted(axes).index(a) for a in axes]
        kept = tuple(0 if a in reduced else slice(None) for a in range(x.ndim))
        arrays = tuple(each[kept].transpose(order) for each in arrays)
    zero_point = da.zeros((), dtype=np.int32) if options["symmetric"] else arrays[1]
    return LazyQuant(arrays[0], zero_point, axis, block_size, as_format(options["dtype"]).dtype)


def _calibrate(chunk: Array, reduced: tuple[int, ...], **options: Any) -> tuple[Array, Array]:
    quant = pn.calibrate(chunk, **options)
    zero_point = np.broadcast_to(quant.zero_point, quant.scale.shape)
    return np.expand_dims(quant.scale, reduced), np.expand_dims(zero_point, reduced)


def _extrema_of_chunks(x: da.Array, reduced: tuple[int, ...], skip_nan: bool) -> da.Array:
    """A small array that has the same scales."""
    chunks = list(reduced_chunks(x, reduced))
    chunks[reduced[0]] = (2,) * x.numblocks[reduced[0]]  # a minimum and a maximum
    options = {"reduced": reduced, "skip_nan": skip_nan}
    return map_chunks(_finite_extrema, x, options, x.dtype, tuple(chunks))


def _largest_of_chunks(x: da.Array, reduced: tuple[int, ...], skip_nan: bool) -> da.Array:
    """The same for `full_range`, where the first of equal magnitudes gives the scale its sign."""
    starts = each_of(
        PerChunk([(start,) for start in itertools.accumulate(x.chunks[a][:-1], initial=0)], a)
        for a in reduced
    )
    sizes = [x.shape[a] for a in reduced]
    options = {"reduced": reduced, "starts": starts, "sizes": sizes, "skip_nan": skip_nan}
    chunks = reduced_chunks(x, reduced)
    pairs = unzip(map_chunks(_first_largest, x, options, x.dtype, chunks), [x.dtype, np.intp])
    values, positions = (each.rechunk(dict.fromkeys(reduced, -1)) for each in pairs)
    options = {"positions": Along(positions, range(x.ndim)), "reduced": reduced}
    return map_chunks(_in_order, values, options, x.dtype)


def _first_largest(
    chunk: Array,
    reduced: tuple[int, ...],
    starts: Sequence[Array],
    sizes: Sequence[int],
    skip_nan: bool,
) -> tuple[Array, Array]:
    """The values, and their positions in the whole array's flattened `reduced` axes."""
    kept = tuple(axis for axis in range(chunk.ndim) if axis not in reduced)
    is_negative = pn.calibrate(chunk, axis=kept or None, full_range=True).scale > 0
    low, high = np.split(_finite_extrema(chunk, reduced, skip_nan), 2, reduced[0])
    values = np.where(np.expand_dims(is_negative, reduced), low, high)
    first = _as_rows(chunk == values, reduced).argmax(-1)
    within = np.unravel_index(first, [chunk.shape[axis] for axis in reduced])
    whole = [own + start[0] for own, start in zip(within, starts, strict=True)]
    return values, np.expand_dims(np.ravel_multi_index(whole, sizes), reduced)


def _in_order(values: Array, positions: Array, reduced: tuple[int, ...]) -> Array:
    order = _as_rows(positions, reduced).argsort(-1)
    rows = np.take_along_axis(_as_rows(values, reduced), order, -1)
    cells = rows.reshape(*rows.shape[:-1], *(values.shape[axis] for axis in reduced))
    return np.moveaxis(cells, range(-len(reduced), 0), reduced)


def _as_rows(array: Array, axes: tuple[int, ...]) -> Array:
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], -1)


def _finite_extrema(chunk: Array, reduced: tuple[int, ...], skip_nan: bool) -> Array:
    """The minima and then the maxima, without infinities. NaN is kept unless `skip_nan`."""
    extrema = pn.extrema(chunk, reduced)
    if not np.isfinite(extrema).all():  # every range includes 0 anyway
        is_left_out = ~np.isfinite(chunk) if skip_nan else np.isinf(chunk)
        extrema = pn.extrema(np.where(is_left_out, chunk.dtype.type(0), chunk), reduced)
    return np.concatenate([np.expand_dims(each, reduced) for each in extrema], reduced[0])
