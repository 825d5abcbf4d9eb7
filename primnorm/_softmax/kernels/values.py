"""The formulas of softmax, which its kernels share.

A set's *top* is its largest logit. Each entry's *distance* is its logit minus that, and the
*normalizer* is the reciprocal of their exponentials' sum; or for a log softmax, its logarithm.
"""

from __future__ import annotations

import math

from primnorm._simd import functions as fn
from primnorm._simd.formats import Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, fma, where


class Logits(Record):
    """`x * scale + mask`.

    Rounded to float32, a large logit would lose its distance from the top. So either the scale
    waits until the top is subtracted, or `x` is loaded as float64.
    """

    x: Operand
    arithmetic: Format
    early_scale: Operand | None = None
    late_scale: Operand | None = None  # positive
    addend: Operand | None = None
    is_kept: Operand | None = None
    empty_is_nan: bool = False  # a set with nothing left, as in PyTorch

    def load(self, at: Span) -> Vector:
        logit: Vector = self.x[at]
        if self.early_scale is not None:
            logit *= self.early_scale[at]
        if self.addend is not None:
            logit += self.addend[at]
        return logit if self.is_kept is None else where(self.is_kept[at] != 0, logit, -math.inf)

    def distance(self, at: Span, logit: Vector, top: Vector) -> Vector:
        if self.late_scale is None:
            return (logit - top).astype(self.arithmetic)
        return fma(logit, 0.5, top * -0.5) * (2 * self.late_scale[at])  # halves cannot overflow


def usable_top(top: Vector, empty_is_nan: bool) -> Vector:
    """In a set with nothing left, all distances are -inf, and not NaN."""
    return top if empty_is_nan else where(top == -math.inf, 0, top)


def normalizer(total: Vector, is_log: bool) -> Vector:
    return where(total == 0, 0, fn.log(total) if is_log else 1 / total)


class Gradient(Record):
    """The backward pass: a sum over each set, and then dx."""

    dy: Operand
    x: Operand  # the forward's result
    scale: Operand | None
    is_log: bool

    def term(self, at: Span) -> Vector:
        return self.dy[at] if self.is_log else self.dy[at] * self.x[at]  # type: ignore[no-any-return]

    def dx(self, at: Span, total: Vector) -> Vector:
        dy, y = self.dy[at], self.x[at]
        dx: Vector = dy - fn.exp_roughly_ranged(y) * total if self.is_log else y * (dy - total)
        return dx if self.scale is None else dx * self.scale[at]
