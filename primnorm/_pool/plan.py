"""Plans a pool.

The result is cut into tiles, which threads share. A thread takes its tile through a few *passes*,
each of which pools some axes, and hands its partials to the next in scratch. The kind of window
says what a partial is; nothing here depends on that.

As a rule that is one phase. If windows are very long, or too few to occupy the threads, a first
phase pools parts of each window, and a second joins their partials.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from primnorm._family.reordering.repacking import LoosePixels, loose_pixels
from primnorm._family.windows import Parts, identity, joining
from primnorm._fusion.epilogue import Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import is_fixed
from primnorm._plan.tiles import Loops
from primnorm._plan.views import views_in, volume
from primnorm._pool.in_lanes import are_planes_tiny, pool_planes_in_lanes
from primnorm._pool.kinds.base import Kind
from primnorm._pool.long_windows import parts_to_share
from primnorm._pool.problem import PoolProblem
from primnorm._pool.schedule import cut_tiles
from primnorm._pool.stages.tile import compute_tile, into_partials, pool_tile, repack_tile


def plan_pool(builder: Builder, kind: Kind, problem: PoolProblem) -> None:
    problem = _with_windows_merged(kind, problem)
    problem = _with_streaming_stores(builder, problem)
    if problem.source.scale:
        kind, problem = _with_dequantization(kind, problem)
    elif problem.source.steps:
        problem = replace(problem, prologue=compute_tile)
    elif not problem.prologue and (pixels := _loose_pixels(builder, problem)):
        problem = replace(problem, prologue=partial(repack_tile, pixels))
    kind, problem = kind.with_arithmetic(builder, problem)  # for the elements that it now reads
    if kind.has_any_shape and (parts := parts_to_share(builder, problem.axes)):
        problem = _add_phase_for_parts(builder, kind, problem, parts)
        kind = kind.for_joining()
    _add_phase(builder, kind, problem)


def _with_windows_merged(kind: Kind, problem: PoolProblem) -> PoolProblem:
    """A global pool over contiguous rows, for one, becomes that of a single long row."""
    views = list(views_in((problem.source, problem.delivery)))
    axes = problem.axes.with_windows_merged(
        list(views_in(problem.source)), views, kind.position_units or {}
    )
    return replace(problem, axes=axes)


def _with_streaming_stores(builder: Builder, problem: PoolProblem) -> PoolProblem:
    """Stores bypass the cache if the result would not stay there."""
    axes, epilogue = problem.axes, problem.delivery.epilogue
    if epilogue is None:  # only an argmax is stored, for a backward pass
        return problem
    read = volume(axes.inputs) * problem.source.x.stored.size
    written = volume(axes.outputs) * epilogue.y.stored.size
    y = epilogue.y.but(streams=tuning.is_beyond_cache(builder.target, read + written))
    return replace(problem, delivery=replace(problem.delivery, epilogue=replace(epilogue, y=y)))


def _with_dequantization(kind: Kind, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
    """Pool the stored integers, and dequantize only the results, if that is equivalent.

    It is for a maximum or an average with a positive scale. Otherwise dequantize each tile of
    elements into scratch, before the first pass.
    """
    source = problem.source
    if problem.has_positive_scale and kind.takes_codes(source):
        kind = replace(kind, scale=source.scale, zero_point=source.zero_point)
        return kind, replace(problem, source=Source(x=source.x))
    source = replace(source, x=source.x.but(loaded=problem.arithmetic))
    return kind, replace(problem, source=source, prologue=compute_tile)


def _loose_pixels(builder: Builder, problem: PoolProblem) -> LoosePixels | None:
    """Such as RGB within RGBA, which kernels would load lane by lane."""
    axes = problem.axes
    if not is_fixed(axes.channels) or axes.channels > tuning.MOST_COLOURS:
        return None
    return loose_pixels(
        builder, {axes.row: axes.inputs[axes.row], **axes.channel}, problem.source.x
    )


def _add_phase_for_parts(
    builder: Builder, kind: Kind, problem: PoolProblem, parts: dict[str, Parts]
) -> PoolProblem:
    """Pool each part of very long windows into a table. Returns the problem of joining those."""
    axes = problem.axes
    in_parts = replace(axes, windows={**axes.windows, **parts})
    # One for each component of a partial, such as a sum and a count.
    tables = [builder.table(in_parts.outputs, stored) for stored in kind.formats]
    to_tables = replace(problem, axes=in_parts, delivery=into_partials(tables))
    _add_phase(builder, kind.for_parts(), to_tables)
    # Along the other axes nothing is left to pool, so their windows have one element.
    windows = {
        axis: joining(parts[axis]) if axis in parts else identity(each.outputs)
        for axis, each in axes.windows.items()
    }
    return replace(
        problem,
        axes=replace(axes, windows=windows),
        source=Source(x=tables[0]),
        source_others=tuple(tables[1:]),
        prologue=None,
    )


def _add_phase(builder: Builder, kind: Kind, problem: PoolProblem) -> None:
    passes = kind.passes(builder, problem)
    tiles = Loops.over_tiles()  # whoever cuts the tiles adds the loops over them
    # In bytes moved: each element, and about two more for its share of the result.
    work = problem.axes.volume * (max(problem.source.x.stored.size, kind.accumulator.size) + 2)
    if are_planes_tiny(builder, problem, passes):  # then a vector holds one pixel of many planes
        stages = pool_planes_in_lanes(builder, kind, problem, tiles)
        builder.add_phase(stages, work * tuning.IN_LANES_WORK, tiles.total)
    else:
        tile, chunks = cut_tiles(builder, problem, kind, passes, work, tiles)
        builder.add_phase(pool_tile(tile, kind, problem, passes), work, tiles.total, chunks)
