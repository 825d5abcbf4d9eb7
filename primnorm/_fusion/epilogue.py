"""The two ends that all kernels share: reading a real value, and finishing a result."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from primnorm._fusion import exact, quotients
from primnorm._fusion.typed import formula_of
from primnorm._simd.convert import decode, difference, encode, float64_parts
from primnorm._simd.formats import Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import CONTRACT, EXACT, Operand, Record
from primnorm._simd.vector import Vector, where


class Source(Record):
    """An input, and what its stored values mean."""

    x: Operand
    scale: Operand | None = None
    zero_point: Operand | None = None
    has_zero_scale: bool = False
    steps: tuple[PostOp, ...] = ()  # that compute the value from that of `x`, such as a residual's

    @property
    def is_computed(self) -> bool:
        """Then a kernel that loads each element several times has it written to scratch first."""
        return self.scale is not None or bool(self.steps)

    def unrounded(self) -> Source:
        """The same, but a 64-bit integer loads as one, for an `Epilogue` that takes it as it is."""
        stays_whole = self.x.stored.is_long_integer and self.scale is None
        return replace(self, x=self.x.but(loaded=self.x.stored.native)) if stays_whole else self

    def rest(self, at: Span) -> Vector | None:
        """What `load` leaves out, if it rounds a 64-bit integer to float64."""
        is_quantized = self.scale is not None or self.zero_point is not None
        if is_quantized or not self.x.stored.is_long_integer:
            return None
        return float64_parts(decode(self.x.load_raw(at), self.x.stored))[1]

    def load(self, at: Span, offset: Vector | None = None) -> Vector:
        """From `offset` bytes further on, where the scale must be the same."""
        x = self.x if offset is None else self.x + offset
        value = real_value(x, at, self.scale, self.zero_point)
        value = unless_scale_is_zero(self, at, value) if self.x.stored.is_float else value
        return after(self.steps, at, value)


def unless_scale_is_zero(side: Any, at: Span, value: Vector) -> Vector:
    """0 where a `Source` or an `Epilogue` has a scale of 0, even for infinity and NaN."""
    return where(side.scale[at] == 0, 0, value) if side.has_zero_scale else value


def real_value(x: Operand, at: Span, scale: Operand | None, zero_point: Operand | None) -> Vector:
    if zero_point is None:
        value: Vector = x[at]
    else:
        value = difference(decode(x.load_raw(at), x.stored), zero_point[at], x.loaded)
    return value if scale is None else value * scale[at]


class PostOp(Record):
    formula: str  # for `formula_of`
    operands: tuple[Operand, ...]  # its constants first
    gradients: tuple[Operand | None, ...] = ()  # where a backward pass stores those of the arrays
    is_exact: bool = False  # one of `exact.FORMULAS`. Only the first steps can be

    def load_operands(self, at: Span) -> list[Vector]:
        return [operand[at] for operand in self.operands]


class Epilogue(Record):
    """A result, and what is done to a value on its way there."""

    y: Operand
    post_ops: tuple[PostOp, ...] = ()
    scale: Operand | None = None  # to divide by
    reciprocal: Operand | None = None  # or to multiply by
    scale_adjust: Operand | None = None
    zero_point: Operand | None = None
    has_zero_scale: bool = False
    through: Format | None = None  # to quantize to, if not the type of `y`
    dequantizes: bool = False  # from that again
    saturate: bool = False
    is_real: Operand | None = None  # 0 for the padding of a block, which is written as 0

    @property
    def has_arithmetic(self) -> bool:
        return bool(self.post_ops) or self.scale is not None or self.reciprocal is not None

    def finish(self, at: Span, value: Vector | exact.Pair) -> None:
        """Apply the post-ops, quantize, narrow once, and store."""
        others = tuple(each for each in self.post_ops if not each.is_exact)
        for step in self.post_ops[: len(self.post_ops) - len(others)]:
            value = exact.FORMULAS[step.formula](
                *map(exact.pair_of, (value, *step.load_operands(at)))
            )
        needs_float = bool(others) or self.scale is not None or self.reciprocal is not None
        if isinstance(value, exact.Pair):
            value = value.nearest if needs_float else exact.rounded(value, self.y.stored)
        t = after(others, at, value.astype(self.y.loaded) if needs_float else value)
        zero_point = None if self.zero_point is None else self.zero_point[at]
        if self.through is not None:
            q = decode(self.quantize(at, t, self.through, True, zero_point), self.through)
            if self.dequantizes:
                assert self.scale is not None
                real = self.scale.loaded
                q = q.astype(real) if zero_point is None else difference(q, zero_point, real)
                q *= self.scale[at]
            raw = encode(q, self.y.stored, self.saturate)
        else:
            raw = self.quantize(at, t, self.y.stored, self.saturate, zero_point)
        _store_raw(self.y, at, raw, self.is_real)

    def quantize(
        self, at: Span, t: Vector, stored: Format, saturate: bool, zero_point: Vector | None
    ) -> Vector:
        """The bits that stand for `t`."""
        if self.scale is not None:
            t = t.astype(self.scale.loaded)
            if self.scale_adjust is None and quotients.suits(at, t, self.scale, stored):
                return quotients.encoded(at, t, self.scale, self.has_zero_scale, stored, zero_point)
            t = unless_scale_is_zero(self, at, t / self.scale[at])
        if self.reciprocal is not None:
            t *= self.reciprocal[at]
        if self.scale_adjust is not None:
            t *= self.scale_adjust[at]
        return encode(t, stored, saturate, zero_point)


def after(post_ops: tuple[PostOp, ...], at: Span, t: Vector) -> Vector:
    for post_op in post_ops:
        t = formula_of(post_op.formula).value(t, *post_op.load_operands(at))
    return t


def store(target: Operand, at: Span, value: Vector, is_real: Operand | None = None) -> None:
    """Store a result that has no post-ops."""
    _store_raw(target, at, encode(value, target.stored), is_real)


def _store_raw(target: Operand, at: Span, raw: Vector, is_real: Operand | None) -> None:
    target.store_raw(at, raw if is_real is None else where(is_real[at] != 0, raw, 0))


def _inputs_of(post_ops: tuple[PostOp, ...], at: Span, t: Vector) -> list[list[Vector]]:
    """The arguments of each post-op's formula."""
    inputs = []
    for post_op in post_ops:
        inputs.append([t, *post_op.load_operands(at)])
        t = formula_of(post_op.formula).value(*inputs[-1])
    return inputs


def gradient_before(
    post_ops: tuple[PostOp, ...],
    at: Span,
    g: Vector,
    t: Vector,
    stores_operands: bool = False,
    is_real: Operand | None = None,
) -> Vector:
    """Carry a gradient back through the post-ops of `t`, storing those of operands if asked."""
    for post_op, inputs in reversed(list(zip(post_ops, _inputs_of(post_ops, at, t), strict=True))):
        formula = formula_of(post_op.formula)
        assert formula.gradient
        for target, gradient in zip(post_op.gradients, formula.operand_gradients, strict=False):
            if stores_operands and target is not None:
                store(target, at, gradient(g, *inputs), is_real)
        g = formula.gradient(g, *inputs)
    return g


def operand_gradient(
    post_ops: tuple[PostOp, ...], at: Span, g: Vector, t: Vector, step: int, place: int
) -> Vector:
    """That of one array of one post-op."""
    formula, inputs = formula_of(post_ops[step].formula), _inputs_of(post_ops, at, t)[step]
    g = gradient_before(post_ops[step + 1 :], at, g, formula.value(*inputs))
    return formula.operand_gradients[place](g, *inputs)


def fastmath_with(post_ops: tuple[PostOp, ...]) -> frozenset[str]:
    """A backward pass must cut where its forward did, and `hardsigmoid` must hit its kink."""
    return EXACT if post_ops else CONTRACT


def long_formulas(post_ops: tuple[PostOp, ...]) -> int:
    return sum(formula_of(post_op.formula).is_long for post_op in post_ops)
