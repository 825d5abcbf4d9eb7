"""Scales that vary along a few channels would keep a conversion's runs short, unless repeated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.stages import ONCE, any_strides, raw
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import round_up, same
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.tiles import Loops, Tile, cut
from primnorm._plan.views import Nest, View, innermost, map_views, views_in
from primnorm._simd.spec import RowShape


def with_repeated_scales(
    builder: Builder, conversion: Convert, nest: Nest, tiles: Loops, direct: Sequence[View]
) -> tuple[list[Stage], Convert, Tile] | None:
    """The stages that fill tables, and the conversion of one tile with those, if that pays.

    The ends that are `direct`, and do not go by way of scratch, have to be dense.
    """
    if len(nest) < 2:
        return None
    *others, outer, inner = nest
    ends = conversion.source.x, conversion.epilogue.y
    scales = [v for v in views_in(conversion) if v not in ends and v.varies_along(inner)]
    if not scales or any(v.varies_along(axis) for v in scales for axis in (*others, outer)):
        return None
    if not all(same(v.stride(outer), v.stride(inner) * nest[inner]) for v in direct):
        return None
    repeats = round_up(tuning.REPEATED_SCALES // nest[inner], tuning.SHORT_SCALED_RUN)
    if not (nest[inner] < tuning.SHORT_SCALED_RUN and nest[outer] >= 4 * repeats):
        return None
    tile = cut(nest, dict.fromkeys(others, 1) | {outer: repeats}, tiles)
    repeated, stages = {outer: repeats, inner: nest[inner]}, []

    def in_tile(view: View) -> View:
        if view not in scales:
            return tile.of(view)
        table = builder.scratch(repeated, view.stored).but(slack=view.slack)
        stages.append(repetition_stage(builder, view, table, repeated))
        return table.but(loaded=view.loaded, access="any")

    return stages, map_views(conversion, in_tile), tile


def repetition_stage(builder: Builder, values: View, table: View, nest: Nest) -> Stage:
    """Each thread fills its own table. The kernel is a small one, since few shapes need it."""
    x, y = (any_strides(raw(view)) for view in (values, table))
    kernel = Apply(
        source=Source(x=x.but(access="strided")), epilogue=Epilogue(y=y.but(access="dense"))
    )
    stage = make_stage(kernel, nest, innermost(list(nest), kernel.levels), RowShape(1, 1))
    return replace(stage, key=ONCE)
