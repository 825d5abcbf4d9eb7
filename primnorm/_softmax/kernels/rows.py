"""Softmax of rows in one trip to memory. The levels are (planes, rows, length).

Each pass goes over a group of rows, whose lanes are then folded together. A row's bits depend on
neither its group nor its place in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from primnorm._fusion.epilogue import Epilogue
from primnorm._simd import functions as fn
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, choose, loop, repeat
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import Combine, fold, fold_each, fold_sum
from primnorm._simd.spans import Span, each_vector, over_tail, over_unrolled, unrolled_part, whole
from primnorm._simd.spec import (
    EXACT,
    IF_OUT_OF_PLACE,
    Operand,
    Parameter,
)
from primnorm._simd.vector import Vector, any_true, constant, index, maximum, minimum
from primnorm._softmax.kernels.values import Gradient, Logits, normalizer, usable_top

LARGEST_GROUP = 8  # rows
_SUM_BLOCK = 32  # unrolled vectors, after which a sum moves to float64
_SHORT_ROW = 8  # vectors


class _Rows(InlineKernel):
    levels = 3

    group: Parameter  # rows
    may_repeat: Parameter = IF_OUT_OF_PLACE  # whether a row's last vector may overlap another
    epilogue: Epilogue
    lookahead: Lookahead = Lookahead()  # the next group, which is prefetched while it computes

    def compute(self, count: Vector) -> None:
        """For so many rows from here."""
        raise NotImplementedError

    def each_row(self, count: Vector, action: Callable[[Any, Vector], None]) -> None:
        """`action` gets this record at a row, and the row's place in the group."""
        plane, first = self.indices
        repeat(0, count, 1, lambda i: action(self[plane, first + i].settled(), i))

    def folded(
        self,
        count: Vector,
        element: Format,
        combine: Combine,
        lanes_of: Callable[[Any, Vector], Vector],
    ) -> Vector:
        """A lane for each row, from the vector that `lanes_of` gives for it."""
        ring = Ring.of(LARGEST_GROUP, element, self.spec.row.width)
        self.each_row(count, lambda p, i: ring.__setitem__(i, lanes_of(p, i)))
        return fold_each([ring[i] for i in range(LARGEST_GROUP)], combine)

    def summed(self, element: Format, term: Callable[[Span], Vector], is_padded: bool) -> Vector:
        """The lanes of this row's sum. If it `is_padded`, `term` gets only whole vectors."""
        row, length = self.spec.row, self.sizes[-1]
        block, width = _SUM_BLOCK * row.unrolled_width, row.width
        if is_padded:
            length = (length + (width - 1)) & -width
        unrolled = unrolled_part(row, length)

        def add(at: Span, sums: State) -> State:
            return (sums[0] + at.keep(term(at)),)

        def sum_of(start: Vector, stop: Vector) -> Vector:
            zeros = constant(0, element, row.unrolled_width)
            return fold_sum(over_unrolled(row, start, stop, (zeros,), add)[0], width)

        def add_block(start: Vector, total: State) -> State:
            return (total[0] + sum_of(start, start + block).astype(FLOAT64),)

        def with_blocks() -> Vector:
            (total,) = carry(0, last, block, (constant(0, FLOAT64, width),), add_block)
            return total.astype(element) + rest

        is_short = row.unrolled_width == width
        last = index(0) if is_short else unrolled // block * block
        rest = sum_of(last, unrolled)
        if not is_padded:
            (rest,) = over_tail(row, length, (rest,), add)
        elif not is_short:
            (rest,) = carry(
                unrolled, length, width, (rest,), lambda i, sums: add(whole(i, width), sums)
            )
        if is_short:
            return rest
        return choose(last == 0, lambda: rest, with_blocks)  # type: ignore[no-any-return]

    def write(
        self, count: Vector, per_row: Vector, value: Callable[..., Vector], prefetches: bool = False
    ) -> None:
        """`value` gets the record at a row, its place in the group, a span and the row's lane."""
        lanes = _by_row(per_row)

        def write_row(p: Any, i: Vector) -> None:
            own, prefetch = lanes[i].lane(0), p.lookahead.along_row() if prefetches else None

            def step(at: Span) -> None:
                if prefetch:
                    prefetch(at)
                p.epilogue.finish(at, value(p, i, at, own))

            each_vector(p.spec.row, p.sizes[-1], step, p.may_repeat)

        self.each_row(count, write_row)

    def run(self) -> None:
        _over_planes(self)


def _over_planes(p: _Rows) -> None:
    """Short rows get loops of their own, since they would not repay starting the unrolled ones."""
    planes, rows, length = p.sizes

    def over_groups(p: _Rows) -> None:
        with loop(planes) as plane:
            repeat(0, rows, p.group, lambda i: p[plane, i].compute(minimum(p.group, rows - i)))

    is_short = length <= _SHORT_ROW * p.spec.row.width
    choose(is_short, lambda: over_groups(p.not_unrolled()), lambda: over_groups(p), likely=False)


def _by_row(lanes: Vector) -> Ring:
    ring = Ring.of(LARGEST_GROUP, lanes.element)
    ring[0] = lanes
    return ring


class SoftmaxRows(_Rows):
    logits: Logits
    is_log: bool
    # Scratch for a group's rows, in whole vectors. The two may be the same.
    kept_logits: Operand
    kept_values: Operand  # exponentials; or for a log softmax, distances
    pitch: Parameter  # elements from one of their rows to the next

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # as in `Apply`

    def compute(self, count: Vector) -> None:
        logit, arithmetic = self.kept_logits.stored, self.kept_values.stored
        tops = _by_row(
            usable_top(
                self.folded(count, logit, maximum, lambda p, i: p.keep_logits(i)),
                self.logits.empty_is_nan,
            )
        )
        totals = self.folded(
            count, arithmetic, Vector.__add__, lambda p, i: p.keep_values(i, tops[i].lane(0))
        )

        def result(p: SoftmaxRows, i: Vector, at: Span, own: Vector) -> Vector:
            value: Vector = p.row_of(p.kept_values, i)[at]
            return value - own if p.is_log else value * own

        self.write(count, normalizer(totals, self.is_log), result)

    def row_of(self, scratch: Operand, i: Vector) -> Operand:
        return scratch + i * self.pitch * scratch.stored.size

    def keep_logits(self, i: Vector) -> Vector:
        """Returns the largest in each lane."""
        row, length, kept = self.spec.row, self.sizes[-1], self.row_of(self.kept_logits, i)

        def keep(at: Span, top: State) -> State:
            logit = at.keep(self.logits.load(at), -math.inf)
            if not self.logits.is_plain:
                kept[at] = logit
            return (maximum(top[0], logit),)

        lowest = constant(-math.inf, kept.stored, row.unrolled_width)
        (top,) = over_unrolled(row, 0, unrolled_part(row, length), (lowest,), keep)
        return over_tail(row, length, (fold(top, row.width, maximum),), keep)[0]

    def keep_values(self, i: Vector, top: Vector) -> Vector:
        """Returns the exponentials' sum in each lane. Memory is idle now, so it prefetches."""
        logits, values = self.row_of(self.kept_logits, i), self.row_of(self.kept_values, i)
        prefetch, is_plain = self.lookahead.along_row(), self.logits.is_plain

        def exponential(at: Span) -> Vector:
            prefetch(at)
            logit = self.logits.load(at) if is_plain else logits[at]
            distance = self.logits.distance(at, logit, top)
            power = fn.exp_of_negative(distance)
            values[at] = distance if self.is_log else power
            return power

        return self.summed(values.stored, exponential, is_padded=not is_plain)  # type: ignore[no-any-return]


class SoftmaxRowGradients(_Rows):
    gradient: Gradient

    def compute(self, count: Vector) -> None:
        arithmetic = self.gradient.dy.loaded

        def lanes_of(p: SoftmaxRowGradients, _: Vector) -> Vector:
            def of_terms() -> Vector:
                return p.summed(arithmetic, p.gradient.term, is_padded=False)

            if not p.gradient.is_log:
                return of_terms()
            # Unless that is not finite, the plain sum of dy will do.
            plain = p.summed(arithmetic, p.gradient.dy.__getitem__, is_padded=False)
            is_finite = ~any_true(~(abs(plain) < math.inf))
            return choose(is_finite, lambda: plain * (1 / p.gradient.boost), of_terms)  # type: ignore[no-any-return]

        def dx(p: SoftmaxRowGradients, _: Vector, at: Span, total: Vector) -> Vector:
            return p.gradient.dx(at, total)

        self.write(
            count, self.folded(count, arithmetic, Vector.__add__, lanes_of), dx, prefetches=True
        )
