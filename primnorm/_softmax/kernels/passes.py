"""Softmax as separate passes: for sets that lie across memory, and for rows that threads share."""

from __future__ import annotations

from primnorm._family.reduction.kernels.folds import Fold, FoldTotals
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue
from primnorm._simd import functions as fn
from primnorm._simd.control import State
from primnorm._simd.spans import Span
from primnorm._simd.spec import EXACT, Operand
from primnorm._softmax.kernels.values import Gradient, Logits, normalizer, usable_top


class Tops(Fold):
    logits: Logits

    def terms(self, at: Span) -> State:
        return (self.logits.load(at),)


class StoreTops(FoldTotals):
    tops: Operand
    empty_is_nan: bool

    def compute(self, at: Span) -> None:
        self.tops[at] = usable_top(self.results(at)[0], self.empty_is_nan)


class Exponentials(Fold):
    logits: Logits
    tops: Operand

    def terms(self, at: Span) -> State:
        return (fn.exp_of_negative(self.logits.distance(at, self.logits.load(at), self.tops[at])),)


class StoreNormalizers(FoldTotals):
    normalizers: Operand
    is_log: bool

    def compute(self, at: Span) -> None:
        (total,) = self.results(at)
        self.normalizers[at] = normalizer(total.astype(self.normalizers.stored), self.is_log)


class Softmax(Elementwise):
    logits: Logits
    tops: Operand
    normalizers: Operand
    is_log: bool
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # it must find the logits that the folds found

    def compute(self, at: Span) -> None:
        distance = self.logits.distance(at, self.logits.load(at), self.tops[at])
        if self.is_log:
            self.epilogue.finish(at, distance - self.normalizers[at])
        else:
            self.epilogue.finish(at, fn.exp_of_negative(distance) * self.normalizers[at])


class WeightedGradients(Fold):
    gradient: Gradient

    def terms(self, at: Span) -> State:
        return (self.gradient.term(at),)


class SoftmaxGradient(Elementwise):
    gradient: Gradient
    totals: Operand
    epilogue: Epilogue

    def compute(self, at: Span) -> None:
        self.epilogue.finish(at, self.gradient.dx(at, self.totals[at]))
