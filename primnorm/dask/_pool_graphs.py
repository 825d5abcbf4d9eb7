"""The graph of a pool: each chunk computes the windows that start in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._family.geometry import sliding
from primnorm.dask._arguments import axes_of, check_call, letters_of, with_numbered_quants
from primnorm.dask._chunks import PerChunk, each_of, map_chunks, unzip
from primnorm.dask._halos import with_halos
from primnorm.dask._sources import as_chunked

_GEOMETRY = "kernel", "stride", "padding", "dilation", "ceil_mode", "count_include_pad"


class _Tile(NamedTuple):
    """Along one axis: some outputs, the real inputs that they need, and their padding."""

    outputs: int
    inputs: range
    before: int
    after: int


def pool(function: Callable[..., Any], x: Any, **options: Any) -> Any:
    results = check_call(function, x := as_chunked(x), **options)
    if options["axes"] is None:
        letters = options["layout"] = letters_of(x, options["layout"])
        spatial = [axis for axis, letter in enumerate(letters) if letter not in "nc"]
    else:
        letters, spatial = "", list(axes_of(x, options["axes"]))
    options = with_numbered_quants(x, options, letters)
    if (quant := options["dst_quant"]) is not None and (quant.scale.ndim or quant.zero_point.ndim):
        # Its arrays have the sizes of the input, and a halo would change those.
        x = x.rechunk({a: -1 for a in spatial if a - x.ndim in quant.axis})
    geometry = sliding(*(options.get(name) for name in _GEOMETRY))
    windows: Any = geometry.windows({str(axis): x.shape[axis] for axis in spatial})
    tiles = {axis: _tiles(windows[str(axis)], x.chunks[axis]) for axis in spatial}
    del options["padding"]
    if function is pn.avg_pool:  # the default depends on the padding, which is numbers from here on
        options["count_include_pad"] = windows[str(spatial[0])].counts_padding
    options["places"] = each_of(
        PerChunk([(tile.inputs.start, tile.before, tile.after) for tile in each], axis)
        for axis, each in tiles.items()
    )
    options |= {"function": function, "sizes": {axis: x.shape[axis] for axis in tiles}}
    chunks = tuple(
        tuple(tile.outputs for tile in tiles[axis]) if axis in tiles else sizes
        for axis, sizes in enumerate(x.chunks)
    )
    has_positions = bool(options.get("return_indices") or options.get("return_taps"))
    dtypes = [each.dtype for each in results[: 1 + has_positions] if each]
    haloed = with_halos(x, {axis: [tile.inputs for tile in each] for axis, each in tiles.items()})
    pooled = map_chunks(_pool, haloed, options, dtypes[0], chunks)
    return unzip(pooled, dtypes) if has_positions else pooled


def _tiles(windows: Any, sizes: Sequence[int]) -> list[_Tile]:
    if len(sizes) == 1:
        return [_Tile(windows.outputs, range(windows.inputs), windows.before, windows.after)]
    firsts = (
        -(-(start + windows.before) // windows.stride) for start in itertools.accumulate(sizes)
    )
    bounds = sorted({0, windows.outputs, *(min(first, windows.outputs) for first in firsts)})
    tiles = []
    for first, stop in itertools.pairwise(bounds):
        low, high = windows.reach(first, stop)
        inputs = range(max(low, 0), min(high, windows.inputs))
        # Whatever reaches past the padding is the overhang of `ceil_mode`, and stays that.
        after = min(high - inputs.stop, windows.after)
        tiles.append(_Tile(stop - first, inputs, inputs.start - low, after))
    return tiles


def _pool(
    chunk: Array,
    function: Callable[..., Any],
    places: Sequence[Array],
    sizes: dict[int, int],
    **options: Any,
) -> Any:
    """For each spatial axis, `places` has the chunk's start and padding, `sizes` the whole size."""
    result = function(chunk, padding=[place[1:] for place in places], **options)
    if not options.get("return_indices"):
        return result
    y, within = result
    indices, step = np.zeros_like(within), 1
    for (axis, size), place in reversed(list(zip(sizes.items(), places, strict=True))):
        within, coordinate = np.divmod(within, chunk.shape[axis])
        indices += (coordinate + place[0]) * step
        step *= size
    return y, indices
