"""Resizing: each task computes a tile of the result, at its place in the whole."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Unpack

import dask.array as da

import primnorm as pn
from primnorm._args.coerce import Array, Axis
from primnorm._call.execution import execute
from primnorm._family.geometry import Sizes
from primnorm._resize.calls import forward, sampling
from primnorm._resize.kernels.filters import Method
from primnorm._resize.windows import Region
from primnorm.dask._arguments import check_call, with_spatial_axes
from primnorm.dask._chunks import PerChunk, each_of, map_chunks
from primnorm.dask._halos import with_halos
from primnorm.dask._signatures import LayoutKeywords, with_keywords_of
from primnorm.dask._sources import as_chunked
from primnorm.dask._tiling import inputs_of, ranges_of, result_chunks, tile_sizes


class _ResizeKeywords(LayoutKeywords, total=False):
    method: Method
    antialias: bool
    align_corners: bool
    skip_nan: bool
    axes: Axis | None


@with_keywords_of(pn.resize)
def resize(x: Any, size: Sizes, **options: Unpack[_ResizeKeywords]) -> da.Array:
    """`primnorm.resize`, lazily.

    Chunks and `layout` are as in `max_pool`.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.resize(da.from_array([0.0, 4.0], chunks=1), 4, axes=0).compute()
    array([0., 1., 3., 4.])
    """
    return _graph(x, size, **options)


def _graph(x: Any, size: Any, **options: Any) -> da.Array:
    result = check_call(pn.resize, x := as_chunked(x), size=size, **options)[0]
    assert result
    spatial, options = with_spatial_axes(x, options)
    rule = sampling(options["method"], options["antialias"], options["align_corners"])
    windows = rule.windows(
        {str(a): x.shape[a] for a in spatial}, [result.shape[a] for a in spatial]
    )
    rates = {axis: Fraction(result.shape[axis], x.shape[axis]) for axis in spatial}
    chunks = result_chunks(x, result.shape, rates)
    outputs = tile_sizes(chunks, spatial, options["dst_quant"])
    inputs, places = {}, []
    for axis in spatial:
        tiles = ranges_of(outputs[axis])
        inputs[axis] = [inputs_of(windows[str(axis)], tile) for tile in tiles]
        rows = [
            (len(tile), x.shape[axis], result.shape[axis], read.start, tile.start)
            for read, tile in zip(inputs[axis], tiles, strict=True)
        ]
        places.append(PerChunk(rows, axis))
    options["places"] = each_of(places)
    resized = map_chunks(_resize, with_halos(x, inputs), options, result.dtype, outputs)
    return resized.rechunk(chunks)  # type: ignore[no-any-return]


def _resize(chunk: Array, places: Sequence[Array], **options: Any) -> Any:
    """For each axis, `places` has the chunk's number of outputs, and then its `Region`."""
    size = tuple(int(place[0]) for place in places)
    regions = tuple(Region(*place[1:].tolist()) for place in places)
    return execute(*forward(chunk, size, **options, out=None, regions=regions))
