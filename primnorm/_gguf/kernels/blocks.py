"""Reads a block of any format, and writes those that have a rule, as llama.cpp rounds them."""

from __future__ import annotations

import itertools
import math

from primnorm._gguf.formats import BlockFormat, Field
from primnorm._gguf.kernels.fields import load_integers, looked_up, store_codes
from primnorm._gguf.kernels.finite import tally_of
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import choose, unspeculated, when
from primnorm._simd.convert import decode, encode
from primnorm._simd.formats import FLOAT4_E2M1FN, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8, UINT16
from primnorm._simd.functions import log
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.shuffles import concatenate, fold
from primnorm._simd.spans import whole
from primnorm._simd.spec import EXACT, Function, Kernel, KernelSpec, Operand
from primnorm._simd.vector import (
    Vector,
    clamp,
    constant,
    copysign,
    index,
    iota,
    maximum,
    minimum,
    where,
)

_LANES = 32  # values that are decoded at once
_DOUBLED_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12  # MXFP4's magnitudes, for a `d` of half its power of two
_BELOW_A_HALF = 0.5 - 2.0**-25
_LARGEST_HALF = 65520 - 2.0**-8  # the largest float32 that rounds to a finite float16
_LARGEST_EXPONENT = 252  # of MXFP4. With a larger one, the highest codes overflow float32


class _Blocks(Kernel):
    """Its levels are (rows, blocks, a block's values or bytes)."""

    levels = 3

    x: Operand
    y: Operand
    format: BlockFormat

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT

    def compute(self) -> Vector:
        """Does one block, and returns its tally."""
        raise NotImplementedError

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            rows, blocks, _ = args.sizes
            tally = 0
            for row in range(rows):
                for block in range(blocks):
                    tally += _compute(args[row, block])
            return tally

        return kernel


@inline
def _compute(p: _Blocks) -> Vector:
    return p.compute()


class DecodeBlocks(_Blocks):
    def compute(self) -> Vector:
        block = self.format
        is_mx = block.rule == "exponent"
        d = _half_power_of_two(self.x[whole(block.d, 1)]) if is_mx else self._half(block.d)
        scales = d.lane(0) * self._floats(block.scales) if block.scales else d
        offsets = None if block.m is None else self._half(block.m)
        if block.dmin is not None:
            offsets = -(self._half(block.dmin).lane(0) * self._floats(block.mins))
        for start in range(0, block.length, _LANES):
            codes = load_integers(self.x, block.codes, range(start, start + _LANES))
            sub_blocks = [(start + i) * scales.lanes // block.length for i in range(_LANES)]
            codes = looked_up(block.table, codes) if block.table else codes
            values = _doubled_e2m1(codes) if is_mx else codes.astype(FLOAT32)
            values *= scales.shuffle(sub_blocks)
            if offsets is not None:
                values += offsets.shuffle(sub_blocks)
            self.y[whole(start, _LANES)] = values
        return index(0)

    def _half(self, offset: int) -> Vector:
        return decode(self.x[whole(offset, 2)].view(UINT16), FLOAT16)

    def _floats(self, fields: tuple[Field, ...]) -> Vector:
        return concatenate([load_integers(self.x, f, range(f.length)) for f in fields]).astype(
            FLOAT32
        )


def _half_power_of_two(exponent: Vector) -> Vector:
    """`2 ** (exponent - 128)`. Unlike in e8m0, 255 is a number."""
    wide = exponent.astype(INT32)
    return where(wide < 2, (wide + 1) << 21, (wide - 1) << 23).view(FLOAT32)


def _doubled_e2m1(codes: Vector) -> Vector:
    return decode(codes.astype(UINT8), FLOAT4_E2M1FN) * 2 + 0.0  # which turns -0 into 0


class EncodeBlocks(_Blocks):
    lookahead: Lookahead

    def compute(self) -> Vector:
        block, x = self.format, self.x[whole(0, self.format.length)]
        self.lookahead.fetch(whole(0, block.length))
        rules = {
            "magnitude": self._by_magnitude,
            "extreme": self._by_extreme,
            "range": self._by_range,
            "exponent": self._by_exponent,
        }
        codes = rules[block.rule or ""](x).astype(INT32)  # which drops their fractions
        store_codes(self.y, block.codes, codes.astype(UINT8))
        largest = _largest_magnitude(x)  # which all rules but one have found anyway
        if block.rule == "exponent":
            return tally_of(largest)
        with when(~(largest.lane(0) < math.inf), likely=False):  # the block then reads as NaN
            self._store_half(block.d, constant(math.nan, FLOAT32, 1))
        return index(0)

    def _by_magnitude(self, x: Vector) -> Vector:
        highest = (1 << self.format.codes.width - 1) - 1
        scaled = abs(x) * self._store_d(_largest_magnitude(x) / highest)
        return copysign(_bounded(scaled + _BELOW_A_HALF, highest), x)  # ties go away from 0

    def _by_extreme(self, x: Vector) -> Vector:
        largest, zero = _largest_magnitude(x), self.format.codes.zero
        # Of equal magnitudes the first counts. Its sign comes along in the last bit.
        keys = iota(INT32, x.lanes) * 2 - (x.bits >> 31)
        first = fold(where(abs(x).bits == largest.bits.lane(0), keys, 2 * x.lanes), 1, minimum)
        extreme = (largest.bits | first << 31).view(FLOAT32)
        scaled = x * self._store_d(extreme / -zero)
        return _bounded(scaled + (zero + 0.5), 2 * zero - 1)

    def _by_range(self, x: Vector) -> Vector:
        highest = (1 << self.format.codes.width) - 1
        low = self._store_half(self.format.m or 0, fold(x, 1, minimum))
        scaled = (x - low.lane(0)) * self._store_d((fold(x, 1, maximum) - low) / highest)
        return _bounded(scaled + 0.5, highest)

    def _by_exponent(self, x: Vector) -> Vector:
        largest = _largest_magnitude(x)
        # Rounded to float32 first, which takes what is just under a power of two up to it.
        logarithm = (log(largest.astype(FLOAT64)) * (1 / math.log(2))).astype(FLOAT32)
        exponent = (
            _bounded(logarithm.astype(FLOAT64) + 125, _LARGEST_EXPONENT).astype(INT32).astype(UINT8)
        )
        self.y[whole(self.format.d, 1)] = exponent
        d, magnitude = _half_power_of_two(exponent).lane(0), abs(x)
        codes = constant(0, INT32, x.lanes)
        for low, high in itertools.pairwise(_DOUBLED_E2M1):  # a tie goes to the lower
            codes += (magnitude > d * ((low + high) / 2)).astype(INT32)
        return where((x < 0) & (codes > 0), codes | 8, codes)

    def _store_d(self, d: Vector) -> Vector:
        """Returns what to multiply by."""
        saturated, d = self._store_half(self.format.d, d).lane(0), d.lane(0)

        def at_the_ends() -> Vector:
            inverse = where(d == 0, 0, 1 / saturated)
            return where(abs(inverse) < math.inf, inverse, math.nan)  # for codes of 0, as in `gguf`

        # A branch, since every code waits for this number.
        is_ordinary = (abs(d) >= 2.0**-126) & (abs(d) <= _LARGEST_HALF)
        return choose(is_ordinary, lambda: 1 / d, lambda: unspeculated(at_the_ends))  # type: ignore[no-any-return]

    def _store_half(self, offset: int, value: Vector) -> Vector:
        """Returns the value saturated, but not rounded: llama.cpp finds its codes from that."""
        value = clamp(value, -_LARGEST_HALF, _LARGEST_HALF)
        self.y[whole(offset, 2)] = encode(value, FLOAT16).view(UINT8)
        return value


def _largest_magnitude(x: Vector) -> Vector:
    """As integers, NaN is the largest."""
    return fold(abs(x).bits, 1, maximum).view(FLOAT32)


def _bounded(value: Vector, highest: int) -> Vector:
    """From 0, which NaN also becomes."""
    return minimum(maximum(value, 0), highest)  # type: ignore[no-any-return]
