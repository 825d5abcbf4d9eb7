"""How a norm's kernels get from x to its normalized value, and from dy to dx.

The statistics reach them as coefficients. `centered` is `(x - mean) * unit`, where `unit` is a
power of two near 1/σ, so that nothing overflows however large or small `x` is; formats of small
range need none. A scale and a bias finish the normalization, with the part of the mean that did not
fit the arithmetic's type. Where the norm's own weight and bias are per channel, those include them.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._fusion.epilogue import PostOp, Source, after, gradient_before, store
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, fma


class CoefficientValues(NamedTuple):
    unit: Vector | None
    center: Vector
    scale: Vector
    bias: Vector

    def centered(self, x: Vector) -> Vector:
        return x + self.center if self.unit is None else fma(x, self.unit, self.center)

    def normalized(self, x: Vector) -> Vector:
        return fma(self.centered(x), self.scale, self.bias)


class Coefficients(Record):
    unit: Operand | None
    center: Operand
    scale: Operand
    bias: Operand

    def load(self, at: Span) -> CoefficientValues:
        unit = None if self.unit is None else self.unit[at]
        return CoefficientValues(unit, self.center[at], self.scale[at], self.bias[at])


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

    def centered(self, at: Span) -> Vector:
        return self.coefficients.load(at).centered(self.source.load(at))

    def normalized(self, at: Span) -> Vector:
        return self.coefficients.load(at).normalized(self.source.load(at))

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

    def store(self, at: Span, upstream: Upstream, through_statistics: tuple[Vector, ...]) -> None:
        """The last is a scale and a bias for centered x, or nothing if statistics are constants."""
        g = upstream.gradient(at, stores_operands=True)
        scale = upstream.forward.affine.weighted(at, self.dy_scale[at])  # g * weight may overflow
        if through_statistics:
            dx = fma(g, scale, fma(upstream.forward.centered(at), *through_statistics))
        else:
            dx = g * scale
        store(self.y, at, dx if self.addend is None else dx + self.addend[at], upstream.is_real)
