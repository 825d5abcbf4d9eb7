"""The search for the scales of least squared error.

Each lane of a vector is one sub-block, so the search has no branch and no sum across lanes:

1. Try some grids over the sub-block's range. Fit each by least squares, and keep the best.
2. Choose the block's `d` and `dmin` so that the largest of those fits take the largest integers.
3. Try the integer scales and minima around each fit, by their true errors.
4. Fit `d` and `dmin` to the codes that those give, if that helps after rounding to float16.

The grids of step 1 use nearly all levels, which suits values that are spread evenly. Weights that
were quantized before lie on a *lattice*: whole steps apart, and often fewer steps than there are
levels. A block that looks so also takes steps 2 to 4 from its lattices, and keeps what is best.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._gguf.formats import BlockFormat
from primnorm._simd import memory
from primnorm._simd.control import State, advance, carry, loop, update_if
from primnorm._simd.convert import decode, encode, rint, rounded_to
from primnorm._simd.formats import FLOAT16, FLOAT32, UINT16
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import transposed, tree
from primnorm._simd.vector import (
    Vector,
    any_true,
    clamp,
    constant,
    copysign,
    fma,
    from_lanes,
    index,
    maximum,
    minimum,
    where,
)

_LEAST_IMPORTANCE = 1e-6  # beside a block's largest. It keeps every fit defined
# Without an importance, a value of its sub-block's mean square counts so much more than 0. That
# spares large weights: for 2% more squared error, SmolLM2 predicts 9% closer in KL divergence.
_EMPHASIS = 0.3
# How far rounding, as to bfloat16, may have moved a value off its lattice. In the finest steps.
_LATTICE_NOISE = 0.15
_SQUARE = 16  # elements and sub-blocks that are transposed at once


def nearest_level(block: BlockFormat, place: Vector) -> Vector:
    """The nearest of the numbers that a code can stand for."""
    return (
        _nearest(block.levels, block.levels, place)
        if block.table
        else rint(clamp(place, block.levels[0], block.levels[-1]))
    )


def nearest_code(block: BlockFormat, place: Vector) -> Vector:
    return (
        _nearest(block.levels, range(len(block.levels)), place)
        if block.table
        else nearest_level(block, place) + block.codes.zero
    )


def _nearest(levels: Sequence[int], results: Sequence[int], place: Vector) -> Vector:
    if len(levels) == 1:
        return constant(results[0], FLOAT32, place.lanes)
    half = len(levels) // 2
    lower, upper = (
        _nearest(levels[part], results[part], place) for part in (slice(half), slice(half, None))
    )
    return where(place > (levels[half - 1] + levels[half]) / 2, upper, lower)


def _reciprocal(value: Vector) -> Vector:
    return where(value == 0, 0, 1 / value)


def _larger(left: Vector, right: Vector) -> Vector:
    """In magnitude. A tie goes to the lower, whichever side that is."""
    return where(
        abs(maximum(left, right)) > abs(minimum(left, right)),
        maximum(left, right),
        minimum(left, right),
    )


def _half_at_least(value: Vector) -> Vector:
    """As a float16, of no smaller magnitude unless that overflows. A `d` is often subnormal."""
    size = minimum(abs(value), FLOAT16.limits[1])
    bits = encode(size, FLOAT16)
    return copysign(decode(bits + (decode(bits, FLOAT16) < size).astype(UINT16), FLOAT16), value)


def _better(best: State, candidate: State) -> State:
    """The first of each is its loss. A NaN never wins."""
    return tuple(
        where(candidate[0] < best[0], new, old) for new, old in zip(candidate, best, strict=True)
    )


class _Sums(NamedTuple):
    """Over a sub-block's levels `q`, weighted. `x` is less its mean, if the format has minima."""

    q: Vector
    qq: Vector
    xq: Vector


class _Fit(NamedTuple):
    """A sub-block's grid, before it is rounded to what a block can store."""

    scale: Vector
    offset: Vector
    centre: Vector  # the mean level


class SubBlocks:
    """A value is `scale * level + offset`."""

    def __init__(self, block: BlockFormat, values: Ring, importance: Ring | None) -> None:
        assert block.search
        self.block, self.rule = block, (importance and block.weighted_search) or block.search
        self.length, self.has_mins = block.length // block.sub_blocks, bool(block.mins)
        self.lanes = values.slots * values.lanes // self.length
        self.zeros = zeros = constant(0, FLOAT32, self.lanes)
        self.x = self._in_lanes(values)
        self.weights = self._weights(importance and self._in_lanes(importance))

        def survey(i: Vector, state: State) -> State:
            (low, high, total, weights), x, weight = state, self.x[i], self.weights[i]
            return minimum(x, low), maximum(x, high), fma(x, weight, total), weights + weight

        start = self.x[0], self.x[0], zeros, zeros
        low, self.high, total, self.weight = carry(0, self.length, 1, start, survey)
        # All offsets of a block have one sign. They are positive only if all its values are.
        self.is_lifted = self._per_block(minimum, low) > 0
        self.low = where(self.is_lifted, low, minimum(low, 0))
        self.mean = total / self.weight if self.has_mins else zeros
        self.weighted = Ring.unset(self.length, FLOAT32, self.lanes)
        with loop(self.length) as i:
            self.weighted[i] = (self.x[i] - self.mean) * self.weights[i]

    def _in_lanes(self, values: Ring) -> Ring:
        """Slot `i` has element `i` of each sub-block."""
        ring, side = Ring.unset(self.length, FLOAT32, self.lanes), min(_SQUARE, self.lanes)
        with loop(self.lanes // side) as across, loop(self.length // side) as down:
            starts = [((across * side + n) * self.length + down * side) * 4 for n in range(side)]
            rows = [memory.load(advance(values.address, start), FLOAT32, side) for start in starts]
            for n, row in enumerate(transposed(rows)):
                memory.store(
                    advance(ring.address, ((down * side + n) * self.lanes + across * side) * 4), row
                )
        return ring

    def _weights(self, importance: Ring | None) -> Ring:
        """Of each value's squared error."""

        def over_all(step: Callable[[Vector, Vector], Vector]) -> Vector:
            return carry(0, self.length, 1, (self.zeros,), lambda i, s: (step(i, s[0]),))[0]

        weights = Ring.unset(self.length, FLOAT32, self.lanes)
        if importance is None:
            squares = over_all(lambda i, total: fma(self.x[i], self.x[i], total))
            emphasis = _EMPHASIS * self.length / maximum(squares, 2.0**-100)
            with loop(self.length) as i:
                weights[i] = fma(self.x[i] * emphasis, self.x[i], 1)
        else:
            largest = over_all(lambda i, top: maximum(importance[i], top))
            factor = 1 / maximum(self._per_block(maximum, largest), 2.0**-126)
            with loop(self.length) as i:
                weights[i] = maximum(importance[i] * factor, _LEAST_IMPORTANCE)
        return weights

    def _over(self, step: Callable[[Vector, Vector, Vector, State], State], state: State) -> State:
        """`step` gets each value, its weight, and its weighted distance from the mean."""

        def four(start: Vector, state: State) -> State:
            for i in (start + n for n in range(4)):
                state = step(self.x[i], self.weights[i], self.weighted[i], state)
            return state

        return carry(0, self.length, 4, state, four)

    def _per_block(self, combine: Callable[[Vector, Vector], Vector], value: Vector) -> Vector:
        """Each lane gets the outcome for its whole block."""
        for bit in range(self.block.sub_blocks.bit_length() - 1):
            value = combine(value, value.shuffle([lane ^ 1 << bit for lane in range(self.lanes)]))
        return value

    def _sums(self, scale: Vector, offset: Vector) -> _Sums:
        inverse = _reciprocal(scale)
        shift = -offset * inverse

        def add(x: Vector, weight: Vector, weighted: Vector, sums: State) -> State:
            q = nearest_level(self.block, fma(x, inverse, shift) if self.has_mins else x * inverse)
            heavy = q * weight
            return sums[0] + heavy, fma(heavy, q, sums[1]), fma(weighted, q, sums[2])

        return _Sums(*self._over(add, (self.zeros,) * 3))

    def _error(self, scale: Vector, offset: Vector) -> Vector:
        inverse = _reciprocal(scale)

        def add(x: Vector, weight: Vector, _: Vector, state: State) -> State:
            x = x - offset if self.has_mins else x
            miss = fma(nearest_level(self.block, x * inverse), -scale, x)
            return state[1], fma(miss * weight, miss, state[0])

        return tree(operator.add, self._over(add, (self.zeros,) * 2))

    def search(self) -> dict[str, Vector]:
        """The blocks' fields, and the `inverse` and `shift` from a value to its level."""
        block, fit = self.block, self._best_fit()
        if block.scales:
            stored = self._stored(fit, *map(_half_at_least, self._units(fit)))
        else:
            ones, zeros = self.zeros + 1, self.zeros
            stored = (
                *self._refitted(rounded_to(fit.scale, FLOAT16), zeros, ones, zeros),
                ones,
                zeros,
            )
        if not block.table:  # whose uneven levels hold no lattice
            is_likely = self._may_be_on_lattices()
            stored = update_if(
                any_true(is_likely), stored, lambda usual: self._or_lattices(usual, fit, is_likely)
            )
        d, dmin, scales, mins = stored
        inverse = _reciprocal(d * scales)
        d += 0.0  # which turns -0 into 0
        fields = {"d": d, "inverse": inverse, "shift": dmin * mins * inverse}
        fields |= {"scales": scales} if block.scales else {}
        return fields | ({"dmin": dmin, "mins": mins} if self.has_mins else {})

    def _units(self, fit: _Fit) -> State:
        """The `d` and `dmin` with which the block's largest fits take the largest integers."""
        low, high = self.block.scales[0].limits
        scale, offset = (self._per_block(_larger, each) for each in (fit.scale, fit.offset))
        return scale / (low or high), offset / -high

    def _stored(self, fit: _Fit, d: Vector, dmin: Vector) -> State:
        """The final `d`, `dmin`, scales and minima."""
        scales, mins = self._best_integers(d, dmin, fit.scale, fit.centre)
        return *self._refitted(d, dmin, scales, mins), scales, mins

    def _best_fit(self) -> _Fit:
        zeros, low, extreme = self.zeros, self.low, _larger(self.low, self.high)
        ends = Ring.holding(
            from_lanes(
                [constant(end, FLOAT32) for grid in _padded(self.rule.grids) for end in grid]
            ),
            2,
        )

        def grid(number: Any) -> tuple[Vector, Vector]:
            bottom, top = ends[number].lane(0), ends[number].lane(1)
            if not self.has_mins:
                return extreme / top, zeros
            scale = (self.high - low) / (top - bottom)
            return scale, low - bottom * scale

        def fitted(number: Vector, best: State) -> State:
            sums = self._sums(*grid(number))
            moment = fma(self.mean, sums.q, sums.xq) if self.has_mins else sums.xq
            scale, centre = moment / sums.qq, sums.q / self.weight
            through_zero = (
                self.mean * self.mean * self.weight - scale * moment,
                scale,
                zeros,
                centre,
            )
            if not self.has_mins:
                return _better(best, (-scale * moment, scale, zeros, zeros))
            scale = sums.xq / fma(sums.q, -centre, sums.qq)
            offset = self.mean - scale * centre
            is_allowed = (scale > 0) & (scale < math.inf) & ((offset > 0) == self.is_lifted)
            free = -scale * sums.xq, scale, offset, centre
            return _better(best, tuple(map(where, [is_allowed] * 4, free, through_zero)))

        scale, offset = grid(index(0))
        is_flat = (self.high == low) if self.has_mins else extreme == 0
        start = where(is_flat, -math.inf, zeros + math.inf), scale, offset, zeros
        return _Fit(*carry(0, len(self.rule.grids), 1, start, fitted)[1:])

    @property
    def _most_steps(self) -> int:
        """From a sub-block's lowest value to its highest; without minima, from 0 to its extreme."""
        return max(map(abs, self.block.levels))

    def _extent(self, low: Vector, high: Vector) -> Vector:
        """What a lattice's steps add up to. Without minima, the extreme gets a negative level."""
        return high - low if self.has_mins else -_larger(low, high)

    def _may_be_on_lattices(self) -> Vector:
        """For each block. On a lattice, no two values are a fraction of the finest step apart.

        It is enough to compare neighbours. A few sub-blocks may fail, as those with an outlier do.
        """
        step = abs(self._extent(self.low, self.high)) / self._most_steps
        # With few levels even a narrow span of fractions tells, which leaves more room for noise.
        least, most = 0.4 if self._most_steps < 16 else _LATTICE_NOISE, 1 - _LATTICE_NOISE
        middle = step * ((least + most) / 2)

        def compare(x: Vector, _weight: Vector, _weighted: Vector, state: State) -> State:
            x = x if self.has_mins else abs(x)
            previous, nearest = state
            return x, minimum(abs(abs(x - previous) - middle), nearest)

        _, nearest = self._over(compare, (self.low if self.has_mins else self.zeros, step))
        fails = where(nearest < step * ((most - least) / 2), self.zeros + 1, 0)
        return self._per_block(operator.add, fails) <= self.block.sub_blocks / 8

    def _lattice(self, is_shared: Vector, otherwise: _Fit) -> _Fit:
        """The coarsest that holds each sub-block's values, or if it `is_shared` each block's."""

        def scoped(combine: Callable[[Vector, Vector], Vector], value: Vector) -> Vector:
            return where(is_shared, self._per_block(combine, value), value)

        low, high = scoped(minimum, self.low), scoped(maximum, self.high)
        extent, most = self._extent(low, high), self._most_steps
        offset = low if self.has_mins else self.zeros
        tolerance = scoped(operator.add, self.weight) * (extent / most) * (extent / most)
        tolerance *= _LATTICE_NOISE**2

        def try_steps(number: Vector, best: State) -> State:
            steps = self.zeros + number + 1
            # Only the lowest level has no opposite. Scales of one sign can share one integer.
            scale = where(steps < most, abs(extent), extent) / steps
            error = scoped(operator.add, self._error(scale, offset))
            # Each lattice lies within finer ones, which must not win by rounding errors.
            loss = error + (error + tolerance * 1e-3) * steps * 1e-2
            centre = (self.mean - offset) * _reciprocal(scale)
            return _better(best, (loss, scale, offset, centre))

        return _Fit(*carry(0, most, 1, (tolerance, *otherwise), try_steps)[1:])

    def _or_lattices(self, usual: State, fit: _Fit, is_likely: Vector) -> State:
        """What `_stored` gives for a lattice in each sub-block or one in all, if that is better."""

        def with_loss(stored: State) -> State:
            d, dmin, scales, mins = stored
            return self._per_block(operator.add, self._error(d * scales, -dmin * mins)), *stored

        def attempt(number: Vector, best: State) -> State:
            is_shared = self.zeros + number == 0
            lattice = self._lattice(is_shared, fit)
            # A shared step is `d` itself, so that float16 holds it as exactly as it can.
            whole = (self._per_block(_larger, each) for each in (lattice.scale, -lattice.offset))
            d, dmin = (
                rounded_to(where(is_shared, *units), FLOAT16)
                for units in zip(whole, self._units(lattice), strict=True)
            )
            loss, *stored = with_loss(self._stored(lattice, d, dmin))
            # A block's bytes must not depend on the blocks in the other lanes.
            return _better(best, (where(is_likely, loss, math.inf), *stored))

        return carry(0, 2, 1, with_loss(usual), attempt)[1:]

    def _best_integers(self, d: Vector, dmin: Vector, scale: Vector, centre: Vector) -> State:
        """A minimum follows its scale, so that the middle of the grid stays where it is."""
        (low, high), tried = self.block.scales[0].limits, self.rule.scales
        lowest = rint(clamp(scale * _reciprocal(d) - (tried - 1) / 2, low, high + 1 - tried))
        per_dmin = _reciprocal(dmin)

        def try_scale(number: Vector, best: State) -> State:
            scales = lowest + number
            if not self.has_mins:
                return _better(best, (self._error(d * scales, self.zeros), scales, self.zeros))
            ideal = (d * scales * centre - self.mean) * per_dmin
            least = rint(clamp(ideal - (self.rule.mins - 1) / 2, 0, high + 1 - self.rule.mins))

            def try_min(step: Vector, best: State) -> State:
                mins = least + step
                return _better(best, (self._error(d * scales, -dmin * mins), scales, mins))

            return carry(0, self.rule.mins, 1, best, try_min)

        return carry(
            0, tried, 1, (self.zeros + math.inf, self.zeros + high, self.zeros), try_scale
        )[1:]

    def _refitted(self, d: Vector, dmin: Vector, scales: Vector, mins: Vector) -> State:
        sums, mean, weight = self._sums(d * scales, -dmin * mins), self.mean, self.weight

        def total(value: Vector) -> Vector:
            return self._per_block(operator.add, value)

        # The normal equations of `d * (scales * q) - dmin * mins`.
        ss, sx = total(scales * scales * sums.qq), total(scales * fma(mean, sums.q, sums.xq))
        if not self.has_mins:
            fit = sx / ss
            rounded = rounded_to(fit, FLOAT16)
            return where(abs(rounded - fit) < abs(d - fit), rounded, d), dmin
        sm = total(scales * mins * sums.q)
        mm = total(mins * mins * weight)
        mx = total(mins * mean * weight)
        determinant = ss * mm - sm * sm
        fits = (sx * mm - mx * sm) / determinant, (sx * sm - mx * ss) / determinant

        def with_loss(*pair: Vector) -> State:
            a, b = (own - fit for own, fit in zip(pair, fits, strict=True))
            return a * a * ss - 2 * a * b * sm + b * b * mm, *pair

        is_sound = determinant > ss * mm * 1e-4
        halves = (
            where(is_sound, rounded_to(fit, FLOAT16), old)
            for fit, old in zip(fits, (d, dmin), strict=True)
        )
        return _better(with_loss(d, dmin), with_loss(*halves))[1:]


def _padded(grids: Sequence[Any]) -> list[Any]:
    """To a power of two."""
    return list(itertools.islice(itertools.cycle(grids), 1 << (len(grids) - 1).bit_length()))
