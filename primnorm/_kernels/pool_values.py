"""What the pooling kernels do with values: take one, combine two, deliver the result.

A *partial* is a sum, a maximum, or a maximum and its position in the window.

A plain maximum of small floats is taken of *keys*: integers of their size that sort like them. Less
the number of NaNs of one sign, the negative NaNs wrap around and join the others at the top.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from primnorm._kernels.epilogue import finish, operands, store_result
from primnorm._runtime.dtypes import INT128, UINT64
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline
from primnorm._simd.control import State, carry
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span, known, overlapping, whole
from primnorm._simd.vector import (
    Vector,
    as_bits,
    constant,
    either_is_nan,
    index,
    maximum,
    minimum,
    where,
)

Partial = tuple[Vector, ...]


def neutral(spec: KernelSpec, lanes: int) -> Partial:
    """What changes no result, and so stands for padding."""
    element = spec.operand("x").loaded
    if spec.option("reduction") == "sum":
        return (constant(0, element, lanes),)
    lowest = constant(-math.inf if element.is_float else element.limits[0], element, lanes)
    if (position := spec.option("position")) is None:
        return (lowest,)
    return lowest, constant(position.limits[1] // 2, position, lanes)


def as_partial(p: Cursor, value: Vector, earlier: Vector | None, tap: Vector | int) -> Partial:
    """`tap` is the value's position in this pass, and `earlier` that from the passes before."""
    if prescale := p.spec.option("prescale"):  # so that a sum of huge floats stays finite
        value *= prescale
    if nans := p.spec.option("to_key"):
        value = _in_order(value) - nans
    if (position := p.spec.option("position")) is None:
        return (value,)
    return value, (constant(0, position, value.lanes) if earlier is None else earlier) + tap


def _in_order(bits: Vector) -> Vector:
    """Between a float's bits and an integer that sorts like it. Both ways are the same."""
    return bits ^ where(bits < 0, constant(bits.element.limits[1], bits.element), 0)


def combine(spec: KernelSpec, left: Partial, right: Partial) -> Partial:
    a, b = left[0], right[0]
    if spec.option("reduction") == "sum":
        return (a + b,)
    if len(left) == 1:
        return (_with_nan(maximum(a, b), [a, b]),)
    wins = (b > a) | (b == a) & (right[1] < left[1])
    if a.is_float:
        wins |= b != b
    return where(wins, b, a), where(wins, right[1], left[1])


def combine_all(spec: KernelSpec, partials: list[Partial]) -> Partial:
    if spec.option("reduction") == "max" and len(partials[0]) == 1:
        values = [value for (value,) in partials]
        return (_with_nan(tree(maximum, values), values),)
    return tree(functools.partial(combine, spec), partials)


def _with_nan(largest: Vector, values: list[Vector]) -> Vector:
    """Make `largest` NaN if any value is. One comparison tests two values."""
    if not largest.is_float or len(values) == 1:
        return largest
    pairs = (either_is_nan(values[i - 1], values[i]) for i in range(0, len(values), 2))
    flags = tree(operator.or_, [as_bits(pair, largest.element) for pair in pairs])
    return (largest.bits | flags).view(largest.element)


@inline
def pool_span(box: Box, start: Vector, stop: Vector) -> Span:
    """A pool may store a result twice, so only a row shorter than a step needs a partial one."""
    wide = box.spec.wide
    return (
        overlapping(start, stop, wide)
        if box.spec.option("has_short_rows")
        else whole(minimum(start, stop - wide), wide)
    )


def over_row(box: Box, state: State, body: Callable[[Span, State], State]) -> State:
    """Run `body` on each step of a row. A short one of known length needs no loop."""
    spec, length = box.spec, box.sizes[-1]
    if spec.tail is None:
        return carry(
            index(0), length, spec.wide, state, lambda i, s: body(pool_span(box, i, length), s)
        )
    start = 0
    while (left := spec.tail - start) > 0:
        steps = min(spec.wide, -(-left // spec.narrow) * spec.narrow)
        state = body(known(max(0, min(start, spec.tail - steps)), spec.tail, steps), state)
        start += steps
    return state


@inline
def deliver(p: Cursor, at: Span, partial: Partial) -> None:
    """Store a partial for the next pass, or divide, dequantize and finish it."""
    value, spec = partial[0], p.spec
    if nans := spec.option("from_key"):
        value = _in_order(value + nans)
    divisors = operands(p, at, "divisor")
    if value.element == INT128 and divisors:
        value = _exact_quotient(value, tree(operator.mul, divisors).astype(UINT64))
    elif quotient := spec.option("quotient"):
        value = value.astype(quotient)
        if spec.has("src_zero"):
            value -= tree(operator.mul, [p.src_zero[at].astype(quotient), *operands(p, at, "real")])
        if divisors:
            value /= tree(operator.mul, divisors)
        if spec.has("inverse_divisor"):
            value *= p.inverse_divisor[at]
        if spec.has("src_scale"):
            value *= p.src_scale[at].astype(quotient)
    if len(partial) == 2:
        position = tree(operator.add, [partial[1], *operands(p, at, "base")])
        store_result(p, at, p.y_position, position)
    if spec.has("y"):  # a backward pass needs only the position
        finish(p, at, value)


def _exact_quotient(total: Vector, divisor: Vector) -> Vector:
    """Round a 128-bit quotient to even, by long division in 16-bit digits."""
    magnitude: Vector = abs(total)
    quotient, remainder = constant(0, INT128, total.lanes), constant(0, UINT64, total.lanes)
    for shift in range(112, -1, -16):
        current = remainder << 16 | (magnitude >> shift).astype(UINT64) & 0xFFFF
        digit = current / divisor
        quotient, remainder = quotient << 16 | digit.astype(INT128), current - digit * divisor
    quotient += (2 * remainder + (quotient.astype(UINT64) & 1) > divisor).astype(INT128)
    return where(total < 0, -quotient, quotient)
