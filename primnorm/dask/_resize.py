"""Resizing: each task computes a tile of the result, at its place in the whole."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

import primnorm as pn
from primnorm._args.coerce import Array, Axis
from primnorm._call.execution import execute
from primnorm._family.geometry import Sizes
from primnorm._family.windows import Windows
from primnorm._fusion.arguments import PostOps
from primnorm._resize.calls import forward, sampling
from primnorm._resize.kernels.filters import Method
from primnorm._resize.windows import Region
from primnorm.dask._arguments import check_call, with_spatial_axes
from primnorm.dask._chunks import PerChunk, each_of, map_chunks
from primnorm.dask._halos import with_halos
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._sources import as_chunked
from primnorm.dask._tiling import ranges_of, result_chunks, tile_sizes


def resize(
    x: Any,
    size: Sizes,
    *,
    method: Method = "linear",
    antialias: bool = True,
    align_corners: bool = False,
    axes: Axis | None = None,
    layout: pn.Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.resize`, lazily.

    Parameters
    ----------
    x : dask.array.Array
    size : int or one int for each resized axis
        In the array's order: height first, unlike OpenCV and Pillow.
    method : "nearest", "linear", "cubic" or "lanczos", default "linear"
        "nearest" is PyTorch's "nearest-exact". It moves bits, in any dtype.
    antialias : bool, default True
        Widen the windows of an axis that shrinks, and cut them at its ends, as Pillow does.
        Without it, indices are clamped, as in OpenCV. "lanczos" needs it; "nearest" ignores it.
    align_corners : bool, default False
        Put the first and last outputs on the first and last inputs. Only for "linear" and "cubic"
        with ``antialias=False``.
    axes : int or tuple of int, optional
        The one to three axes to resize, in place of `layout`. Sizes follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, without blocks. By default (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a resized axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `x`; with `post_ops` or `src_quant`, a float type
        for integers.

    Returns
    -------
    dask.array.Array
        With the chunks of `x` along an axis that keeps its size, and equal ones along the others.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.resize(da.from_array([0.0, 4.0], chunks=1), 4, axes=0).compute()
    array([0., 1., 3., 4.])
    """
    return _graph(**locals())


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
    tiles = {axis: _tiles(windows[str(axis)], outputs[axis]) for axis in spatial}
    options["places"] = each_of(
        PerChunk(
            [(len(o), x.shape[axis], result.shape[axis], i.start, o.start) for i, o in own], axis
        )
        for axis, own in tiles.items()
    )
    haloed = with_halos(x, {axis: [inputs for inputs, _ in own] for axis, own in tiles.items()})
    return map_chunks(_resize, haloed, options, result.dtype, outputs).rechunk(chunks)  # type: ignore[no-any-return]


def _tiles(windows: Windows, sizes: Sequence[int]) -> list[tuple[range, range]]:
    """The inputs and the outputs of each, for so many outputs."""
    tiles = []
    for outputs in ranges_of(sizes):
        low, high = windows.reach(outputs.start, outputs.stop)
        tiles.append((range(max(low, 0), min(high, windows.inputs)), outputs))
    return tiles


def _resize(chunk: Array, places: Sequence[Array], **options: Any) -> Any:
    """For each axis, `places` has the chunk's number of outputs, and then its `Region`."""
    size = tuple(int(place[0]) for place in places)
    regions = tuple(Region(*place[1:].tolist()) for place in places)
    return execute(*forward(chunk, size, **options, out=None, regions=regions))
