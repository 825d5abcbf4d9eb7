"""The reductions of a norm: two sums for each cell, along contiguous memory or across it."""

from __future__ import annotations

from typing import Any

from primnorm._fusion.elementwise import NextTile
from primnorm._norm.kernels.terms import (
    RUN,
    PartialSums,
    Sums,
    Terms,
    add_widened,
    folded,
    is_doubtful,
    joined,
    no_sums,
    widened,
)
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import carry, repeat, when
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span, span, unrolled_part, whole
from primnorm._simd.spec import Function, Kernel, KernelSpec
from primnorm._simd.vector import Vector, constant, index, minimum, where

_SAMPLES = 8  # elements whose mean is the pivot
_LOOKAHEAD = 512  # bytes

Place = tuple[Vector, Vector]  # a row and a column


class _Sums(Kernel):
    levels = 3

    terms: Terms
    partials: PartialSums
    next_tile: NextTile

    @property
    def fastmath(self) -> frozenset[str]:
        return self.terms.fastmath


class SumsAlong(_Sums):
    """Its levels are (cells, segments, length). It sums over the last two."""

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, width = opener(spec), spec.row.unrolled_width
        lanes, unrolled_lanes = spec.row.width * spec.row.channels, width * spec.row.channels
        stretch = RUN * width

        def kernel(address: int) -> int:
            args = open_args()
            cells, segments, length = args.sizes
            for cell in range(cells):
                pivot = _pivot_along(args[cell])
                total = no_sums(widened(pivot), lanes)
                many, few, pending = no_sums(pivot, unrolled_lanes), no_sums(pivot, lanes), 0
                for segment in range(segments):
                    p = args[cell, segment]
                    for start in range(0, length, stretch):
                        stop = minimum(start + stretch, length)
                        for i in range(start, _unrolled_until(p, stop), width):
                            _prefetch_next_tile(p, whole(i, width))
                            many = _add(many, p, whole(i, width), pivot)
                        if stop == length:
                            few = _add_tail(few, p, pivot)
                        pending += stop - start + 3 * width
                        if 2 * pending >= stretch or (segment == segments - 1 and stop == length):
                            total = add_widened(total, joined(many, few))
                            many, few = no_sums(pivot, unrolled_lanes), no_sums(pivot, lanes)
                            pending = 0
                _finish_cell(args[cell], total, pivot)
            return 0

        return kernel


def _pivot(terms: Any, samples: list[tuple[Any, Span]]) -> Vector:
    """Dividing first cannot overflow, and a tree of equal values gives that value exactly."""
    if not terms.has_pivot:
        return constant(0, terms.arithmetic, samples[0][1].width * terms.spec.row.channels)
    return tree(Vector.__add__, [terms[p].source.load(at) * (1 / _SAMPLES) for p, at in samples])


@inline
def _pivot_along(p: SumsAlong) -> Vector:
    (cell,), (_, segments, length) = p.indices, p.sizes
    places = [(segments * k // _SAMPLES, length * k // _SAMPLES) for k in range(_SAMPLES)]
    return _pivot(p.terms, [((cell, segment), whole(i, 1)) for segment, i in places])


@inline
def _unrolled_until(p: SumsAlong, stop: Vector) -> Any:
    return minimum(stop, unrolled_part(p.spec.row, p.sizes[-1]))


@inline
def _prefetch_next_tile(p: SumsAlong, at: Span) -> None:
    """Apart from `_add`, so that no sums are joined into one odd vector across its branch."""
    p.next_tile.prefetch(at)


@inline
def _add(sums: Sums, p: SumsAlong, at: Span, pivot: Vector) -> Sums:
    return p.terms.add(sums, at, pivot)


@inline
def _add_tail(sums: Sums, p: SumsAlong, pivot: Vector) -> Sums:
    return p.terms.add_tail(sums, pivot)


@inline
def _finish_cell(p: SumsAlong, total: Sums, pivot: Vector) -> None:
    (cell,), (_, segments, length), row = p.indices, p.sizes, p.spec.row
    at, sums = whole(0, 1), folded(total, row.channels)
    p.partials.begin(at, pivot, segments * length)
    p.partials.deposit(at, sums)
    if not p.terms.may_redo:
        return

    def add_segment(segment: Vector, sums: Any) -> Any:
        terms = p.terms[cell, segment]
        return carry(
            0,
            length,
            row.width,
            sums,
            lambda i, sums: terms.add(sums, span(i, length, row.width), widened(pivot)),
        )

    with when(is_doubtful(p.terms, sums, segments * length, at)):
        exact: Any = carry(0, segments, 1, no_sums(widened(pivot), total[0].lanes), add_segment)
        p.partials.deposit(at, folded(exact, row.channels))


class SumsAcross(_Sums):
    """Its levels are (planes, rows, cells). It sums over the rows."""

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, width = opener(spec), spec.row.unrolled_width

        def kernel(address: int) -> int:
            args = open_args()
            planes, rows, cells = args.sizes
            for plane in range(planes):
                for top in range(
                    0, rows, RUN
                ):  # a few rows at a time, to walk memory nearly in order
                    fetched = top + RUN, 0
                    for i in range(0, cells, width):
                        at = _columns(args, i)
                        pivot = _pivot_across(args[plane], at, top)
                        sums = no_sums(pivot, width)
                        for row in range(top, minimum(top + RUN, rows)):
                            fetched = _prefetch(args[plane, row], at, fetched)
                            sums = _add_row(sums, args[plane, row], at, pivot)
                        _deposit(args[plane], at, sums, top)
                _redo_doubtful_columns(args[plane])
            return 0

        return kernel


@inline
def _columns(p: SumsAcross, start: Vector) -> Span:
    width = p.spec.row.unrolled_width
    if p.spec.row.length is not None:  # one vector has them all
        start = index(0)
    return whole(start, width) if p.spec.row.tail == 0 else span(start, p.sizes[2], width)


def _stored_pivot(p: SumsAcross, at: Span) -> Vector:
    if p.partials.pivot is None:
        return constant(0, p.terms.arithmetic, at.width)
    pivot: Vector = p.partials.pivot.reload(at)
    return pivot


@inline
def _pivot_across(p: SumsAcross, at: Span, top: Vector) -> Vector:
    (plane,), rows = p.indices, p.sizes[1]
    with when(top == 0):
        samples = [((plane, rows * k // _SAMPLES), at) for k in range(_SAMPLES)]
        p.partials.begin(at, _pivot(p.terms, samples), rows)
    return _stored_pivot(p, at)


@inline
def _add_row(sums: Sums, p: SumsAcross, at: Span, pivot: Vector) -> Sums:
    return p.terms.add(sums, at, pivot, folds_lanes=False)


@inline
def _deposit(p: SumsAcross, at: Span, sums: Sums, top: Vector) -> None:
    p.partials.deposit(at, sums, adds=top > 0)


@inline
def _prefetch(p: SumsAcross, at: Span, place: Any) -> Place:
    """Fetch the next rows in memory order; or if there are none, what follows in this one."""
    p.next_tile.prefetch(at)
    (plane, own_row), (_, rows, cells), (row, column) = p.indices, p.sizes, map(index, place)
    is_flat = rows <= RUN
    for pointer in p.terms[plane, where(is_flat, own_row, row)].inputs:
        ahead = at.start + _LOOKAHEAD // pointer.stored.size
        pointer.prefetch(whole(where(is_flat, ahead, column), at.width))
    is_through = column + at.width >= cells
    return where(is_through, row + 1, row), where(is_through, 0, column + at.width)


@inline
def _redo_doubtful_columns(p: SumsAcross) -> None:
    (plane,), (_, rows, cells), width = p.indices, p.sizes, p.spec.row.unrolled_width

    def redo(start: Vector) -> None:
        at = _columns(p, start)
        stored = p.partials.total.reload(at), p.partials.products.reload(at)
        with when(is_doubtful(p.terms, stored, rows, at)):
            pivot = widened(_stored_pivot(p, at))
            exact: Any = carry(
                0,
                rows,
                1,
                no_sums(pivot, width),
                lambda row, sums: _add_row(sums, p[plane, row], at, pivot),
            )
            p.partials.deposit(at, exact)

    if p.terms.may_redo:
        repeat(0, cells, width, redo)
