"""Means and variances of the elements that are not NaN, from sums in float64."""

from __future__ import annotations

from primnorm._family.reduction.kernels.folds import Accumulator, Fold, FoldTotals
from primnorm._simd.control import State
from primnorm._simd.formats import FLOAT64
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand
from primnorm._simd.vector import constant, maximum, where

SUMS = (Accumulator("sum", FLOAT64),) * 3


class PresentSums(Fold):
    """The count, and the sums of the distances from an origin and of their squares."""

    x: Operand
    origin: Operand | None

    def terms(self, at: Span) -> State:
        x = self.x[at].astype(FLOAT64)
        distance = where(x == x, x if self.origin is None else x - self.origin[at], 0)
        return where(x == x, constant(1, FLOAT64), 0), distance, distance * distance


class PresentMoments(FoldTotals):
    origin: Operand | None
    mean: Operand
    var: Operand
    count: Operand

    def compute(self, at: Span) -> None:
        count, distances, squares = self.results(at)
        shift = distances / count
        self.mean[at] = shift if self.origin is None else self.origin[at] + shift
        self.var[at], self.count[at] = maximum(0, squares / count - shift * shift), count
