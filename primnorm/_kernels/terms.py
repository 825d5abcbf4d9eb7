"""What the reductions of a norm add up, and in which type.

The option `terms` says what is summed:

    moments     x - pivot, and its square
    squares     the same about 0, for RMS norm
    gradients   the weighted gradient u, and u * centered x
    parameters  the gradient g, and g * normalized x

With rows `recent_dbias` and `recent_dweight`, `gradients` adds the terms of `parameters` to those.

Short runs are summed in the arithmetic's type and then added up in float64. Moments whose pivot
turns out far from the mean, or whose squares leave float32's range, are summed again in float64.
"""

from __future__ import annotations

from primnorm._kernels.epilogue import real_value
from primnorm._kernels.normalize import centered, normalized, upstream, weighted
from primnorm._runtime.dtypes import FLOAT32, FLOAT64
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline
from primnorm._simd.shuffles import fold_sum
from primnorm._simd.spans import Span, over_tail
from primnorm._simd.vector import Vector, constant, count_true, fma, where

Sums = tuple[Vector, Vector]

RUN = 32  # terms that one lane adds before they move to float64


def may_redo(spec: KernelSpec) -> bool:
    return spec.option("terms") in ("moments", "squares") and spec.operand("x").loaded == FLOAT32


@inline
def add_terms(sums: Sums, p: Cursor, at: Span, pivot: Vector, along: bool = True) -> Sums:
    """The pivot's type is the one to sum in. Missing lanes matter only if lanes are folded."""

    def kept(value: Vector) -> Vector:
        value = value.astype(pivot.element)
        return at.keep(value) if along else value

    first, second = sums
    match p.spec.option("terms"):
        case "squares":
            term = kept(real_value(p, at))
            return first, fma(term, term, second)
        case "moments":  # this way round, the subtraction takes x straight from memory
            term = kept(pivot.tile(first.lanes) - real_value(p, at).astype(pivot.element))
            return first - term, fma(term, term, second)
        case "gradients":
            g, x = upstream(p, at), centered(p, at)
            term, factor = kept(weighted(p, at, g)), kept(x)
            if p.spec.has("recent_dbias"):
                dbias, dweight = p.recent_dbias.reload(at), p.recent_dweight.reload(at)
                p.recent_dweight[at] = fma(g, fma(x, p.gain[at], p.offset[at]), dweight)
                p.recent_dbias[at] = dbias + g
        case _:
            term, factor = kept(upstream(p, at)), kept(normalized(p, at))
    return first + term, fma(term, factor, second)


@inline
def add_tail(sums: Sums, p: Cursor, start: Vector, stop: Vector, pivot: Vector) -> Sums:
    """Apart at first, so that one row's additions need not wait for another's."""
    own = no_sums(pivot, sums[0].lanes)
    own = over_tail(p.spec, start, stop, own, lambda at, own: add_terms(own, p, at, pivot))
    return sums[0] + own[0], sums[1] + own[1]


@inline
def is_doubtful(box: Box, sums: Sums, count: Vector, at: Span) -> Vector:
    first, second = sums
    scaled = second * count
    # The variance is what is left of the squares after the pivot's distance: at least a third.
    sound = (3 * first * first <= 2 * scaled) & (second < 1e38)
    if box.spec.operand("x").stored.limits[1] > 1e30:  # only these have squares that underflow
        sound &= second > count.astype(FLOAT64) * 1e-30
    return count_true(at.keep(where(sound, constant(0, FLOAT64), 1)) != 0) != 0


@inline
def no_sums(pivot: Vector, lanes: int) -> Sums:
    """Only -0 changes nothing that it is added to, and so costs no instruction."""
    return constant(-0.0, pivot.element, lanes), constant(-0.0, pivot.element, lanes)


@inline
def widened(value: Vector) -> Vector:
    return value.astype(FLOAT64)


@inline
def joined(many: Sums, few: Sums) -> Sums:
    return fold_sum(many[0], few[0].lanes) + few[0], fold_sum(many[1], few[1].lanes) + few[1]


@inline
def add_widened(total: Sums, sums: Sums) -> Sums:
    return total[0] + widened(sums[0]), total[1] + widened(sums[1])


@inline
def per_cell(box: Box, total: Sums) -> Sums:
    return fold_sum(total[0], box.spec.period), fold_sum(total[1], box.spec.period)


@inline
def begin(p: Cursor, at: Span, pivot: Vector, count: Vector) -> None:
    if p.spec.has("pivot"):
        p.pivot[at] = pivot
        p.count[at] = count.astype(FLOAT64)


@inline
def deposit(p: Cursor, at: Span, sums: Sums, adds: Vector | bool) -> None:
    """Store sums in the table, or add them to it. With `accumulates`, always add."""
    for pointer, value in zip((p.first, p.second), map(widened, sums), strict=True):
        if p.spec.option("accumulates"):
            value += pointer.reload(at)
        elif isinstance(adds, Vector):
            value += where(adds, pointer.reload(at), 0)
        pointer[at] = value
