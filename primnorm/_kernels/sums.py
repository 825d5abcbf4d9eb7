"""The reductions of a norm: two sums for each cell, along contiguous memory or across it."""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel, prefetch_ahead
from primnorm._kernels.epilogue import real_value
from primnorm._kernels.fetching import Place, first_fetch, next_place
from primnorm._kernels.terms import (
    RUN,
    Sums,
    add_tail,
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
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span, known, span, whole
from primnorm._simd.vector import Vector, constant, minimum

SAMPLES = 8  # elements whose mean is the pivot
_LOOKAHEAD = 512  # bytes


def sums_along(spec: KernelSpec) -> Kernel:
    """For a box of (cells, segments, length), sum over the last two."""
    open_box, wide, narrow, redoes = opener(spec), spec.wide, spec.narrow, may_redo(spec)
    stretch, wide_lanes, lanes = RUN * wide, wide * spec.period, narrow * spec.period

    def kernel(frame: int) -> int:
        box = open_box()
        cells, segments, length = box.sizes
        for cell in range(cells):
            pivot = _pivot_along(box, cell)
            total = no_sums(widened(pivot), lanes)
            many, few, pending = no_sums(pivot, wide_lanes), no_sums(pivot, lanes), 0
            for segment in range(segments):
                p = box[cell, segment]
                for start in range(0, length, stretch):
                    stop = minimum(start + stretch, length)
                    unrolled = minimum(stop, box.unrolled)
                    for i in range(start, unrolled, wide):
                        prefetch_ahead(p, whole(i, wide))
                        many = add_terms(many, p, whole(i, wide), pivot)
                    if stop == length:
                        few = add_tail(few, p, unrolled, stop, pivot)
                    pending += stop - start + 3 * wide
                    if 2 * pending >= stretch or (segment == segments - 1 and stop == length):
                        total = add_widened(total, joined(many, few))
                        many, few, pending = no_sums(pivot, wide_lanes), no_sums(pivot, lanes), 0
            sums = per_cell(box, total)
            if redoes and is_doubtful(box, sums, segments * length, whole(0, 1)):
                total = no_sums(widened(pivot), lanes)
                for segment in range(segments):
                    for i in range(0, length, narrow):
                        at = span(i, length, narrow)
                        total = add_terms(total, box[cell, segment], at, widened(pivot))
                sums = per_cell(box, total)
            begin(box[cell], whole(0, 1), pivot, segments * length)
            deposit(box[cell], whole(0, 1), sums, False)
        return 0

    return kernel


def sums_across(spec: KernelSpec) -> Kernel:
    """For a box of (planes, rows, cells), sum over the rows."""
    open_box, wide, redoes = opener(spec), spec.wide, may_redo(spec)

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, cells = box.sizes
        for plane in range(planes):
            table = box[plane]
            for top in range(0, rows, RUN):  # a few rows at a time, to walk memory nearly in order
                fetching = first_fetch()
                for i in range(0, cells, wide):
                    at = _columns(box, i)
                    if top == 0:
                        begin(table, at, _pivot_across(box, plane, at), rows)
                    pivot = _stored_pivot(table, at)
                    sums = no_sums(pivot, wide)
                    for row in range(top, minimum(top + RUN, rows)):
                        fetching = _fetch_across(
                            box[plane, top + RUN], box[plane, row], at, fetching
                        )
                        sums = add_terms(sums, box[plane, row], at, pivot, False)
                    deposit(table, at, sums, top > 0)
            for i in range(0, cells if redoes and rows else 0, wide):
                at = _columns(box, i)
                if is_doubtful(box, _stored_sums(table, at), rows, at):
                    exact_pivot = widened(_stored_pivot(table, at))
                    exact = no_sums(exact_pivot, wide)
                    for row in range(rows):
                        exact = add_terms(exact, box[plane, row], at, exact_pivot, False)
                    deposit(table, at, exact, False)
        return 0

    return kernel


@inline
def _columns(box: Box, start: Vector) -> Span:
    """Here a known tail is 0, or all that there is."""
    wide, tail = box.spec.wide, box.spec.tail
    return span(start, box.sizes[2], wide) if tail is None else known(start, tail or wide, wide)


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
def _fetch_across(later: Cursor, p: Cursor, at: Span, place: Place) -> Place:
    """Fetch the `later` rows in memory order; or if there are none, what follows in this one."""
    prefetch_ahead(p, at)
    for name in p.spec.option("prefetched", ()):
        if p.spec.option("fetches_along"):
            getattr(p, name).prefetch(at, _LOOKAHEAD)
        else:
            (getattr(later, name) + place[0]).prefetch(whole(place[1], at.steps), 0)
    return next_place(place, at.steps, Box(p.spec).sizes[2], p.x.stride(1))
