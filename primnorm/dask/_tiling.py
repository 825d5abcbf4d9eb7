"""How the result of a pool or a resize is cut into chunks, and into the tiles of its tasks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil

import dask.array as da
from dask.array.core import normalize_chunks

import primnorm as pn
from primnorm._family.windows import Windows
from primnorm.dask._chunks import Chunks


def result_chunks(x: da.Array, shape: Sequence[int], rates: Mapping[int, Fraction]) -> Chunks:
    """Those of `x` where an axis keeps its size. Elsewhere equal ones, which zarr needs.

    `rates` has the outputs for each input, along the axes that have windows.
    """
    wanted = tuple(
        sizes if shape[axis] == x.shape[axis] else _scaled(sizes, rates[axis])
        for axis, sizes in enumerate(x.chunks)
    )
    return normalize_chunks(wanted, tuple(shape))  # type: ignore[no-any-return]


def _scaled(sizes: Sequence[int], rate: Fraction) -> int:
    return ceil(max(sizes) * rate) if len(sizes) > 1 else -1


def tile_sizes(chunks: Chunks, spatial: Sequence[int], dst_quant: pn.Quant | None) -> Chunks:
    """The outputs of each task: a chunk's, but all along an axis that `dst_quant` varies over.

    Its arrays have the sizes of the input, and a halo would change those.
    """
    varied = () if dst_quant is None else dst_quant.axis
    if not isinstance(varied, tuple):
        return chunks
    return tuple(
        (sum(sizes),) if axis in spatial and axis - len(chunks) in varied else sizes
        for axis, sizes in enumerate(chunks)
    )


def ranges_of(sizes: Sequence[int]) -> list[range]:
    ends = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def inputs_of(windows: Windows, outputs: range) -> range:
    """The real elements that the windows of these outputs reach."""
    low, high = windows.reach(outputs.start, outputs.stop)
    return range(max(low, 0), min(high, windows.inputs))
