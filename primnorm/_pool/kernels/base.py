"""What all pooling kernels do with values: take one, combine two, deliver the result.

A *partial* is a reduction so far: a value, and perhaps its argmax; or further sums, of which a
count of elements is the last.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from primnorm._fusion.epilogue import Epilogue, fastmath_with, store
from primnorm._pool.kernels.variance import Partial, Spread, about_itself, merged
from primnorm._pool.reducers import Reducer
from primnorm._simd.control import State, carry, may_have_overflowed, when
from primnorm._simd.convert import regained
from primnorm._simd.formats import (
    FLOAT32,
    INT16,
    INT32,
    INT64,
    INT128,
    UINT16,
    UINT64,
    Format,
    signed,
)
from primnorm._simd.memory import opaque
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import split, tree
from primnorm._simd.spans import Body, Span, over_row, overlapping, span, whole
from primnorm._simd.spec import CACHE_LINE, Kernel, Operand, Parameter, Record
from primnorm._simd.vector import (
    Vector,
    any_true,
    as_bits,
    constant,
    either_is_nan,
    fma,
    iota,
    maximum,
    minimum,
    where,
)


def in_order(bits: Vector) -> Vector:
    """Between a float's bits and an integer that sorts like it. Both ways are the same.

    A plain maximum of small floats is taken of such *keys*. Less the number of NaNs of one sign,
    the negative NaNs wrap around and join the others at the top; plus that, all are at the bottom.
    """
    return bits ^ where(bits < 0, constant(bits.element.limits[1], bits.element), 0)


def _half_to_the(exponent: Vector, element: Format) -> Vector:
    return ((element.bias - exponent).astype(signed(element.bits)) << element.mantissa).view(
        element
    )


class Division(Record):
    """How a result is divided and dequantized."""

    arithmetic: Format | None  # an integer type gives the exact quotient, and None that of 128 bits
    divisor: Parameter = None
    known_divisor: int | None = None  # for 16 bits, in place of `divisor`
    is_far_from_ties: bool = False  # every quotient, so that float32's error changes no rounding
    is_power_of_two: bool = False  # the divisor, which has no factors
    factors: tuple[Operand, ...] = ()  # of the divisor, that vary along an axis
    prescale: Parameter = None  # as in `PoolKernel`
    scale: Operand | None = None  # the source's
    zero_point: Operand | None = None
    real_counts: tuple[Operand, ...] = ()  # whose product is how often a sum has the zero point

    def count(self, at: Span) -> Vector:
        """The whole divisor, which is a scalar if nothing varies."""
        factors = [factor[at] for factor in self.factors]
        return tree(operator.mul, [self.divisor.astype(self.arithmetic), *factors])  # type: ignore[no-any-return]

    def apply(self, at: Span, value: Vector) -> Vector:
        factors = [factor[at] for factor in self.factors]
        if self.arithmetic is None:
            divisor = tree(operator.mul, [self.divisor.tile(value.lanes), *factors])
            # A lane beyond the row's end may have a factor of 0, which would trap.
            return _exact_quotient(value, maximum(divisor.astype(UINT64), 1))
        value = value.astype(self.arithmetic)
        if self.known_divisor:
            return _short_quotient(value, self.known_divisor)
        if self.is_far_from_ties:
            return _nearest(value, self.divisor)
        if not self.arithmetic.is_float:
            return _small_quotient(
                value, tree(operator.mul, [self.divisor.astype(INT32), *factors])
            )
        if self.zero_point is not None:
            counts = [count[at] for count in self.real_counts]
            value -= tree(operator.mul, [self.zero_point[at].astype(self.arithmetic), *counts])
        if self.divisor is not None:
            divisor = self.divisor.astype(self.arithmetic)
            value = (
                value * (1 / divisor)
                if self.is_power_of_two
                else value / tree(operator.mul, [divisor, *factors])
            )
        if self.prescale is not None:
            value = regained(value, 1 / _half_to_the(self.prescale, self.arithmetic))
        return value if self.scale is None else value * self.scale[at].astype(self.arithmetic)


def _short_quotient(total: Vector, divisor: int) -> Vector:
    """Round a mean of bytes to even. LLVM turns a division by a constant into a multiplication."""
    is_signed = total.element.kind == "signed"
    offset = 128 * divisor if is_signed else 0  # which makes a sum of bytes positive
    total = total.view(UINT16) + offset
    # Only an even divisor can tie. Then one less rounds down, as an even quotient must.
    is_odd = 1 if divisor % 2 else total // divisor & 1
    quotient = (total + (divisor // 2 - 1) + is_odd) // divisor
    return (quotient - offset // divisor).view(INT16)


def _nearest(dividend: Vector, divisor: Vector) -> Vector:
    """The integer nearest to a quotient of up to 20 bits, as float32 computes that."""
    shifter = constant(1.5 * 2**FLOAT32.mantissa, FLOAT32)  # adding it rounds
    return fma(dividend.astype(FLOAT32), 1 / divisor.astype(FLOAT32), shifter).bits - shifter.bits  # type: ignore[no-any-return]


def _small_quotient(total: Vector, divisor: Vector) -> Vector:
    """Round to even a quotient of up to 20 bits. A guess at a half less is right or 1 too low."""
    lowered = total - (divisor >> 1)
    guess = _nearest(lowered, divisor)
    wins_tie = guess & (~divisor & 1)
    return where(lowered + wins_tie > guess * divisor, guess + 1, guess)


def _exact_quotient(total: Vector, divisor: Vector) -> Vector:
    """Round a 128-bit quotient to even, by long division in 16-bit digits."""
    magnitude: Vector = abs(total)
    quotient, remainder = constant(0, INT128, total.lanes), constant(0, UINT64, total.lanes)
    for shift in range(112, -1, -16):
        current = remainder << 16 | (magnitude >> shift).astype(UINT64) & 0xFFFF
        digit = current // divisor
        quotient, remainder = quotient << 16 | digit.astype(INT128), current - digit * divisor
    quotient += (2 * remainder + (quotient.astype(UINT64) & 1) > divisor).astype(INT128)
    return where(total < 0, -quotient, quotient)


class Delivery(Record):
    """Where a partial goes: to the next pass as it is, or finished, to the result."""

    epilogue: Epilogue | None  # a backward pass needs only the argmax
    sums: tuple[Operand, ...] = ()  # for the next pass
    min_count: Parameter = None  # with fewer elements, the result is NaN
    divides_by_count: bool = False
    spread: Spread | None = None
    argmax: Operand | None = None
    argmax_bases: tuple[Operand, ...] = ()  # from which each window's pass counted
    argmax_base: Parameter = None  # of the tile
    is_real: Operand | None = None  # as in `Epilogue`, for the argmax or the mean
    key_nans: int | None = None  # if the values are keys: what has been subtracted from them
    division: Division | None = None
    fits: Format | None = None  # an integer type that holds every quotient, so none is clamped
    finalizes: bool = False
    doubt: Operand | None = None  # to set if a sum has left the range of its type, or cancelled


class PoolKernel(Kernel):
    reducer: Reducer
    x: Operand
    x_argmax: Operand | None = None  # from the passes before
    argmax_type: Format | None = None
    x_sums: tuple[Operand, ...] = ()  # from the passes before
    counts: bool = False  # the elements that are not NaN
    # For the first pass.
    has_prologue: bool = False
    prescale: Parameter = None  # so that huge floats have a finite sum, halve them so many times
    key_nans: int | None = None
    delivery: Delivery

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.delivery.epilogue.post_ops if self.delivery.epilogue else ())

    @property
    def sources(self) -> tuple[Pointer, ...]:
        """Where the parts of a partial are, for a pass that follows another."""
        return tuple(each for each in (self.x, self.x_argmax, *self.x_sums) if each is not None)

    def identity(self, width: int) -> Partial:
        lanes, element = width * self.spec.row.channels, self.x.loaded
        value = constant(self.reducer.identity(element), element, lanes)
        if self.argmax_type is None:
            return value, *[constant(0, element, lanes)] * (self.reducer.further_sums + self.counts)
        return value, constant(self.argmax_type.limits[1] // 2, self.argmax_type, lanes)

    def take(self, load: Callable[[Pointer], Vector], position: Vector | int) -> Partial:
        """`position` is that of the values within this pass's window."""
        reducer = self.reducer
        if reducer.moments == "pivoted" and not self.x_sums:
            return self._take_about_itself(load)
        value = load(self.x)
        is_present = value == value
        if self.has_prologue and reducer.skips_nan and not reducer.beats:
            value = where(is_present, value, 0)
        if self.has_prologue and reducer.prologue:
            value = reducer.prologue(value)
        if self.prescale is not None:
            value *= _half_to_the(self.prescale, value.element)
        if self.key_nans:
            value = in_order(value) - self.key_nans
        if self.x_sums:
            return value, *map(load, self.x_sums)
        if self.argmax_type is None:
            one = constant(1, value.element, value.lanes)
            count = [where(is_present, one, 0) if reducer.skips_nan else one] if self.counts else []
            if reducer.moments is None:
                return value, *count
            return value, value * value, *count
        earlier = (
            constant(0, self.argmax_type, value.lanes)
            if self.x_argmax is None
            else load(self.x_argmax)
        )
        return value, earlier + position

    def _take_about_itself(self, load: Callable[[Pointer], Vector]) -> Partial:
        stored = self.x.stored
        value = load(self.x.but(loaded=stored.native) if stored.is_long_integer else self.x)
        factor = None if self.prescale is None else _half_to_the(self.prescale, value.element)
        return about_itself(value, value == value if self.reducer.skips_nan else None, factor)

    def shifted(self, partial: Partial, distance: Vector) -> Partial:
        """With its argmax counted from so much earlier."""
        return partial if self.argmax_type is None else (partial[0], partial[1] + distance)

    def combine(self, *partials: Partial) -> Partial:
        if self.argmax_type is not None:
            return tree(self._pick, partials)
        if self.reducer.moments == "pivoted":
            return tree(merged, partials)
        values, *sums = zip(*partials, strict=True)
        combined = tree(self.reducer.combine, values)
        if self.reducer.beats and not self.reducer.skips_nan:
            combined = _with_nan(combined, values)
        return combined, *(tree(operator.add, each) for each in sums)

    def _pick(self, left: Partial, right: Partial) -> Partial:
        """Of equal values, the first."""
        assert self.reducer.beats
        a, b = left[0], right[0]
        wins = self.reducer.beats(b, a) | (b == a) & (right[1] < left[1])
        if a.is_float:
            wins |= b != b
        return where(wins, b, a), where(wins, right[1], left[1])

    def deliver(self, at: Span, partial: Partial) -> None:
        value, delivery = partial[0], self.delivery
        watched = value
        if delivery.spread is not None:
            value, watched = self._variance(at, partial)
        is_doubtful = None if delivery.doubt is None else self._is_doubtful(at, watched)
        if delivery.key_nans:
            value = in_order(value + delivery.key_nans)
        for target, part in zip(delivery.sums, partial[1:], strict=False):
            target[at] = part
        if delivery.divides_by_count:
            value /= partial[-1]
        value = self._unless_too_few(partial, value)
        if delivery.division is not None and delivery.spread is None:
            value = delivery.division.apply(at, value)
        if delivery.fits is not None:
            value = value.astype(delivery.fits)
        if delivery.finalizes and self.reducer.finalize:
            value = self.reducer.finalize(value)
        if delivery.argmax is not None:
            argmax = tree(operator.add, [partial[1], *(base[at] for base in delivery.argmax_bases)])
            if delivery.argmax_base is not None:
                argmax += delivery.argmax_base
            store(delivery.argmax, at, argmax, delivery.is_real)
        if delivery.epilogue is not None:
            delivery.epilogue.finish(at, value)
        if is_doubtful is not None:
            self._doubt_if(is_doubtful)

    def _unless_too_few(self, partial: Partial, value: Vector) -> Vector:
        least = self.delivery.min_count
        return value if least is None else where(partial[-1] < least, math.nan, value)

    def _variance(self, at: Span, partial: Partial) -> tuple[Vector, Vector]:
        """And what tells whether its sums are sound. This stores the mean."""
        (first, second, *_), delivery = partial, self.delivery
        spread, division = delivery.spread, delivery.division
        assert spread is not None
        count = partial[-1] if division is None else division.count(at)
        if self.reducer.moments == "sums":
            mean = first.astype(count.element) / count
            variance, watched = spread.of_sums(first, second, count)
        else:
            variance, mean = spread.about_pivot(partial)
            watched = variance
        if spread.mean is not None:
            store(spread.mean, at, self._unless_too_few(partial, mean), delivery.is_real)
        return variance, watched

    def _is_doubtful(self, at: Span, total: Vector) -> Vector:
        """Register by register and before the store, so that no odd vector crosses a branch."""
        lanes = math.gcd(total.lanes, CACHE_LINE // total.element.size)
        parts = split(total, lanes)
        if at.left is not None:
            real = (at.count * (total.lanes // at.width)).astype(INT32)
            numbers = iota(INT32, lanes)
            parts = [where(numbers < real - n * lanes, each, 0) for n, each in enumerate(parts)]
        if least := self.reducer.least_sound_sum:
            tests = [(each > 0) & (each < least) | (each == math.inf) for each in parts]
        elif self.reducer.moments:  # NaN in the data gives NaN
            tests = [each < 0 for each in parts]
        else:  # a sum keeps what is not finite
            tests = [~(abs(tree(operator.add, parts)) < math.inf)]
        is_doubtful = any_true(tree(operator.or_, tests))
        return opaque(is_doubtful.astype(INT64), is_pinned=True) != 0  # type: ignore[no-any-return]

    def _doubt_if(self, is_doubtful: Vector) -> None:
        with when(is_doubtful, likely=False):
            # NaN in the data is common, and no reason to pool again.
            is_confirmed = may_have_overflowed() if self.reducer.divides else is_doubtful
            with when(is_confirmed):
                self.delivery.doubt[whole(0, 1)] = constant(1, INT64)  # type: ignore[index]

    def over_row(self, state: State, body: Body) -> State:
        """Run `body` on each vector of a row. The last overlaps: storing twice is harmless."""
        row, length = self.spec.row, self.sizes[-1]
        width, unrolled = row.width, row.unrolled_width
        if row.length is not None:
            for start in range(0, row.length, unrolled):
                taken = min(unrolled, math.ceil((row.length - start) / width) * width)
                state = body(whole(min(start, row.length - taken), taken), state)
            return state
        if row.is_long:
            return carry(
                0,
                length,
                unrolled,
                state,
                lambda i, s: body(whole(minimum(i, length - unrolled), unrolled), s),
            )
        if unrolled > width:
            return over_row(row, length, state, body, may_repeat=1)
        if state:
            return carry(
                0, length, width, state, lambda i, s: body(overlapping(i, length, width), s)
            )
        with when(length >= width):
            carry(
                0,
                length,
                width,
                (),
                lambda i, _: body(whole(minimum(i, length - width), width), ()),
            )
        with when(length < width):
            body(span(0, length, width), ())
        return ()

    def deliver_row(self, partial_at: Callable[[Span], Partial]) -> None:
        def step(at: Span, _: State) -> State:
            self.deliver(at, partial_at(at))
            return ()

        self.over_row((), step)


def _with_nan(picked: Vector, values: Sequence[Vector]) -> Vector:
    """Make `picked` NaN if any value is. One comparison tests two values."""
    if not picked.is_float or len(values) == 1:
        return picked
    pairs = (either_is_nan(values[i - 1], values[i]) for i in range(0, len(values), 2))
    flags = tree(operator.or_, [as_bits(pair, picked.element) for pair in pairs])
    return (picked.bits | flags).view(picked.element)
