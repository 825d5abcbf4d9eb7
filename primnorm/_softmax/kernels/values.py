"""The formulas of softmax, which its kernels share.

A set's *top* is its largest logit. Each entry's *distance* is its logit minus that, and the
*normalizer* is the reciprocal of their exponentials' sum; or for a log softmax, its logarithm.
"""

from __future__ import annotations

import math

from primnorm._simd import functions as fn
from primnorm._simd.formats import Format
from primnorm._simd.memory import unfolded
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, fma, where


class Logits(Record):
    """`x * scale + mask`.

    Rounded to float32, a large logit would lose its distance from the top. So either the scale
    waits until the top is subtracted, or `x` is loaded as float64. If even that might overflow,
    the logits are scaled down until then.
    """

    x: Operand
    arithmetic: Format
    early_scale: Operand | None = None
    late_scale: Operand | None = None  # positive
    addend: Operand | None = None
    addend_scale: Operand | None = None
    is_kept: Operand | None = None
    empty_is_nan: bool = False  # a set with nothing left, as in PyTorch

    @property
    def is_plain(self) -> bool:
        """Whether loading them again is quicker than keeping them."""
        others = self.early_scale, self.addend, self.is_kept
        is_as_stored = self.x.operand.access == "dense" and self.x.stored == self.x.loaded
        return is_as_stored and all(each is None for each in others)

    def load(self, at: Span) -> Vector:
        logit: Vector = self.x[at]
        if self.early_scale is not None:
            logit *= self.early_scale[at]
        if self.addend is not None and self.addend_scale is not None:
            logit = fma(self.addend[at], self.addend_scale[at], logit)
        elif self.addend is not None:
            logit += self.addend[at]
        return logit if self.is_kept is None else where(self.is_kept[at] != 0, logit, -math.inf)

    def distance(self, at: Span, logit: Vector, top: Vector) -> Vector:
        if self.late_scale is None:
            return (logit - top).astype(self.arithmetic)
        halved = fma(logit, 0.5, top * -0.5)  # which cannot overflow
        return (halved * (2 * self.late_scale[at])).astype(self.arithmetic)


def usable_top(top: Vector, empty_is_nan: bool) -> Vector:
    """In a set with nothing left, all distances are -inf, and not NaN."""
    return top if empty_is_nan else where(top == -math.inf, 0, top)


def normalizer(total: Vector, is_log: bool) -> Vector:
    return where(total == 0, 0, fn.log(total) if is_log else 1 / total)


class Gradient(Record):
    """The backward pass: a total for each set, and then dx.

    A log softmax's total is the sum of dy, which may overflow where dx does not. So it is kept
    divided by a power of two near the set's length, its `boost`.
    """

    dy: Operand
    x: Operand  # the forward's result
    scale: Operand | None
    is_log: bool
    length: Parameter  # of a set

    @property
    def boost(self) -> Vector:
        element = self.dy.loaded
        return ((2 * self.length).astype(element).bits & -1 << element.mantissa).view(element)  # type: ignore[no-any-return]

    def _load(self, at: Span) -> tuple[Vector, Vector]:
        """dy and y. Where the forward has dropped an entry, an inf or NaN in dy counts as 0."""
        dy, y = unfolded(self.dy[at]), self.x[at]
        is_ignored = (y == -math.inf) & ~(abs(dy) < math.inf) if self.is_log else y == 0
        return where(is_ignored, 0, dy), y

    def term(self, at: Span) -> Vector:
        dy, y = self._load(at)
        return dy * (1 / self.boost) if self.is_log else dy * y

    def dx(self, at: Span, total: Vector) -> Vector:
        dy, y = self._load(at)
        if self.is_log:
            dx = fma(fn.exp_roughly_ranged(y) * -self.boost, total, dy)
        else:
            dx = fma(y, dy, y * -total)  # `dy - total` might overflow
        return dx if self.scale is None else dx * self.scale[at]
