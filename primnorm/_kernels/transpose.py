"""The kernel that transposes elements of one size, through register tiles.

Its box is (volumes, planes, columns, rows). The source is contiguous along the columns, and a table
gives each row's offset in it, or says to read `zeros`. The target is contiguous along the rows, and
a table gives each column's offset. Tiles at an edge move back to overlap their neighbours, so none
is partial.

With `streams`, tiles as long as a cache line of the target bypass the cache. The target's rows must
then be whole lines. If it also fetches, it goes down the rows first, to write each in order.

With a `group` of more bytes than an element, such as a pixel's channels, groups move whole.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.fetching import fetch, first_fetch
from primnorm._runtime.frame import CACHE_LINE, SMALLEST_STREAMED, ZERO_ROW, KernelSpec
from primnorm._simd.box import Box, Cursor, Pointer
from primnorm._simd.bridge import inline, opener
from primnorm._simd.memory import as_number, copy_short
from primnorm._simd.shuffles import HALF_LINE, concatenate, every, interleave, transpose_squares
from primnorm._simd.spans import whole
from primnorm._simd.vector import Vector, minimum, where


def transpose(spec: KernelSpec) -> Kernel:
    open_box, size, lanes = opener(spec), spec.operand("x").stored.size, spec.narrow
    side = HALF_LINE // size
    broad = max(side, 8)  # enough columns to repay finding the rows
    # Squares of three sizes, so that few shapes are left to move element by element.
    middle, small = min(side, 8), min(side, 4)
    open_streaming, can_stream = opener(_streaming(spec)), size >= SMALLEST_STREAMED
    line = CACHE_LINE // size if can_stream else side
    line_tile, broad_tile = side * line, broad * lanes

    def kernel(frame: int) -> int:
        box = open_box()
        volumes, planes, columns, rows = box.sizes

        def sweep(p, move, tile_columns, tile_rows):  # type: ignore[no-untyped-def]
            for top in range(0, rows, tile_rows):
                row = minimum(top, rows - tile_rows)
                for left in range(0, columns, tile_columns):
                    column = minimum(left, columns - tile_columns)
                    move(p, column, row, tile_columns, tile_rows)

        fetching, is_far = first_fetch(), box.ahead_length > 0
        for plane in range(volumes * planes):
            p = box[plane // planes, plane % planes]
            unzips = columns if box.source_is_packed and rows >= lanes else 0
            zips = rows if box.target_is_packed and columns >= lanes else 0
            if box.group > size:
                for row in range(rows):
                    for column in range(columns):
                        _move_group(p, column, row)
            elif can_stream and box.streams and columns >= side and rows >= line:
                q = open_streaming()[plane // planes, plane % planes]
                across, down = (columns + side - 1) // side, (rows + line - 1) // line
                for outer in range(across if is_far else down):
                    for inner in range(down if is_far else across):
                        left, top = (outer, inner) if is_far else (inner, outer)
                        if is_far:
                            fetching = fetch(box, fetching, line_tile)
                        column, row = minimum(left * side, columns - side), top * line
                        _transpose_tile(q, column, minimum(row, rows - line), side, line)
            elif unzips == 2:
                sweep(p, _deinterleave, 2, lanes)
            elif unzips == 3:
                sweep(p, _deinterleave, 3, lanes)
            elif zips == 2:
                sweep(p, _interleave, lanes, 2)
            elif zips == 3:
                sweep(p, _interleave, lanes, 3)
            elif side > 4 and unzips == 4:
                sweep(p, _deinterleave, 4, lanes)
            elif zips == 4:
                sweep(p, _interleave, lanes, 4)
            elif (
                columns >= side
                and rows >= lanes
                and (columns < broad or (rows % lanes and rows < 4 * lanes))
            ):
                # Down first, so that a line which two tiles share is still at hand for the second.
                for left in range(0, columns, side):
                    for top in range(0, rows, lanes):
                        column, row = minimum(left, columns - side), minimum(top, rows - lanes)
                        _transpose_tile(p, column, row, side, lanes)
            elif columns >= broad and rows >= lanes:
                for top in range(0, rows, lanes):
                    for left in range(0, columns, broad):
                        if is_far:
                            fetching = fetch(box, fetching, broad_tile)
                        column, row = minimum(left, columns - broad), minimum(top, rows - lanes)
                        _transpose_tile(p, column, row, broad, lanes)
            elif columns >= middle and rows >= middle:
                sweep(p, _transpose_tile, middle, middle)
            elif small < middle and columns >= small and rows >= small:
                sweep(p, _transpose_tile, small, small)
            else:
                sweep(p, _transpose_tile, 1, 1)
        return 0

    return kernel


def _streaming(spec: KernelSpec) -> KernelSpec:
    return spec._replace(operands=tuple(o._replace(streams=o.name == "y") for o in spec.operands))


def _source(p: Cursor, row: Vector | int) -> Pointer:
    box = Box(p.spec)
    offset = box[0, 0, 0, row].row_offset.scalar
    to_zeros = as_number(box[0].zeros.address) - as_number(p.x.address)
    return p.x + where(offset == ZERO_ROW, to_zeros, offset)


def _target(p: Cursor, column: Vector | int) -> Pointer:
    return p.y + (Box(p.spec)[0].column_offset + column * 8).scalar


@inline
def _transpose_tile(p: Cursor, column: Vector, row: Vector, columns: int, rows: int) -> None:
    """Rows that are a square's side apart share a register, so no shuffle crosses its halves."""
    size, sources = p.x.operand.stored.size, [_source(p, row + k) for k in range(rows)]
    side = min(columns, HALF_LINE // size)
    for left in range(0, columns, side):
        pieces = [source.load_raw(whole(column + left, side)) for source in sources]
        lines = transpose_squares([concatenate(pieces[k::side]) for k in range(side)])
        for k, line in enumerate(lines):
            _target(p, column + left + k).store_raw(whole(row, rows), line)


@inline
def _deinterleave(p: Cursor, _: Vector, row: Vector, columns: int, rows: int) -> None:
    packed = p.x.load_raw(whole(row * columns, rows * columns))
    for k in range(columns):
        _target(p, k).store_raw(whole(row, rows), every(packed, columns, k))


@inline
def _interleave(p: Cursor, column: Vector, _: Vector, columns: int, rows: int) -> None:
    lines = [_source(p, k).load_raw(whole(column, columns)) for k in range(rows)]
    p.y.store_raw(whole(column * rows, columns * rows), interleave(lines))


@inline
def _move_group(p: Cursor, column: Vector, row: Vector) -> None:
    group = Box(p.spec).group
    target, source = _target(p, column) + row * group, _source(p, row) + column * group
    copy_short(target.address, source.address, group)
