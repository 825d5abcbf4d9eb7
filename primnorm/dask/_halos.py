"""Chunks that overlap: each with the cells of its neighbours that its windows reach."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from primnorm._args.coerce import Array
from primnorm.dask._graphs import has_query_planning

ChunkSlice = tuple[int, int, int]  # along one axis: a chunk's number, and a range within it


def with_halos(x: da.Array, ranges: Mapping[int, Sequence[range]]) -> da.Array:
    """An array whose chunks along some axes are these ranges of `x`, however many chunks they span.

    `dask.array.overlap` would need one depth for every chunk, and chunks no smaller than it.
    """
    if has_query_planning():
        return _by_slicing(x, ranges)
    pieces = [_pieces(sizes, ranges.get(axis)) for axis, sizes in enumerate(x.chunks)]
    chunks = tuple(tuple(sum(b - a for _, a, b in each) for each in axis) for axis in pieces)
    token = tokenize(x, pieces)
    name, graph = f"join_halos-{token}", dict[Any, Any]()

    def key_of(part: tuple[ChunkSlice, ...]) -> Any:
        index, bounds = [number for number, *_ in part], [(a, b) for _, a, b in part]
        if bounds == [(0, sizes[i]) for sizes, i in zip(x.chunks, index, strict=True)]:
            return x.name, *index
        # A task of its own, so that only the halo travels between workers.
        key = f"halo-{token}", *itertools.chain(*part)
        graph[key] = _part, (x.name, *index), tuple(itertools.starmap(slice, bounds))
        return key

    def nested(axes: Sequence[list[ChunkSlice]], chosen: tuple[ChunkSlice, ...] = ()) -> Any:
        return [nested(axes[1:], (*chosen, p)) for p in axes[0]] if axes else key_of(chosen)

    for index in np.ndindex(*map(len, pieces)):
        own = [axis[i] for axis, i in zip(pieces, index, strict=True)]
        is_single = all(len(each) == 1 for each in own)
        graph[name, *index] = (
            key_of(tuple(each[0] for each in own)) if is_single else (np.block, nested(own))
        )
    layers = HighLevelGraph.from_collections(name, graph, dependencies=[x])  # type: ignore[list-item]
    return da.Array(layers, name, chunks, meta=x._meta)


def _by_slicing(x: da.Array, ranges: Mapping[int, Sequence[range]]) -> da.Array:
    """The same from Dask's own operations, at the price of a copy for each axis."""
    for axis, own in ranges.items():
        parts = (x[(slice(None),) * axis + (slice(each.start, each.stop),)] for each in own)
        x = da.concatenate([part.rechunk({axis: -1}) for part in parts], axis)
    return x


def _pieces(sizes: Sequence[int], ranges: Sequence[range] | None) -> list[list[ChunkSlice]]:
    """For each range, the pieces of chunks that make it up. By default the chunks stay."""
    if ranges is None:
        return [[(number, 0, size)] for number, size in enumerate(sizes)]
    starts = [0, *itertools.accumulate(sizes)]
    return [
        [
            (i, max(each.start - starts[i], 0), min(each.stop - starts[i], sizes[i]))
            for i in range(
                bisect.bisect(starts, each.start) - 1, bisect.bisect_left(starts, each.stop)
            )
        ]
        for each in ranges
    ]


def _part(chunk: Array, slices: tuple[slice, ...]) -> Array:
    """A small part is a copy, or it would keep its whole chunk in memory."""
    part = chunk[slices]
    return part.copy(order="K") if 2 * part.size < chunk.size else part
