"""The reductions of a norm: two sums for each cell, along contiguous memory or across it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._norm.kernels.terms import (
    RUN,
    PartialSums,
    Sums,
    Terms,
    add_widened,
    folded,
    joined,
    needs_redo,
    no_sums,
    widened,
)
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import carry, repeat, update_if, when
from primnorm._simd.pointer import Pointer
from primnorm._simd.prefetch import Lookahead, Walk, prefetcher
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span, over_unrolled, span, unrolled_part, whole
from primnorm._simd.spec import Function, Kernel, KernelSpec, Parameter
from primnorm._simd.vector import Vector, clamp, constant, index, maximum, minimum, where

_SAMPLES = 8  # elements whose mean is the pivot
_LOOKAHEAD = 512  # bytes


class _Sums(Kernel):
    levels = 3

    terms: Terms
    partials: PartialSums
    lookahead: Lookahead

    @property
    def fastmath(self) -> frozenset[str]:
        return self.terms.fastmath


class SumsAlong(_Sums):
    """Its levels are (cells, segments, length). It sums over the last two."""

    hoisting_level = 1

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            batch = _segments_per_run(args)
            for cell in range(args.sizes[0]):
                _sum_cell(args[cell], batch)
            return 0

        return kernel


@inline
def _segments_per_run(p: SumsAlong) -> Vector:
    width = p.spec.row.unrolled_width
    return RUN * width // clamp(p.sizes[2], width, RUN * width)  # type: ignore[no-any-return]


@inline
def _sum_cell(p: SumsAlong, batch: Vector) -> None:
    """A run takes a block of each of a `batch` of segments, and then moves to float64."""
    (cell,), (_, segments, length), row = p.indices, p.sizes, p.spec.row
    pivot, block, lanes = _pivot_along(p), RUN * row.unrolled_width, row.width * row.channels

    def add_block(start: Vector, total: Sums) -> Sums:
        stop = minimum(start + block, unrolled_part(row, length))
        is_last = length <= start + block

        def add_segment(segment: Vector, sums: Sums) -> Sums:
            here = p[cell, segment].settled()
            prefetch = here.lookahead.along_row()

            def add(at: Span, many: Sums) -> Sums:
                prefetch(at)
                return here.terms.add(many, at, pivot)

            many = over_unrolled(row, start, stop, sums[:2], add)
            return many + update_if(
                is_last, sums[2:], lambda few: here.terms.add_tail(few, pivot, prefetch)
            )

        def add_run(first: Vector, total: Sums) -> Sums:
            sums = no_sums(pivot, row.unrolled_width * row.channels) + no_sums(pivot, lanes)
            sums = carry(first, minimum(first + batch, segments), 1, sums, add_segment)
            return add_widened(total, joined(sums[:2], sums[2:]))

        return carry(0, segments, batch, total, add_run)

    _finish_cell(p, carry(0, length, block, no_sums(widened(pivot), lanes), add_block), pivot)


def _pivot(terms: Any, samples: list[tuple[Any, Span]]) -> Vector:
    """Dividing first cannot overflow, and a tree of equal values gives that value exactly."""
    if not terms.has_pivot:
        return constant(0, terms.arithmetic, samples[0][1].width * terms.spec.row.channels)
    return tree(Vector.__add__, [terms[p].source.load(at) * (1 / _SAMPLES) for p, at in samples])


def _pivot_along(p: SumsAlong) -> Vector:
    (cell,), (_, segments, length) = p.indices, p.sizes
    places = [(segments * k // _SAMPLES, length * k // _SAMPLES) for k in range(_SAMPLES)]
    return _pivot(p.terms, [((cell, segment), whole(i, 1)) for segment, i in places])


def _finish_cell(p: SumsAlong, total: Sums, pivot: Vector) -> None:
    (cell,), (_, segments, length), row = p.indices, p.sizes, p.spec.row
    at, sums = whole(0, 1), folded(total, row.channels)
    p.partials.begin(at, pivot, segments * length)
    p.partials.deposit(at, sums)
    if not p.terms.may_redo:
        return

    def add_all(add: Callable[..., Sums]) -> Sums:
        def add_segment(segment: Vector, sums: Sums) -> Sums:
            terms, width = p.terms[cell, segment], row.width
            return carry(
                0, length, width, sums, lambda i, own: add(terms, own, span(i, length, width), True)
            )

        nothing = no_sums(widened(pivot), total[0].lanes)
        return folded(carry(0, segments, 1, nothing, add_segment), row.channels)

    with when(needs_redo(p.terms, sums, segments * length, at)):
        p.partials.deposit(at, p.terms.redone(sums, segments * length, pivot, add_all))


class SumsAcross(_Sums):
    """Its levels are (planes, rows, cells). It sums over the rows."""

    hoisting_level = 1

    later_rows: Lookahead  # at the inputs themselves: the kernel knows how far ahead to go
    planes_at_once: Parameter  # that lie side by side in memory, as parts of the same rows

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            planes, rows, _ = args.sizes
            for first in range(0, planes, args.planes_at_once):
                end = minimum(first + args.planes_at_once, planes)
                for top in range(0, rows, RUN):  # a few at a time, to walk memory nearly in order
                    for plane in range(first, end):
                        _sum_run(args[plane], top)
                for plane in range(first, end):
                    _redo_unsound_columns(args[plane])
            return 0

        return kernel


@inline
def _sum_run(p: SumsAcross, top: Vector) -> None:
    (plane,), (_, rows, cells), width = p.indices, p.sizes, p.spec.row.unrolled_width
    count = minimum(rows - top, RUN)

    def sum_columns(start: Vector) -> None:
        at = _columns(p, start)
        pivot, prefetch = _pivot_across(p, at, top), _prefetcher(p[plane, top], at.start, count)

        def add(row: Vector, sums: Sums) -> Sums:
            prefetch(whole(row, width))
            return p[plane, top + row].terms.add(sums, at, pivot, folds_lanes=False)

        sums = carry(0, count, 1, no_sums(pivot, width), add)
        p.partials.deposit(at, sums, adds=top > 0)

    repeat(0, cells, width, sum_columns)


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


def _pivot_across(p: SumsAcross, at: Span, top: Vector) -> Vector:
    (plane,), rows = p.indices, p.sizes[1]
    with when(top == 0):
        samples = [((plane, rows * k // _SAMPLES), at) for k in range(_SAMPLES)]
        p.partials.begin(at, _pivot(p.terms, samples), rows)
    return _stored_pivot(p, at)


def _prefetcher(p: SumsAcross, start: Vector, count: Vector) -> Callable[[Span], None]:
    """For a loop down `count` rows from here, at the columns from `start`."""
    (_, rows, cells), width = p.sizes, p.spec.row.unrolled_width

    def down(pointer: Pointer) -> Walk:
        step = maximum(pointer.stride(1), 0)
        return Walk(pointer + start * pointer.pixel, lambda row: row * step)

    def later(pointer: Pointer) -> Walk:
        """The next run, in memory order if its rows have no gaps; or else further along these."""
        pitch, size = maximum(pointer.stride(1), 0), pointer.pixel
        is_linear = (rows > RUN) & (pitch == cells * size)
        ahead = where(rows > RUN, RUN * pitch, _LOOKAHEAD)
        first = ahead + start * size * where(is_linear, count, 1)
        step = where(is_linear, index(width * size), pitch)
        return Walk(pointer + first, lambda row: row * step)

    of_next_tile = prefetcher([down(each) for each in p.lookahead.operands], count)
    of_this_tile = prefetcher([later(each) for each in p.later_rows.operands], count)

    def prefetch(at: Span) -> None:
        of_next_tile(at)
        of_this_tile(at)

    return prefetch


@inline
def _redo_unsound_columns(p: SumsAcross) -> None:
    (plane,), (_, rows, cells), width = p.indices, p.sizes, p.spec.row.unrolled_width

    def redo(start: Vector) -> None:
        at = _columns(p, start)
        stored = p.partials.total.reload(at), p.partials.products.reload(at)
        with when(needs_redo(p.terms, stored, rows, at)):
            pivot = _stored_pivot(p, at)

            def add_all(add: Callable[..., Sums]) -> Sums:
                nothing = no_sums(widened(pivot), width)
                return carry(0, rows, 1, nothing, lambda i, s: add(p.terms[plane, i], s, at, False))

            p.partials.deposit(at, p.terms.redone(stored, rows, pivot, add_all))

    if p.terms.may_redo:
        repeat(0, cells, width, redo)
