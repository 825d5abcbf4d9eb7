"""How a norm's kernels get from x to its normalized value, and from dy to dx.

The statistics reach them as coefficients. `centered` is `(x - mean) * unit`, where `unit` is a
power of two near 1/σ, so that nothing overflows however large or small `x` is; formats of small
range need none. A scale and a bias finish the normalization, with the part of the mean that did not
fit the arithmetic's type. Where the norm's own weight and bias are per channel, those include them.

An *ordinary* cell, whose mean is within a few deviations of 0, needs only that scale and bias.
Its unit is 1 and its center -0, so it has the same bits whether or not a kernel skips them.
"""

from __future__ import annotations

from collections.abc import Callable

from primnorm._fusion.epilogue import PostOp, Source, after, gradient_before, store
from primnorm._simd.control import choose, unspeculated
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, RareFlag, Record
from primnorm._simd.vector import Vector, fma


def centered(source: Source, at: Span, unit: Vector | None, center: Vector) -> Vector:
    x, rest = source.load(at), source.rest(at)
    x = x + center if unit is None else fma(x, unit, center)
    if rest is None:
        return x
    return x + rest if unit is None else fma(rest, unit, x)


def centered_if(
    has_extremes: Vector, source: Source, at: Span, center: Callable[[], Vector]
) -> Vector:
    """Each side loads x itself: pixels of a few channels would cross a branch lane by lane."""
    return choose(has_extremes == 0, lambda: source.load(at), lambda: unspeculated(center))  # type: ignore[no-any-return]


class Centering(Record):
    unit: Operand | None
    center: Operand

    def apply(self, at: Span, source: Source) -> Vector:
        return centered(source, at, None if self.unit is None else self.unit[at], self.center[at])

    def store(self, at: Span, unit: Vector, center: Vector) -> None:
        self.center[at] = center
        if self.unit is not None:
            self.unit[at] = unit


class Coefficients(Record):
    centering: Centering
    scale: Operand
    bias: Operand
    has_extremes: RareFlag | None = None  # it is clear while all cells are ordinary

    def apply(self, at: Span, source: Source) -> Vector:
        def center() -> Vector:
            return self.centering.for_rare_branch().apply(at, source)

        if self.has_extremes is None:
            x = self.centering.apply(at, source)
        elif self.is_quick:
            x = source.load(at)
        else:
            x = centered_if(self.has_extremes.word.scalar, source, at, center)
        return fma(x, self.scale[at], self.bias[at])


class Affine(Record):
    """The norm's own weight and bias."""

    weight: Operand | None = None
    bias: Operand | None = None

    def apply(self, at: Span, value: Vector) -> Vector:
        if self.weight is not None and self.bias is not None:
            return fma(value, self.weight[at], self.bias[at])
        return self.weighted(at, value) if self.bias is None else value + self.bias[at]

    def weighted(self, at: Span, value: Vector) -> Vector:
        return value if self.weight is None else value * self.weight[at].astype(value.element)


class Forward(Record):
    """All that gives the result before its post-ops."""

    source: Source
    coefficients: Coefficients
    affine: Affine

    def normalized(self, at: Span) -> Vector:
        return self.coefficients.apply(at, self.source)

    def result(self, at: Span) -> Vector:
        return self.affine.apply(at, self.normalized(at))


class Unquantized(Record):
    """The result after its post-ops."""

    forward: Forward
    post_ops: tuple[PostOp, ...]

    def load(self, at: Span) -> Vector:
        return after(self.post_ops, at, self.forward.result(at))


class Upstream(Record):
    """The gradient that arrives at a norm."""

    forward: Forward
    dy: Operand
    post_ops: tuple[PostOp, ...]
    is_real: Operand | None = None
    centering: Centering | None = None  # if the forward's leaves ordinary cells as they are

    def centered(self, at: Span) -> Vector:
        centering = self.centering or self.forward.coefficients.centering
        return centering.apply(at, self.forward.source)  # type: ignore[no-any-return]

    def gradient(self, at: Span, stores_operands: bool = False) -> Vector:
        """That of the result before its post-ops. Recomputing it gives the forward's own mask."""
        if not self.post_ops:
            return self.dy[at]  # type: ignore[no-any-return]
        t = self.forward.result(at)
        return gradient_before(self.post_ops, at, self.dy[at], t, stores_operands, self.is_real)


class Downstream(Record):
    """The gradient that leaves it."""

    y: Operand
    dy_scale: Operand
    addend: Operand | None

    def store(self, at: Span, upstream: Upstream, through_statistics: Vector | None) -> None:
        """The last is the part of dx that flows through the statistics, unless they are fixed."""
        g = upstream.gradient(at, stores_operands=True)
        scale = upstream.forward.affine.weighted(at, self.dy_scale[at])  # g * weight may overflow
        dx = g * scale if through_statistics is None else fma(g, scale, through_statistics)
        store(self.y, at, dx if self.addend is None else dx + self.addend[at], upstream.is_real)
