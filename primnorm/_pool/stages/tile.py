"""Takes a tile through its passes, with scratch between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from primnorm._family.reordering.repacking import LoosePixels, repacking_stages
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue, Source, long_formulas
from primnorm._plan import tuning
from primnorm._plan.stage import Stage, elementwise_stage
from primnorm._plan.views import View
from primnorm._pool.kernels.across import PoolAcross
from primnorm._pool.kernels.along import PoolCopy, PoolGathered, PoolRadix, PoolRuns, PoolSliding
from primnorm._pool.kernels.base import Delivery, PoolKernel
from primnorm._pool.kernels.blocks import PoolBlocks
from primnorm._pool.kernels.prefixes import PoolPrefixes
from primnorm._pool.kernels.ranking import SearchWindows, SortWindows
from primnorm._pool.kernels.running import PoolRunning
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.kernels.weighing import WeighAcross, WeighAlong
from primnorm._pool.kinds.base import Kind
from primnorm._pool.passes import Pass
from primnorm._pool.problem import PoolProblem
from primnorm._pool.stages import across, along, ranking, weighing
from primnorm._pool.stages.pass_plan import PassPlan, scratch_margins
from primnorm._pool.tables import TileTables
from primnorm._pool.tiling import PoolTile

STAGE_MAKERS: dict[type[PoolKernel], Callable[[PassPlan], Stage | list[Stage]]] = {
    PoolCopy: across.copy_stage,
    PoolAcross: across.across_stage,
    PoolScan: across.scan_stage,
    PoolBlocks: along.blocks_stage,
    PoolSliding: along.sliding_stage,
    PoolRadix: along.radix_stage,
    PoolPrefixes: along.prefixes_stage,
    PoolRunning: along.running_stage,
    PoolGathered: along.gathered_stage,
    PoolRuns: along.runs_stage,
    WeighAcross: weighing.across_stage,
    WeighAlong: weighing.along_stage,
    SortWindows: ranking.sorting_stages,
    SearchWindows: ranking.searching_stages,
}


def pool_tile(
    tile: PoolTile, kind: Kind, problem: PoolProblem, passes: Sequence[Pass]
) -> list[Stage]:
    """The stages from the problem's source to its delivery.

    Either may be this tile's scratch, if other stages of the phase come before or after.
    """
    inputs = tile.inputs.of_arrays((problem.source.x, *problem.source_others))
    stages, elements = list[Stage](), inputs[0]
    if problem.prologue:
        stages, elements = problem.prologue(tile, problem.source)
        inputs = (elements,)
    tables = TileTables(tile, kind.accumulator.size, passes)
    pooled = {axis for axis, each in tile.windows.items() if each.is_identity}  # or as good as
    for number, (kernel, axes) in enumerate(passes):
        pooled |= set(axes)
        is_last_here = number == len(passes) - 1
        if is_last_here:
            own_kind, delivery = tile.outputs.of_arrays(
                (kind.with_tables(tables), problem.delivery)
            )
        else:
            margins = scratch_margins(tile, kind, passes[number + 1])
            own_kind = kind
            delivery = into_partials([tile.scratch(pooled, f, margins) for f in kind.formats])
        unroll = _unroll(tile, kind, kernel, delivery if is_last_here else None)
        # With "wrap" padding, a tile's inputs may lie at both ends of an axis of the array. Unless
        # this pass pools that axis, it takes each end as a box of its own, and scratch joins them.
        wrapping = [] if inputs[0].is_scratch else [a for a in tile.wrapping if a not in pooled]
        for box in tile.boxes(wrapping):
            plan = PassPlan(
                tile=tile,
                tables=tables,
                kind=kind,
                reducer=own_kind.in_pass(number == 0, is_last_here),
                axes=axes,
                pooled=set(pooled),
                nest={**tile.after(pooled).sizes, **box.sizes},
                x=box.source(inputs[0]).but(loaded=kind.accumulator),
                x_others=inputs[1:],
                delivery=box.target(delivery),
                unroll=unroll,
                elements=elements,
            )
            made = STAGE_MAKERS[kernel](plan)
            stages += [s.only_if(box.exists) for s in (made if isinstance(made, list) else [made])]
        inputs = delivery.targets
    return tables.stages() + stages


def into_partials(parts: Sequence[View]) -> Delivery:
    return Delivery(epilogue=Epilogue(y=parts[0]), others=tuple(parts[1:]))


def compute_tile(tile: PoolTile, source: Source) -> tuple[list[Stage], View]:
    """A `Prologue`: the tile's inputs are dequantized, or computed by a formula, into scratch."""
    source, target, stages = tile.inputs.of(source), tile.builder.target, []
    element = source.x.in_registers if source.scale else source.x.stored
    values = tile.scratch((), element).but(slack="read")
    unroll = tuning.unroll_with(target, long_formulas(source.steps))
    for box in tile.boxes(tile.wrapping):
        kernel = Apply(source=box.source(source), epilogue=Epilogue(y=box.target(values)))
        nest, size = {**tile.inputs.sizes, **box.sizes}, element.in_registers.size
        stage = elementwise_stage(target, kernel, nest, size, unroll, is_general=not source.steps)
        stages.append(stage.only_if(box.exists))
    return stages, values


def repack_tile(pixels: LoosePixels, tile: PoolTile, source: Source) -> tuple[list[Stage], View]:
    """A `Prologue`: the tile's inputs go to scratch, where they are dense."""
    x, stages = tile.inputs.of(source.x), []
    packed = tile.scratch((), x.stored).but(slack="read")
    for box in tile.boxes(tile.wrapping):
        part = replace(tile.inputs, sizes={**tile.inputs.sizes, **box.sizes})
        table, move = repacking_stages(
            tile.builder, box.source(x), box.target(packed), part, pixels
        )
        stages += [table, move.only_if(box.exists)]
    return stages, packed


def _unroll(tile: PoolTile, kind: Kind, kernel: type[PoolKernel], results: Delivery | None) -> int:
    """The registers that one step of a pass takes. Finishing the `results` needs some too."""
    unroll = tile.builder.target.unroll
    post_ops = results.epilogue.post_ops if results and results.epilogue else ()
    if post_ops or (results and kind.is_last and kind.finishes_in_floats):
        unroll = tuning.unroll_with(tile.builder.target, long_formulas(post_ops))
        unroll = max(1, unroll * min(4, kind.accumulator.size) // 4)  # small integers become floats
    loops_over_taps = kernel is PoolScan or issubclass(kernel, PoolSliding)
    return min(unroll, kind.most_unroll(loops_over_taps) or unroll)
