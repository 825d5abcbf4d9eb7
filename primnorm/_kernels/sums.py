"""The reductions of a norm: two sums for each cell, along contiguous memory or across it.

The option `terms` says what is summed:

    moments     x - pivot, and its square
    squares     the same about 0, for RMS norm
    gradients   the weighted gradient u, and u * centered x
    parameters  the gradient g, and g * normalized x

Short runs are summed in the arithmetic's type and then added up in float64. Moments whose pivot
turns out far from the mean, or whose squares leave float32's range, are summed again in float64.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.epilogue import real_value
from primnorm._kernels.normalize import centered, normalized, upstream, weighted_upstream
from primnorm._runtime.dtypes import FLOAT32, FLOAT64
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Span, span, whole
from primnorm._simd.bridge import inline, opener
from primnorm._simd.shuffles import fold_sum, tree
from primnorm._simd.vector import Vector, constant, count_true, fma, minimum, where

Sums = tuple[Vector, Vector]

RUN = 32  # terms that one lane adds before they move to float64
SAMPLES = 8  # elements whose mean is the pivot


def sums_along(spec: KernelSpec) -> Kernel:
    """For a box of (cells, segments, length), sum over the last two."""
    open_box, wide, narrow, may_redo = opener(spec), spec.wide, spec.narrow, _may_redo(spec)
    stretch, wide_lanes, lanes = RUN * wide, wide * spec.period, narrow * spec.period

    def kernel(frame: int) -> int:
        box = open_box()
        cells, segments, length = box.sizes
        for cell in range(cells):
            pivot = _pivot_along(box, cell)
            total = _no_sums(_widened(pivot), lanes)
            many, few, pending = _no_sums(pivot, wide_lanes), _no_sums(pivot, lanes), 0
            for segment in range(segments):
                p = box[cell, segment]
                for start in range(0, length, stretch):
                    stop = minimum(start + stretch, length)
                    unrolled = stop - (stop - start) % wide
                    for i in range(start, unrolled, wide):
                        _prefetch(p, whole(i, wide), box.lookahead)
                        many = _add_terms(many, p, whole(i, wide), pivot)
                    for i in range(unrolled, stop, narrow):
                        few = _add_terms(few, p, span(i, stop, narrow), pivot)
                    pending += stop - start + 3 * wide
                    if 2 * pending >= stretch or (segment == segments - 1 and stop == length):
                        total = _add_widened(total, _joined(many, few))
                        many, few, pending = _no_sums(pivot, wide_lanes), _no_sums(pivot, lanes), 0
            sums = _per_cell(box, total)
            if may_redo and _is_doubtful(box, sums, segments * length, whole(0, 1)):
                total = _no_sums(_widened(pivot), lanes)
                for segment in range(segments):
                    for i in range(0, length, narrow):
                        at = span(i, length, narrow)
                        total = _add_terms(total, box[cell, segment], at, _widened(pivot))
                sums = _per_cell(box, total)
            _begin(box[cell], whole(0, 1), pivot, segments * length)
            _deposit(box[cell], whole(0, 1), sums, False)
        return 0

    return kernel


def sums_across(spec: KernelSpec) -> Kernel:
    """For a box of (planes, rows, cells), sum over the rows."""
    open_box, wide, may_redo = opener(spec), spec.wide, _may_redo(spec)

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, cells = box.sizes
        for plane in range(planes):
            table = box[plane]
            for top in range(0, rows, RUN):  # a few rows at a time, to walk memory nearly in order
                for i in range(0, cells, wide):
                    at = span(i, cells, wide)
                    if top == 0:
                        _begin(table, at, _pivot_across(box, plane, at), rows)
                    pivot = _stored_pivot(table, at)
                    sums = _no_sums(pivot, wide)
                    for row in range(top, minimum(top + RUN, rows)):
                        _prefetch(box[plane, row], at, box.lookahead)
                        sums = _add_terms(sums, box[plane, row], at, pivot, False)
                    _deposit(table, at, sums, top > 0)
            for i in range(0, cells if may_redo and rows else 0, wide):
                at = span(i, cells, wide)
                if _is_doubtful(box, _stored_sums(table, at), rows, at):
                    exact_pivot = _widened(_stored_pivot(table, at))
                    exact = _no_sums(exact_pivot, wide)
                    for row in range(rows):
                        exact = _add_terms(exact, box[plane, row], at, exact_pivot, False)
                    _deposit(table, at, exact, False)
        return 0

    return kernel


def _may_redo(spec: KernelSpec) -> bool:
    return spec.option("terms") in ("moments", "squares") and spec.operand("x").loaded == FLOAT32


@inline
def _add_terms(sums: Sums, p: Cursor, at: Span, pivot: Vector, along: bool = True) -> Sums:
    """The pivot's type is the one to sum in. Missing lanes matter only if lanes are folded."""

    def kept(value: Vector) -> Vector:
        value = value.astype(pivot.element)
        return at.keep(value) if along else value

    first, second = sums
    match p.spec.option("terms"):
        case "squares":
            value = kept(real_value(p, at))
            return first, fma(value, value, second)
        case "moments":
            term = factor = kept(real_value(p, at).astype(pivot.element) - pivot.tile(first.lanes))
        case "gradients":
            term, factor = kept(weighted_upstream(p, at)), kept(centered(p, at))
        case _:
            term, factor = kept(upstream(p, at)), kept(normalized(p, at))
    return first + term, fma(term, factor, second)


@inline
def _is_doubtful(box: Box, sums: Sums, count: Vector, at: Span) -> Vector:
    first, second = sums
    scaled = second * count
    # The variance is what is left of the squares after the pivot's distance: at least a third.
    sound = (3 * first * first <= 2 * scaled) & (second < 1e38)
    if box.spec.operand("x").stored.limits[1] > 1e30:  # only these have squares that underflow
        sound &= second > count.astype(FLOAT64) * 1e-30
    return count_true(at.keep(where(sound, constant(0, FLOAT64), 1)) != 0) != 0


def _mean_of(samples: list[Vector]) -> Vector:
    """Dividing first cannot overflow, and a tree of equal values gives that value exactly."""
    return tree(Vector.__add__, [sample * (1 / SAMPLES) for sample in samples])


def _zero(box: Box | Cursor, steps: int) -> Vector:
    return constant(0, box.spec.operand("x").loaded, steps * box.spec.period)


@inline
def _pivot_along(box: Box, cell: Vector) -> Vector:
    if box.spec.option("terms") != "moments":
        return _zero(box, 1)
    _, segments, length = box.sizes
    places = ((segments * k >> 3, length * k >> 3) for k in range(SAMPLES))
    return _mean_of([real_value(box[cell, segment], whole(i, 1)) for segment, i in places])


@inline
def _pivot_across(box: Box, plane: Vector, at: Span) -> Vector:
    if box.spec.option("terms") != "moments":
        return _zero(box, at.steps)
    return _mean_of([real_value(box[plane, box.sizes[1] * k >> 3], at) for k in range(SAMPLES)])


@inline
def _stored_pivot(p: Cursor, at: Span) -> Vector:
    return p.pivot[at] if p.spec.has("pivot") else _zero(p, at.steps)


@inline
def _stored_sums(p: Cursor, at: Span) -> Sums:
    return p.first[at], p.second[at]


@inline
def _no_sums(pivot: Vector, lanes: int) -> Sums:
    return constant(0, pivot.element, lanes), constant(0, pivot.element, lanes)


@inline
def _widened(value: Vector) -> Vector:
    return value.astype(FLOAT64)


@inline
def _joined(many: Sums, few: Sums) -> Sums:
    return fold_sum(many[0], few[0].lanes) + few[0], fold_sum(many[1], few[1].lanes) + few[1]


@inline
def _add_widened(total: Sums, sums: Sums) -> Sums:
    return total[0] + _widened(sums[0]), total[1] + _widened(sums[1])


@inline
def _per_cell(box: Box, total: Sums) -> Sums:
    return fold_sum(total[0], box.spec.period), fold_sum(total[1], box.spec.period)


@inline
def _begin(p: Cursor, at: Span, pivot: Vector, count: Vector) -> None:
    if p.spec.has("pivot"):
        p.pivot[at] = pivot
        p.count[at] = count.astype(FLOAT64)


@inline
def _deposit(p: Cursor, at: Span, sums: Sums, adds: Vector | bool) -> None:
    """Store sums in the table, or add them to it. With `accumulates`, always add."""
    for pointer, value in zip((p.first, p.second), map(_widened, sums), strict=True):
        if p.spec.option("accumulates"):
            value += pointer.reload(at)
        elif isinstance(adds, Vector):
            value += where(adds, pointer.reload(at), 0)
        pointer[at] = value


@inline
def _prefetch(p: Cursor, at: Span, ahead: Vector) -> None:
    for name in p.spec.option("prefetched", ()):
        getattr(p, name).prefetch(at, ahead)
