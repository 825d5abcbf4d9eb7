"""Layer and RMS norm of rows that fit the cache.

The box is (planes, rows, length). It sums a row before it writes the one before, which hides the
wait for the square root. Without `y` it only finds the statistics, with the same bits, for a
backward pass. With tables of partial sums it only fills those, as a leaner `sums_along`.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.epilogue import finish, real_value
from primnorm._kernels.normalize import affine
from primnorm._kernels.statistics import averaged, moments_of, scaling_of, store_tables
from primnorm._kernels.terms import (
    Sums,
    add_terms,
    add_widened,
    begin,
    deposit,
    is_doubtful,
    joined,
    may_redo,
    no_sums,
    per_cell,
    widened,
)
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Span, overlapping, span, whole
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import choose
from primnorm._simd.shuffles import fold_sum
from primnorm._simd.vector import Vector, constant

Tables = tuple[Vector, ...]

STRETCH = 64  # wide steps that a long row adds up before they move to float64


def normalize_rows(spec: KernelSpec) -> Kernel:
    open_box, wide, narrow, redoes = opener(spec), spec.wide, spec.narrow, may_redo(spec)
    has_tail, is_long, stretch = spec.has_tail, spec.option("is_long", False), STRETCH * wide
    lag = int(spec.has("y") and not is_long)  # two long rows would not fit in L1

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, length = box.sizes
        unrolled = length - length % wide
        for plane in range(planes):
            tables = earlier = _no_tables(box)
            for row in range(rows + lag):
                if row < rows:
                    p = box[plane, row]
                    pivot = _pivot(p, length)
                    total, many = no_sums(widened(pivot), narrow), no_sums(pivot, wide)
                    for i in range(0, unrolled, wide):
                        many = add_terms(many, p, whole(i, wide), pivot)
                        if is_long and (i + wide) % stretch == 0:
                            total = add_widened(total, joined(many, no_sums(pivot, narrow)))
                            many = no_sums(pivot, wide)
                    few = no_sums(pivot, narrow)
                    for i in range(unrolled, length if has_tail else unrolled, narrow):
                        few = add_terms(few, p, span(i, length, narrow), pivot)
                    sums = _of_row(box, total, joined(many, few))
                    if redoes and is_doubtful(box, sums, length, whole(0, 1)):
                        total = no_sums(widened(pivot), narrow)
                        for i in range(0, length, narrow):
                            total = add_terms(total, p, span(i, length, narrow), widened(pivot))
                        sums = per_cell(box, total)
                    tables = _tables(p, pivot, sums, length)
                if row >= lag:
                    p, earlier = box[plane, row - lag], earlier if lag else tables
                    for i in range(0, unrolled, wide):
                        _write(p, whole(i, wide), earlier)
                    for i in range(unrolled, length if has_tail else unrolled, narrow):
                        _write(p, overlapping(i, length, narrow, box.is_out_of_place), earlier)
                earlier = tables
        return 0

    return kernel


@inline
def _of_row(box: Box, total: Sums, rest: Sums) -> Sums:
    first, second = per_cell(box, rest)
    if not box.spec.option("is_long"):
        return widened(first), widened(second)
    return add_widened(per_cell(box, total), (first, second))


@inline
def _pivot(p: Cursor, length: Vector) -> Vector:
    """The mean of the first vector, or the first element if the row is shorter."""
    lanes = p.spec.narrow
    if p.spec.option("terms") != "moments":
        return constant(0, p.x.operand.loaded, 1)
    return choose(  # type: ignore[no-any-return]
        length >= lanes,
        lambda: fold_sum(real_value(p, whole(0, lanes)) * (1 / lanes), 1),
        lambda: real_value(p, whole(0, 1)),
    )


@inline
def _no_tables(box: Box) -> Tables:
    return (constant(0, box.spec.operand("x").loaded),) * 4


@inline
def _tables(p: Cursor, pivot: Vector, sums: Sums, length: Vector) -> Tables:
    at, arithmetic = whole(0, 1), pivot.element
    if p.spec.has("second"):
        begin(p, at, pivot, length)
        deposit(p, at, sums, False)
        return _no_tables(Box(p.spec))
    shift, mean_square = averaged(p, sums[0]), averaged(p, sums[1])
    moments = moments_of(p, at, widened(pivot), shift, mean_square - shift * shift)
    scaling = scaling_of(p, at, moments)
    store_tables(p, at, scaling)
    return tuple(value.astype(arithmetic).lane(0) for value in scaling[:4])


@inline
def _write(p: Cursor, at: Span, tables: Tables) -> None:
    if p.spec.has("y"):
        if "lookahead" in p.spec.parameters:
            p.x.prefetch(at, Box(p.spec).lookahead)
        finish(p, at, affine(p, at, tables))
