"""The graph of a pool: each task computes a tile of the result from the inputs that it reaches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.execution import execute
from primnorm._pool import calls
from primnorm.dask._arguments import check_call, geometry_of, with_spatial_axes
from primnorm.dask._chunks import PerChunk, each_of, map_chunks, unzip
from primnorm.dask._halos import with_halos
from primnorm.dask._sources import as_chunked
from primnorm.dask._tiling import inputs_of, ranges_of, result_chunks, tile_sizes

_FILTERS: dict[Any, Any] = {pn.separable_filter: calls.weighing, pn.gaussian_filter: calls.blurring}


class _PaddedRange(NamedTuple):
    """Along one axis: the real inputs that some outputs need, and their padding."""

    inputs: range
    before: int
    after: int


def pool(function: Callable[..., Any], x: Any, **options: Any) -> Any:
    """For a filter too."""
    results = check_call(function, x := as_chunked(x), **options)
    assert results[0]
    geometry = geometry_of(function, x, **options)
    spatial, options = with_spatial_axes(x, options)
    windows: Any = geometry.windows({str(axis): x.shape[axis] for axis in spatial})
    rates = {axis: Fraction(1, windows[str(axis)].stride) for axis in spatial}
    chunks = result_chunks(x, results[0].shape, rates)
    outputs = tile_sizes(chunks, spatial, options["dst_quant"])
    tiles = {axis: _tiles(windows[str(axis)], outputs[axis]) for axis in spatial}
    options.pop("padding", None)
    for axis in spatial:
        x = _padded(x, axis, windows[str(axis)])
    if function is pn.avg_pool:  # the default depends on the padding, which is numbers from here on
        padded = (each for each in windows.values() if not (each.is_unpadded or each.mode))
        options["count_include_pad"] = all(each.counts_padding for each in padded)
    options["places"] = each_of(
        PerChunk([(tile.inputs.start, tile.before, tile.after) for tile in each], axis)
        for axis, each in tiles.items()
    )
    options |= {"function": function, "sizes": {axis: x.shape[axis] for axis in tiles}}
    has_two = any(options.get(f"return_{name}") for name in ("indices", "taps", "mean"))
    dtypes = [each.dtype for each in results[: 1 + has_two] if each]
    haloed = with_halos(x, {axis: [tile.inputs for tile in each] for axis, each in tiles.items()})
    pooled = map_chunks(_pool, haloed, options, dtypes[0], outputs)
    if has_two:
        return tuple(each.rechunk(chunks) for each in unzip(pooled, dtypes))
    return pooled.rechunk(chunks)


def _padded(x: da.Array, axis: int, windows: Any) -> da.Array:
    """With further chunks for the padding, if that repeats elements."""
    if windows.mode is None:
        return x
    # Only the elements near the ends matter.
    near = max(windows.before, windows.after) + 1
    ends = np.union1d(np.arange(near), windows.inputs - 1 - np.arange(near))
    ends = ends[(ends >= 0) & (ends < windows.inputs)]
    sources = np.pad(ends, (windows.before, windows.after), windows.mode)
    sides = sources[: windows.before], sources[windows.before + len(ends) :]
    before, after = ([_taken(x, side, axis)] if len(side) else [] for side in sides)
    return da.concatenate([*before, x, *after], axis)  # type: ignore[no-any-return]


def _taken(x: da.Array, indices: Array, axis: int) -> da.Array:
    """`da.take` of indices that lie close together. Dask lacks it under query planning."""
    first, last = int(indices.min()), int(indices.max())
    near = with_halos(x, {axis: [range(first, last + 1)]})
    take = functools.partial(np.take, indices=indices - first, axis=axis)
    chunks = *x.chunks[:axis], (len(indices),), *x.chunks[axis + 1 :]
    return near.map_blocks(take, chunks=chunks, meta=x._meta)  # type: ignore[no-any-return]


def _tiles(windows: Any, sizes: Sequence[int]) -> list[_PaddedRange]:
    """For so many outputs each. If padding repeats elements, the input is the `_padded` one."""
    windows = windows.over_padded_input() if windows.mode else windows
    if len(sizes) == 1:
        return [_PaddedRange(range(windows.inputs), windows.before, windows.after)]
    tiles = []
    for outputs in ranges_of(sizes):
        low, high = windows.reach(outputs.start, outputs.stop)
        inputs = inputs_of(windows, outputs)
        # Whatever reaches past the padding is the overhang of `ceil_mode`, and stays that.
        after = min(high - inputs.stop, windows.after)
        tiles.append(_PaddedRange(inputs, inputs.start - low, after))
    return tiles


def _pool(
    chunk: Array,
    function: Callable[..., Any],
    places: Sequence[Array],
    sizes: dict[int, int],
    **options: Any,
) -> Any:
    """For each spatial axis, `places` has the chunk's start and padding, `sizes` the whole size."""
    padding = tuple((int(place[1]), int(place[2])) for place in places)
    if function in _FILTERS:  # whose public functions always pad to the same size
        return execute(*_FILTERS[function](x=chunk, padding=padding, **options))
    result = function(chunk, padding=padding, **options)
    if not options.get("return_indices"):
        return result
    y, within = result
    indices, step = np.zeros_like(within), 1
    for (axis, size), place in reversed(list(zip(sizes.items(), places, strict=True))):
        within, coordinate = np.divmod(within, chunk.shape[axis])
        indices += (coordinate + place[0]) * step
        step *= size
    return y, indices
