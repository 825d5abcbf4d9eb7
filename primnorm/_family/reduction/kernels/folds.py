"""Folds: maxima, minima and sums of some terms, along contiguous memory or across it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from primnorm._family.reduction.kernels.totals import Totals
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, carry, choose
from primnorm._simd.formats import Format
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import fold, fold_each
from primnorm._simd.spans import Span, over_tail, over_unrolled, span, unrolled_part, whole
from primnorm._simd.spec import EXACT, Function, Kernel, KernelSpec, Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, maximum, minimum, where


class Accumulator(NamedTuple):
    """A plain maximum or minimum may lose a NaN."""

    kind: Literal["max", "max_or_nan", "min", "min_or_nan", "sum"]
    element: Format
    run: Format | None = None  # a narrower type, in which a few terms are combined first

    @property
    def identity(self) -> Any:
        low, high = (-math.inf, math.inf) if self.element.is_float else self.element.limits
        return {"min": high, "min_or_nan": high, "sum": 0}.get(self.kind, low)

    def empty(self, lanes: int) -> Vector:
        return constant(self.identity, self.element, lanes)

    def combine(self, left: Vector, right: Vector) -> Vector:
        if self.kind == "sum":
            return left + right
        extreme: Vector = (minimum if self.kind.startswith("min") else maximum)(left, right)
        keeps_nan = self.kind.endswith("or_nan") and left.is_float
        return where(left != left, left, extreme) if keeps_nan else extreme

    def add(self, state: Vector, term: Vector) -> Vector:
        """The term's registers are folded to as many lanes as the state has."""
        return self.combine(state, fold(term, state.lanes, self.combine).astype(state.element))


class Fold(Record):
    """A subclass gives a term for each accumulator. It is asked once for each element."""

    accumulators: tuple[Accumulator, ...]

    @property
    def rows_at_once(self) -> int:
        """Across memory: so few that it is walked nearly in order."""
        return 16

    def terms(self, at: Span) -> State:
        raise NotImplementedError

    def empty(self, lanes: int) -> State:
        return tuple(each.empty(lanes) for each in self.accumulators)

    def add(self, at: Span, state: State, are_lanes_folded: bool = True) -> State:
        pairs = zip(self.accumulators, self.terms(at), strict=True)
        terms = [term.astype(each.run or each.element) for each, term in pairs]
        if are_lanes_folded:
            terms = [at.keep(t, a.identity) for a, t in zip(self.accumulators, terms, strict=True)]
        return tuple(map(Accumulator.add, self.accumulators, state, terms))


def _combined(accumulators: tuple[Accumulator, ...], left: Any, right: Any) -> State:
    return tuple(each.combine(a, b) for each, a, b in zip(accumulators, left, right, strict=True))


class _Folding(Kernel):
    fold: Fold
    partials: tuple[Operand, ...]  # a table for each accumulator
    lookahead: Lookahead
    continues: Parameter  # whether the tables hold the results of earlier elements

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # a later pass must find the same terms


class FoldAlong(_Folding):
    """Its levels are (planes, cells, segments, length). It folds the last two.

    The lanes of a group of cells are folded together, so the tables step through the cells along
    their last level.
    """

    levels = 4

    group: int  # a power of two; 1 if a pixel has channels

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, group = opener(spec), spec.kernel.group

        def kernel(address: int) -> int:
            args = open_args()
            planes, cells, _, _ = args.sizes
            rings = _new_rings(args)
            for plane in range(planes):
                for first in range(0, cells, group):
                    for cell in range(first, minimum(first + group, cells)):
                        _fold_cell(args[plane, cell], rings)
                    _store_group(args[plane, first], rings)
            return 0

        return kernel


@inline
def _new_rings(p: FoldAlong) -> tuple[Ring, ...]:
    lanes = p.spec.row.width * p.spec.row.channels
    return tuple(Ring.of(p.group, each.element, lanes) for each in p.fold.accumulators)


@inline
def _fold_cell(p: FoldAlong, rings: tuple[Ring, ...]) -> None:
    (_, _, segments, length), row, count = p.sizes, p.spec.row, len(rings)
    lanes = row.width * row.channels

    def add_segment(segment: Vector, state: State) -> State:
        here = p[*p.indices, segment]
        prefetch = here.lookahead.along_row()

        def add(at: Span, state: State) -> State:
            if at.left is None and row.channels == 1:  # odd vectors cross a branch lane by lane
                prefetch(at)
            return here.fold.add(at, state)

        many = over_unrolled(row, 0, unrolled_part(row, length), state[:count], add)
        return many + over_tail(row, length, state[count:], add)

    unrolled = row.unrolled_width * row.channels
    empty = tuple(each.empty(lanes if each.run else unrolled) for each in p.fold.accumulators)
    state = carry(0, segments, 1, empty + p.fold.empty(lanes), add_segment)
    for ring, each, many, few in zip(
        rings, p.fold.accumulators, state, state[count:], strict=False
    ):
        is_unused = row.length is not None
        ring[p.indices[1]] = (
            few if is_unused else each.combine(fold(many, lanes, each.combine), few)
        )


@inline
def _store_group(p: FoldAlong, rings: tuple[Ring, ...]) -> None:
    for ring, each, table in zip(rings, p.fold.accumulators, p.partials, strict=True):
        if p.group == 1:
            at, result = whole(0, 1), fold(ring[0], p.spec.row.channels, each.combine)
        else:
            at = span(0, p.sizes[1] - p.indices[1], p.group)
            result = fold_each([ring[cell] for cell in range(p.group)], each.combine)
        table[at] = each.combine(_so_far(table, at, each, p.continues != 0), result)


def _so_far(table: Operand, at: Span, each: Accumulator, has_results: Vector) -> Any:
    lanes = at.width * table.spec.row.channels
    return choose(has_results, lambda: table.reload(at), lambda: each.empty(lanes))


class FoldAcross(_Folding):
    """Its levels are (planes, rows, cells). It folds the rows."""

    levels = 3

    planes_at_once: Parameter  # that lie side by side in memory, as parts of the same rows

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, width = opener(spec), spec.row.unrolled_width
        rows_at_once = spec.kernel.fold.rows_at_once

        def kernel(address: int) -> int:
            args = open_args()
            planes, rows, cells = args.sizes
            for first in range(0, planes, args.planes_at_once):
                for top in range(0, rows, rows_at_once):
                    for plane in range(first, minimum(first + args.planes_at_once, planes)):
                        for start in range(0, cells, width):
                            _fold_rows(args[plane], top, start)
            return 0

        return kernel


@inline
def _fold_rows(p: FoldAcross, top: Vector, start: Vector) -> None:
    (plane,), (_, rows, cells), width = p.indices, p.sizes, p.spec.row.unrolled_width
    at = whole(start, width) if p.spec.row.tail == 0 else span(start, cells, width)

    def add_row(row: Vector, state: State) -> State:
        p[plane, row].lookahead.fetch(at)
        return p[plane, row].fold.add(at, state, are_lanes_folded=False)

    accumulators = p.fold.accumulators
    state = tuple(constant(each.identity, each.run or each.element, width) for each in accumulators)
    state = carry(top, minimum(top + p.fold.rows_at_once, rows), 1, state, add_row)
    has_results = (top > 0) | (p.continues != 0)
    for table, each, value in zip(p.partials, accumulators, state, strict=True):
        table[at] = each.add(_so_far(table, at, each, has_results), value)


class Folded(Record):
    """The tables that a fold has filled."""

    accumulators: tuple[Accumulator, ...]
    tables: tuple[Operand, ...]


class FoldTotals(Totals):
    """A subclass says what becomes of a fold's results."""

    folded: Folded

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT

    def results(self, at: Span) -> State:
        accumulators = self.folded.accumulators

        def of_chunk(chunk: Any) -> State:
            return tuple(table[at] for table in self[self.indices[0], chunk].folded.tables)

        def add(chunk: Vector, state: State) -> State:
            return _combined(accumulators, state, of_chunk(chunk))

        return carry(1, self.sizes[1], 1, of_chunk(0), add)


class StoreResults(FoldTotals):
    results_to: tuple[Operand, ...]  # one for each accumulator

    def compute(self, at: Span) -> None:
        for target, result in zip(self.results_to, self.results(at), strict=True):
            target[at] = result
