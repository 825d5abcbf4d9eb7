"""What the reductions of a norm add up, and in which type.

Each takes two sums: of its terms, and of their products with some factor. Short runs are summed in
the arithmetic's type and then added up in float64. Moments whose pivot turns out far from the mean,
and any sums that leave float32's range, are summed again in float64. Moments that leave float64's
are summed again with a unit: see `units`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from primnorm._fusion.epilogue import Source, fastmath_with
from primnorm._norm.kernels import units
from primnorm._norm.kernels.values import Upstream
from primnorm._simd.formats import FLOAT32, FLOAT64, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.prefetch import Prefetcher
from primnorm._simd.shuffles import concatenate, fold_sum, pieces
from primnorm._simd.spans import Span, over_tail, unrolled_part, whole
from primnorm._simd.spec import CONTRACT, Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, fma, where

Sums = tuple[Vector, ...]  # two; and once they are finished, their unit if they have one

# Goes over all terms of some sums. Its argument is like `Terms.add`, but has its own pivot.
AddAll = Callable[[Callable[[Any, Sums, Span, bool], Sums]], Sums]

RUN = 32  # terms that one lane adds before they move to float64
_LONGEST_CHAIN = 4  # additions that each wait for the last; in a longer row, two sums take turns

_LARGEST_SOUND_SUM, _SMALLEST_SOUND_SQUARE = 1e38, 1e-30  # within float32's range, with a margin


class Terms(Record):
    @property
    def inputs(self) -> tuple[Pointer, ...]:
        """The large operands, `x` first."""
        raise NotImplementedError

    @property
    def arithmetic(self) -> Format:
        return self.inputs[0].loaded

    @property
    def has_pivot(self) -> bool:
        return False

    @property
    def may_redo(self) -> bool:
        return False

    @property
    def has_unit(self) -> bool:
        return False

    def are_sound(self, sums: Sums, count: Vector) -> Vector:
        """If it `may_redo` them: for each lane, whether that is needless."""
        raise NotImplementedError

    def redone(self, sums: Sums, count: Vector, pivot: Vector, add_all: AddAll) -> Sums:
        """In place of sums that are not sound."""
        return add_all(lambda terms, own, at, folds: terms.add(own, at, widened(pivot), folds))

    @property
    def fastmath(self) -> frozenset[str]:
        return CONTRACT

    def add(self, sums: Sums, at: Span, pivot: Vector, folds_lanes: bool = True) -> Sums:
        """The pivot's type is the one to sum in. Missing lanes matter only if lanes are folded."""
        raise NotImplementedError

    def add_tail(self, sums: Sums, pivot: Vector, prefetch: Prefetcher) -> Sums:
        """Apart at first, so that one row's additions need not wait for another's."""
        row, own = self.spec.row, no_sums(pivot, sums[0].lanes)
        chains = 2 if (row.length or 0) > _LONGEST_CHAIN * row.width else 1

        def add_in_turn(at: Span, own: Sums) -> Sums:
            return own[2:] + self.add(own[:2], at, pivot)

        if row.tail != 0 and row.channels == 1:  # odd vectors cross a branch lane by lane
            longest = row.length or row.tail or row.unrolled_width
            prefetch(whole(unrolled_part(row, self.sizes[-1]), longest))
        own = over_tail(row, self.sizes[-1], own * chains, add_in_turn)
        return sum(own[::2], sums[0]), sum(own[1::2], sums[1])


def _summable(value: Vector, at: Span, pivot: Vector, folds_lanes: bool) -> Vector:
    value = value.astype(pivot.element)
    return at.keep(value) if folds_lanes else value


class MomentTerms(Terms):
    """x - pivot, and its square. For RMS norm, only the square of x."""

    source: Source
    is_centered: bool

    @property
    def inputs(self) -> tuple[Pointer, ...]:
        return (self.source.x,)

    @property
    def has_pivot(self) -> bool:
        return self.is_centered

    @property
    def may_redo(self) -> bool:
        return self.arithmetic == FLOAT32 or self.has_unit

    @property
    def has_unit(self) -> bool:
        has_any_range = self.source.x.stored.native == FLOAT64 or self.source.scale is not None
        return has_any_range and self.source.x.loaded in (None, FLOAT64)

    def redone(self, sums: Sums, count: Vector, pivot: Vector, add_all: AddAll) -> Sums:
        if not self.has_unit:
            return Terms.redone(self, sums, count, pivot, add_all)
        unit = units.unit_for(sums[1] / count.astype(FLOAT64))

        def add(terms: MomentTerms, own: Sums, at: Span, folds_lanes: bool) -> Sums:
            term = units.distance(terms.source.load(at), pivot, unit)
            term = _summable(term, at, pivot, folds_lanes)
            return own[0] + term if self.is_centered else own[0], fma(term, term, own[1])

        return *add_all(add), unit

    def are_sound(self, sums: Sums, count: Vector) -> Vector:
        total, squares = sums
        if self.has_unit:
            least, most = (
                count.astype(FLOAT64) * n for n in (units.SMALLEST_SQUARE, units.LARGEST_SQUARE)
            )
            return (squares >= least) & (squares < most)  # type: ignore[no-any-return]
        # The variance is what is left of the squares after the pivot's distance: at least a third.
        sound = (3 * total * total <= 2 * (squares * count)) & (squares < _LARGEST_SOUND_SUM)
        if self.source.x.stored.has_wide_range:  # only these have squares that underflow
            sound &= squares > count.astype(FLOAT64) * _SMALLEST_SOUND_SQUARE
        return sound  # type: ignore[no-any-return]

    def add(self, sums: Sums, at: Span, pivot: Vector, folds_lanes: bool = True) -> Sums:
        total, squares = sums
        x = self.source.load(at).astype(pivot.element)
        if not self.is_centered:
            term = _summable(x, at, pivot, folds_lanes)
            return total, fma(term, term, squares)
        # This way round, the subtraction takes x straight from memory. And piece by piece, LLVM
        # keeps the pivots of a few channels in registers.
        differences, first = [], 0
        for piece in pieces(x):
            lanes = [(first + lane) % pivot.lanes for lane in range(piece.lanes)]
            differences.append(
                (pivot if lanes == list(range(pivot.lanes)) else pivot.shuffle(lanes)) - piece
            )
            first += piece.lanes
        term, rest = concatenate(differences), self.source.rest(at)
        term = _summable(term if rest is None else term - rest, at, pivot, folds_lanes)
        return total - term, fma(term, term, squares)


class _BackwardTerms(Terms):
    upstream: Upstream

    @property
    def inputs(self) -> tuple[Pointer, ...]:
        return self.upstream.forward.source.x, self.upstream.dy

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.upstream.post_ops)


class ParameterTerms(_BackwardTerms):
    """The gradient g, and g * normalized x: those of the bias and the weight."""

    def add(self, sums: Sums, at: Span, pivot: Vector, folds_lanes: bool = True) -> Sums:
        g, normalized = (
            _summable(value, at, pivot, folds_lanes)
            for value in (self.upstream.gradient(at), self.upstream.forward.normalized(at))
        )
        return sums[0] + g, fma(g, normalized, sums[1])


class GradientTerms(_BackwardTerms):
    """The weighted gradient u, and u * centered x."""

    # If given, rows to which it also adds the `ParameterTerms`.
    recent_dbias: Operand | None = None
    recent_dweight: Operand | None = None

    @property
    def may_redo(self) -> bool:
        return self.arithmetic == FLOAT32 and self.upstream.dy.stored.has_wide_range

    def are_sound(self, sums: Sums, count: Vector) -> Vector:
        return abs(sums[0]) + abs(sums[1]) < math.inf  # type: ignore[no-any-return]

    def add(self, sums: Sums, at: Span, pivot: Vector, folds_lanes: bool = True) -> Sums:
        forward, g = self.upstream.forward, self.upstream.gradient(at).astype(pivot.element)
        u, centered = (
            _summable(value, at, pivot, folds_lanes)
            for value in (forward.affine.weighted(at, g), self.upstream.centered(at))
        )
        is_redone = pivot.element != self.arithmetic
        if self.recent_dbias is not None and self.recent_dweight is not None and not is_redone:
            dbias, dweight = self.recent_dbias.reload(at), self.recent_dweight.reload(at)
            self.recent_dweight[at] = fma(g, forward.normalized(at), dweight)
            self.recent_dbias[at] = dbias + g
        return sums[0] + u, fma(u, centered, sums[1])


class PartialSums(Record):
    """Tables with the sums of each chunk of the data."""

    total: Operand
    products: Operand
    # For centered moments: what the terms are relative to, and how many there are.
    pivot: Operand | None = None
    count: Operand | None = None
    unit: Operand | None = None  # if the terms have one
    accumulates: Parameter = None  # whether to add to what the tables hold

    def begin(self, at: Span, pivot: Vector, count: Vector) -> None:
        if self.pivot is not None and self.count is not None:
            self.pivot[at] = pivot
            self.count[at] = count.astype(FLOAT64)
        if self.unit is not None:
            self.unit[at] = constant(1, FLOAT64)

    def deposit(self, at: Span, sums: Sums, adds: Vector | None = None) -> None:
        if self.accumulates is not None:
            adds = self.accumulates != 0 if adds is None else adds | (self.accumulates != 0)
        if self.unit is not None and sums[2:]:
            self.unit[at] = sums[2]
        for table, value in zip((self.total, self.products), map(widened, sums[:2]), strict=True):
            table[at] = value if adds is None else value + where(adds, table.reload(at), 0)


def needs_redo(terms: Terms, sums: Sums, count: Vector, at: Span) -> Vector:
    return at.any(~terms.are_sound(sums, count))


def no_sums(pivot: Vector, lanes: int) -> Sums:
    """Only -0 changes nothing that it is added to, and so costs no instruction."""
    return constant(-0.0, pivot.element, lanes), constant(-0.0, pivot.element, lanes)


def widened(value: Vector) -> Vector:
    return value.astype(FLOAT64)


def joined(many: Sums, few: Sums) -> Sums:
    return fold_sum(many[0], few[0].lanes) + few[0], fold_sum(many[1], few[1].lanes) + few[1]


def add_widened(total: Sums, sums: Sums) -> Sums:
    return total[0] + widened(sums[0]), total[1] + widened(sums[1])


def folded(sums: Sums, lanes: int) -> Sums:
    return fold_sum(sums[0], lanes), fold_sum(sums[1], lanes)
