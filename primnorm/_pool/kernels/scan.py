"""Long undilated windows along one axis, with vectors across it, at a cost that does not grow.

This is van Herk's, Gil's and Werman's scheme. The outputs are cut into segments. Each window of a
segment is a *suffix* of the rows that the segment leaves behind, a middle that all share, and a
*prefix* of the rows that the segment brings in. The middle is made of the totals of what earlier
segments brought in. So each row is read twice, and nothing is ever subtracted.

The levels are (planes, two other axes, the pooled axis, length).
"""

from __future__ import annotations

from typing import Any

from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.borders import Border
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.control import State, carry, choose, loop, repeat, when
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, clamp, index, maximum, minimum, where

_POOLED = 3  # its level


class PoolScan(PoolKernel):
    levels = 5
    counts_padding = True

    taps: Parameter
    stride: Parameter
    position_step: Parameter  # what each tap adds to a position
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real rows
    border: Border | None = None  # if padding repeats rows
    segment: Parameter  # outputs
    # Scratch, with an operand for each part of a partial.
    suffixes: tuple[Operand, ...]  # one vector for each output of a segment
    totals: tuple[Operand, ...]  # a ring, with a row for this segment and for each earlier one
    earlier_segments: Parameter  # that make up a middle
    first_slot: Parameter  # of the ring, for the first segment
    continues: Parameter  # whether the last call left the earlier segments' totals there

    def run(self) -> None:
        planes, outer, inner, outputs, _ = self.sizes
        # Segments before the first have no outputs, and only leave their totals.
        first = where(self.continues != 0, index(0), -self.earlier_segments)
        stop = (outputs + self.segment - 1) // self.segment
        with loop(planes) as plane, loop(outer) as i, loop(inner) as j:
            repeat(first, stop, 1, lambda number: _scan_segment(self[plane, i, j], number))


def _scan_segment(p: PoolScan, number: Vector) -> None:
    if p.border is None:
        _Segment(p, number, None).scan()
        return
    inside, padded = _Segment(p, number, None), _Segment(p, number, p.border)
    first = maximum(inside.origin, inside.low)
    last = minimum(inside.origin + inside.rows - p.stride + p.taps, inside.high) - 1
    choose(p.border.holds(first) & p.border.holds(last), inside.scan, padded.scan)


class _Segment:
    """Positions count from the start of its first window."""

    def __init__(self, p: PoolScan, number: Vector, border: Border | None) -> None:
        """With a `border`, its rows may be padding that repeats others."""
        self.border, self.low, self.high = border, 0, p.extent
        if p.border is not None:
            self.low, self.high = p.start, p.start + (p.sizes[_POOLED] - 1) * p.stride + p.taps
        self.p, self.first_output, self.rows = p, number * p.segment, p.segment * p.stride
        self.origin = p.start + number * self.rows
        left = p.sizes[_POOLED] - self.first_output
        self.outputs = where(number < 0, 0 * left, clamp(left, 0, p.segment))
        self.slots = p.earlier_segments + 1
        turns = p.first_slot + number + self.slots
        self.slot = turns - turns // self.slots * self.slots

    def scan(self) -> None:
        def step(at: Span, _: State) -> State:
            with when(self.outputs > 0):
                self.store_suffixes(at)
            self.deliver_with_prefixes(at)
            return ()

        self.p.over_row((), step)

    def store_suffixes(self, at: Span) -> None:
        """Each with the middle."""
        p, identity = self.p, self.p.identity(at.width)
        middle = carry(1, self.slots, 1, identity, lambda age, own: self._with_total(at, age, own))
        # Rounding errors grow with the longest chain of additions, so a sum keeps the two apart.
        is_apart = p.reducer.rounds
        end = p.taps - p.stride - p.earlier_segments * self.rows

        def add(done: Vector, suffix: Partial) -> Partial:
            output = self.outputs - 1 - done
            start = output * p.stride
            suffix = self._with_rows(at, start, where(done == 0, end, start + p.stride), suffix)
            stored = p.combine(suffix, middle) if is_apart else suffix
            _store(p.suffixes, output, whole(0, at.width), stored)
            return suffix

        carry(0, self.outputs, 1, identity if is_apart else middle, add)

    def deliver_with_prefixes(self, at: Span) -> None:
        p = self.p

        def add(output: Vector, prefix: Partial) -> Partial:
            start = output * p.stride
            prefix = self._with_rows(at, start + p.taps - p.stride, start + p.taps, prefix)
            with when(output < self.outputs):
                window = p.combine(_load(p.suffixes, output, whole(0, at.width)), prefix)
                here = p[*p.indices, self.first_output + output]
                here.deliver(at, p.reducer.shifted(window, -start * p.position_step))
            return prefix

        _store(p.totals, self.slot, at, carry(0, p.segment, 1, p.identity(at.width), add))

    def _with_total(self, at: Span, age: Vector, partial: Partial) -> Partial:
        p, slot = self.p, self.slot - age
        total = _load(p.totals, where(slot < 0, slot + self.slots, slot), at)
        return p.combine(partial, p.reducer.shifted(total, -age * self.rows * p.position_step))

    def _with_rows(self, at: Span, start: Vector, stop: Vector, partial: Partial) -> Partial:
        p, origin = self.p, self.origin

        def add(row: Vector, partial: Partial) -> Partial:
            real = row if self.border is None else self.border.source(row)
            p.lookahead.fetch(at, real * p.x.stride(_POOLED))
            taken = p.take(lambda x: x.moved(_POOLED, real)[at], (row - origin) * p.position_step)
            return p.combine(partial, taken)

        low, high = maximum(origin + start, self.low), minimum(origin + stop, self.high)
        return carry(low, high, 1, partial, add)


def _load(rows: tuple[Any, ...], number: Vector, at: Span) -> Partial:
    return tuple(each.moved(_POOLED, number)[at] for each in rows)


def _store(rows: tuple[Any, ...], number: Vector, at: Span, partial: Partial) -> None:
    for each, part in zip(rows, partial, strict=True):
        each.moved(_POOLED, number)[at] = part
