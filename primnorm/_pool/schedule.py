"""How one phase of a pool is cut into tiles. That depends on the kernel of its first pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    CHUNK,
    TILE,
    Size,
    ceil_div,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    where,
)
from primnorm._plan.tiles import Loops, cut
from primnorm._plan.views import Nest, volume
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.running import PoolRunning
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.kinds.base import Kind
from primnorm._pool.long_windows import segments_of
from primnorm._pool.passes import Pass
from primnorm._pool.problem import PoolProblem
from primnorm._pool.tiling import PoolTile, shared_evenly, tile_sizes
from primnorm.dispatch import Target


def cut_tiles(
    builder: Builder,
    problem: PoolProblem,
    kind: Kind,
    passes: Sequence[Pass],
    moved: Size,
    tiles: Loops,
) -> tuple[PoolTile, Size]:
    """The current tile, and how many chunks of tiles there are."""
    axes, target, (kernel, pooled) = problem.axes, builder.target, passes[0]
    partial_size = kind.accumulator.size * len(kind.formats)
    if kernel is PoolScan and not (problem.prologue or problem.source_others):
        return _scanned_tiles(builder, axes, pooled[0], partial_size, moved, tiles)
    if kernel is PoolRunning:
        sizes, pooled = _running_sizes(target, axes, pooled[0], partial_size), pooled[:1]
    else:
        elements = _elements(target, axes, passes, partial_size)
        # What neighbouring tiles share along the first pass's axes is only read twice.
        free = pooled if len(passes) > 1 and not problem.prologue else ()
        chosen = kind.tile_sizes(axes, passes, tile_sizes(target, axes, elements, free=free))
        sizes = shared_evenly(target, axes, chosen, moved)
    # A first pass that reads the array itself follows its own axes around the ends.
    unwrapped = () if problem.prologue else pooled
    return PoolTile(builder, axes, cut(axes.outputs, sizes, tiles), unwrapped), tiles.total


def _elements(target: Target, axes: Axes, passes: Sequence[Pass], size: int) -> Size:
    """That a tile takes in. What the first pass leaves in scratch should stay in L1."""
    if len(passes) == 1:
        return tuning.direct_tile_bytes(target, axes.volume * size) // size
    shrinking = math.prod(axes.windows[axis].advance for axis in passes[0].axes)
    room = target.l1 * (min(2, shrinking) if is_fixed(shrinking) else 1)
    return minimum(tuning.tile_bytes(target, axes.volume * size), room) // size


def _running_sizes(target: Target, axes: Axes, axis: str, partial_size: int) -> dict[str, Size]:
    """Its two rows of sums should stay in L1. Each tile sums its first windows from nothing."""
    windows = axes.windows[axis]
    sizes = tile_sizes(target, axes, target.l1 // (3 * partial_size))
    others = math.prod(ceil_div(n, sizes[a]) for a, n in axes.outputs.items() if a != axis)
    share = ceil_div(windows.outputs, ceil_div(target.cores, others))
    tall = maximum(sizes[axis], tuning.RUNNING_OVERLAPS * windows.overlap)
    return sizes | {
        axis: even_tile(windows.outputs, minimum(tall, maximum(share, windows.overlap)))
    }


def _within_scratch(
    target: Target, axes: Axes, sizes: Nest, first: str, partial_size: int
) -> dict[str, Size]:
    """With many cores, halve the tiles of large windows, though their halos then take longer."""
    halos = [axis for axis, each in axes.windows.items() if axis != first and each.overlap]
    if len(halos) < 2:
        return dict(sizes)
    room, sizes = tuning.scratch_per_core(target, 8 * axes.volume) // partial_size, dict(sizes)
    for axis in halos * 2:
        halved = volume(sizes | {a: axes.windows[a].most_inputs(sizes[a]) for a in halos}) > room
        sizes[axis] = where(halved, ceil_div(sizes[axis], 2), sizes[axis])
    return sizes


def _scanned_tiles(
    builder: Builder, axes: Axes, axis: str, partial_size: int, moved: Size, tiles: Loops
) -> tuple[PoolTile, Size]:
    """Within a chunk, tiles follow each other along `axis`, and the scan keeps its totals."""
    target, windows = builder.target, axes.windows[axis]
    elements = target.l1 // (3 * partial_size)  # a row, and what a sweep makes of it, stay in L1
    sizes = tile_sizes(target, axes, elements, {axis: segments_of(windows).outputs})
    sizes = _within_scratch(target, axes, sizes, axis, partial_size)
    nest = {a: size for a, size in axes.outputs.items() if a != axis} | {axis: windows.outputs}
    outputs = cut(nest, sizes, tiles).in_order(list(axes.outputs))
    length = minimum(tuning.CHUNK_WINDOWS * (windows.overlap + 1), windows.outputs)
    chunks = round_up(maximum(1, tiles.total // ceil_div(length, sizes[axis])), target.cores)
    chunks = minimum(chunks, tiles.total, tuning.row_tiles(target, moved))
    continues = (outputs.numbers.get(axis, 0) > 0) & (tiles.total * CHUNK // chunks != TILE)
    return PoolTile(builder, axes, outputs, [axis], continues), chunks
