"""Stages that move a tile: conversions, plain copies, and transpositions through registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.kernels.index_table import IndexTable
from primnorm._family.reordering.kernels.next_tile import NextTile
from primnorm._family.reordering.kernels.transpose import MOST_INTERLEAVED, PACKED_RUN, Transpose
from primnorm._fusion.epilogue import Epilogue, Source, long_formulas
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, minimum, same, where
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.tiles import Loops, Tile, uncut
from primnorm._plan.views import (
    Nest,
    View,
    innermost,
    lookahead_of,
    map_views,
    merged,
    views_in,
    volume,
)
from primnorm._simd.formats import INT64, UINT8, Format, unsigned

T = TypeVar("T")

_ENDLESS = 1 << 60
ONCE = 0  # the key of a stage that each thread runs for its first tile only


class Padding(NamedTuple):
    """The target's last axis, and how much of it the source has. The rest is zeroed."""

    axis: str
    real: int


def raw(view: View) -> View:
    return view.but(stored=unsigned(view.stored.bits), loaded=None, slack="none")


def descends(view: View, axis: str) -> bool:
    stride = view.stride(axis)
    return not same(abs(stride), stride) and bool(stride < 0)  # a dense array needs no guard


def flipped(operands: T, axis: str, size: Size) -> T:
    """A view, or all views in a record, with an axis that runs the other way."""

    def flip(view: View) -> View:
        if not view.varies_along(axis):
            return view
        return view.at({axis: size - 1}).but(strides={**view.strides, axis: -view.stride(axis)})

    return map_views(operands, flip)


def any_strides(view: View) -> View:
    """So that the kernel reads them from its args, whatever they are now."""
    return view.but(strides={"": 0, **view.strides})


def _lookahead(
    x: View,
    distance: Size = 0,
    row_bytes: Size = 0,
    pitch: Size = 0,
    halves: int = 0,
    strides: Nest | None = None,
) -> NextTile:
    """It stays where it is as the kernel loops, unless it is given `strides`."""
    start = x.but(
        stored=UINT8,
        streams=None,
        strides=strides or {},
        access="dense",
        slack="none",
        is_scratch=False,
    )
    operands = lookahead_of([start], row_bytes > 0, distance).operands
    return NextTile(operands=operands, row_bytes=row_bytes, pitch=pitch, halves=halves)


def next_tile(
    x: View, tile: Tile, source_order: Sequence[str], half: int | None = None
) -> NextTile:
    """What a stage prefetches of the tile after `x`: all, or the first or second half."""
    jump = tile.to_next(x)
    row_bytes, pitch, second_half = x.stored.size, 0, 0
    for axis in (axis for axis in reversed(source_order) if not same(tile.largest[axis], 1)):
        if x.stride(axis) != row_bytes:
            pitch = x.stride(axis)
            second_half = tile.largest[axis] // 2 * pitch
            break
        row_bytes *= tile.largest[axis]
        second_half = row_bytes // 2
    return _lookahead(
        x, jump + (second_half if half else 0), row_bytes, pitch, int(half is not None)
    )


def copying(x: View, y: View) -> Convert:
    return Convert(source=Source(x=raw(x)), epilogue=Epilogue(y=raw(y)))


def _is_copy(conversion: Convert) -> bool:
    x, y, *others = views_in(conversion)
    return not others and x.stored == y.stored and not conversion.epilogue.has_arithmetic


def with_ends(conversion: Convert, x: View | None = None, y: View | None = None) -> Convert:
    source = replace(conversion.source, x=x or conversion.source.x)
    epilogue = replace(conversion.epilogue, y=y or conversion.epilogue.y)
    return replace(conversion, source=source, epilogue=epilogue)


def convert_stage(
    builder: Builder,
    conversion: Convert,
    nest: Nest,
    tiles: Loops | None = None,
    streams: Size = False,
    lookahead: NextTile | None = None,
) -> Stage:
    """Accesses are decided at run time, so that one kernel serves all shapes and strides."""
    x, y = (v.but(access="any", slack="none") for v in (conversion.source.x, conversion.epilogue.y))
    conversion = map_views(
        with_ends(conversion, x, y.but(streams=streams)),
        lambda view: any_strides(view) if view.access == "any" else view,
    )
    if lookahead is None:  # a little further along `x`, wherever that is then
        lookahead = _lookahead(
            x, tuning.COPY_LOOKAHEAD, where(streams, _ENDLESS, 0), strides=x.strides
        )
    target, is_copy = builder.target, _is_copy(conversion)
    if is_copy:
        target = target._replace(register=min(target.register, tuning.WIDEST_COPY))
    lookahead = map_views(lookahead, any_strides)
    conversion = replace(conversion, lookahead=lookahead, by_registers=is_copy)
    size = max(x.in_registers.size, y.in_registers.size)
    unroll = tuning.unroll_with(target, long_formulas(conversion.epilogue.post_ops))
    return elementwise_stage(target, conversion, nest, size, unroll, tiles, is_general=True)


def zeros_stage(builder: Builder, y: View, nest: Nest, tiles: Loops | None = None) -> Stage:
    """Copy from a short row of zeros if one will do, since that is quicker than repeating one."""
    nest, stored = merged(nest, [y]), raw(y).stored
    row, length = list(nest.items())[-1] if nest else ("", 1)
    if is_fixed(length) and length <= tuning.LONGEST_ZEROS:
        zeros = builder.constant(np.zeros(length), stored, [row])
    else:
        zeros = builder.constant(0, stored)
    return convert_stage(builder, copying(zeros, y), nest, tiles)


def index_table(
    builder: Builder, nest: Nest, weights: Mapping[str, Size], stored: Format, real: Size = None
) -> tuple[View, Stage]:
    """A table in scratch, with the weighted sum of its indices, and the stage that fills it."""
    table, levels = builder.scratch(nest, stored), innermost(list(nest), IndexTable.levels)
    kernel = IndexTable(
        table=any_strides(table).but(access="dense", slack="write"),
        weights=tuple(weights.get(axis or "", 0) for axis in levels),
        real=real,
    )
    stage = make_stage(
        kernel, nest, levels, tuning.row_shape(builder.target, stored.size, unroll=1)
    )
    return table, replace(stage, key=ONCE)


def contiguous_axis(nest: Nest, view: View, element: Size, taken: Sequence[str] = ()) -> str | None:
    """The axis along which pieces of `element` bytes follow each other."""
    free = (axis for axis, size in nest.items() if axis not in taken and not same(size, 1))
    return next((axis for axis in free if view.stride(axis) == element), None)


def _sides(tile: Tile, x: View, y: View, group: Size, shared: list[str]) -> list[list[str]]:
    """The axes of the columns, contiguous in `x`, and of the rows, contiguous in `y`.

    Each side grows outwards while it is short, the shorter side first.
    """
    columns, rows = list[str](), list[str]()
    growing = [(columns, x), (rows, y)]
    while growing:
        offers = []
        for side, view in growing:
            length, taken = volume(tile.largest, side), [*shared, *columns, *rows]
            is_open = len(side) < IndexTable.levels and not (side and side[0] in tile.starts)
            axis = contiguous_axis(tile.largest, view, group * length, taken) if is_open else None
            if axis and length < tuning.ENOUGH_FOR_A_SIDE:
                offers.append((length, axis, side, view))
        growing = [(side, view) for _, _, side, view in offers]
        if offers:
            _, axis, side, _ = min(offers, key=lambda offer: offer[0])
            side.insert(0, axis)
    return [columns, rows]


def _is_packed(tile: Tile, side: list[str], across: list[str], view: View) -> Size:
    """Whether the lines of one side follow each other in `view`, each with all of the other."""
    is_packed: Size = not any(axis in tile.starts for axis in across)
    pitch = view.stored.size * volume(tile.largest, across)
    for axis in reversed(side):
        is_packed &= view.stride(axis) == pitch
        pitch *= tile.largest[axis]
    return is_packed


def _packed_part(tile: Tile, columns: list[str], rows: list[str]) -> list[str]:
    """The axes of the columns along which the target has to be packed, to be interleaved."""
    if len(columns) < 2 or not is_fixed(run := tile.largest[columns[-1]]):
        return columns
    goes_by_runs = run % PACKED_RUN == 0 and volume(tile.largest, rows) >= MOST_INTERLEAVED
    return columns[-1:] if goes_by_runs else columns


def _tabled(tile: Tile, side: list[str], across: list[str], is_packed: Size, lanes: int) -> Nest:
    """The offsets of one side that are read. Packed pixels need none once they fill a register."""
    nest, channels = {axis: tile.largest[axis] for axis in side}, volume(tile.largest, across)
    if len(side) == 1 and is_packed & (channels > 1) & (channels < MOST_INTERLEAVED):
        # If this side is short too, it may be the one that the kernel takes for the channels.
        return {side[0]: minimum(nest[side[0]], max(lanes, MOST_INTERLEAVED))}
    return nest


def transposition_stages(
    builder: Builder,
    x: View,
    y: View,
    tile: Tile,
    streams: bool = False,
    lookahead: NextTile | None = None,
    padding: Padding | None = None,
) -> list[Stage]:
    """Move one tile. The first stages fill the tables of its offsets."""
    size = x.stored.size
    group, shared = size, []
    if (axis := contiguous_axis(tile.largest, x, size)) and y.stride(axis) == size:
        group, shared = size * tile.largest[axis], [axis]
        if axis in tile.starts or group >= tuning.LONGEST_GROUP:  # plain runs after all
            return [convert_stage(builder, copying(x, y), tile.sizes)]
    columns, rows = _sides(tile, x, y, group, shared)
    source_is_packed = not (padding or shared) and _is_packed(tile, rows, columns, x)
    target_is_packed = not shared and _is_packed(tile, _packed_part(tile, columns, rows), rows, y)
    shape = tuning.row_shape(builder.target, size)
    tabled = _tabled(tile, columns, rows, target_is_packed, shape.width)
    column_offsets, fill_columns = index_table(builder, tabled, y.strides, INT64, _ENDLESS)
    tabled = _tabled(tile, rows, columns, source_is_packed, shape.width)
    real_rows = padding.real if padding else _ENDLESS
    row_offsets, fill_rows = index_table(builder, tabled, x.strides, INT64, real_rows)
    zeros = (
        builder.table({"column": volume(tile.largest, columns)}, x.stored, True) if padding else x
    )
    others = {axis: n for axis, n in tile.sizes.items() if axis not in (*shared, *columns, *rows)}
    kernel = Transpose(
        x=any_strides(raw(x)).but(access="dense"),
        y=any_strides(raw(y)).but(access="dense", streams=streams),
        column_offsets=column_offsets.but(strides={}),
        row_offsets=row_offsets.but(strides={}),
        zeros=raw(zeros).but(strides={}),
        are_spaced_evenly=len(rows) == len(columns) == 1 and not padding,
        row_pitch=x.stride(rows[-1] if rows else None),
        column_pitch=y.stride(columns[-1] if columns else None),
        group_bytes=group,
        rows_alias=bool(rows) and x.stride(rows[-1]) % (2 * tuning.ALIASING) == 0,
        streams=streams,
        source_is_packed=source_is_packed,
        target_is_packed=target_is_packed,
        columns_ascend=not any(descends(y, axis) for axis in columns),
        is_padded=padding is not None,
        may_overread=x.slack != "none",
        lookahead=lookahead or _lookahead(x),
    )
    nest = {**others, "column": volume(tile.sizes, columns), "row": volume(tile.sizes, rows)}
    levels = [
        *innermost([axis for axis in others if not same(others[axis], 1)], 2),
        "column",
        "row",
    ]
    stage = make_stage(kernel, nest, levels, shape)
    return [fill_columns, fill_rows, stage]


def transposition_companions(builder: Builder, view: View) -> list[Stage]:
    """Every kernel that `transposition_stages` can use for such elements."""
    return [
        convert_stage(builder, copying(view, view), {}),
        *transposition_stages(builder, view, view, uncut({})),
    ]
