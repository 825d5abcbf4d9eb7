"""Each block format as data. A value is `d * scale * level + m`, or `... - dmin * min`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from primnorm._simd.formats import BFLOAT16, FLOAT16, FLOAT32


class Bits(NamedTuple):
    """Where `width` bits of each of some integers lie in a block.

    So many integers as `run` take neighbouring bytes. The next run takes the bits above theirs, and
    so on until those bytes are full.
    """

    offset: int
    width: int
    run: int = 1
    shift: int = 0  # of the first run

    def place(self, number: int) -> tuple[int, int]:
        """The byte and the shift of one integer."""
        group, layer = divmod(number // self.run, 8 // self.width)
        return self.offset + group * self.run + number % self.run, self.shift + layer * self.width


class Field(NamedTuple):
    """Some integers, each put together from `parts`, the lowest bits first."""

    length: int
    parts: tuple[Bits, ...]
    zero: int = 0  # what stands for 0
    is_signed: bool = False  # in two's complement

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(1 << self.width - 1) if self.is_signed else -self.zero
        return lowest, lowest + (1 << self.width) - 1


# How a block's `d` and codes are chosen:
#   magnitude  the largest magnitude gets the highest code
#   extreme    the value of largest magnitude gets the lowest code, whatever its sign
#   range      the lowest value gets code 0, and the highest gets the highest code
#   exponent   `d` is one byte, a power of two, and the codes are 4-bit floats, as in OCP MX
Rule = Literal["magnitude", "extreme", "range", "exponent"]


class Search(NamedTuple):
    """What the writer tries, in a format without a rule. See `kernels/fitting.py`."""

    # The levels at which a grid has a sub-block's lowest and highest value. Without minima, they
    # are those of 0 and of the value of largest magnitude.
    grids: tuple[tuple[float, float], ...]
    scales: int = 0  # how many integers, around the best grid's
    mins: int = 0  # for each of those


class BlockFormat(NamedTuple):
    name: str
    size: int  # bytes of a block
    codes: Field
    # The offsets of float16s.
    d: int = 0
    m: int | None = None
    dmin: int | None = None
    # Of equal sub-blocks, in their order.
    scales: tuple[Field, ...] = ()
    mins: tuple[Field, ...] = ()
    table: tuple[int, ...] = ()  # the level of each code, if that is not the code itself
    rule: Rule | None = None
    search: Search | None = None
    weighted_search: Search | None = None  # if importance needs a wider one

    @property
    def length(self) -> int:
        """The values of a block."""
        return self.codes.length

    @property
    def sub_blocks(self) -> int:
        return sum(field.length for field in self.scales) or 1

    @property
    def levels(self) -> Sequence[int]:
        lowest, highest = self.codes.limits
        return self.table or range(lowest, highest + 1)


def _field(length: int, *parts: Bits, zero: int = 0, is_signed: bool = False) -> Field:
    return Field(length, parts, zero, is_signed)


def _grids(bottoms: Sequence[float], tops: Sequence[float]) -> tuple[tuple[float, float], ...]:
    return tuple((bottom, top) for bottom in bottoms for top in tops)


def _steps(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * step / (count - 1) for step in range(count)]


_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4_GRIDS = _grids([0], [*_steps(-140, -110, 9), *_steps(102, 126, 7)])

# Eight of each in 12 bytes: four have bytes of their own, whose top bits serve the other four.
_SIX_BIT_SCALES = _field(4, Bits(4, 6, 4)), _field(4, Bits(12, 4, 4), Bits(4, 2, 4, shift=6))
_SIX_BIT_MINS = _field(4, Bits(8, 6, 4)), _field(4, Bits(12, 4, 4, shift=4), Bits(8, 2, 4, shift=6))

BLOCK_FORMATS = {
    each.name: each
    for each in (
        BlockFormat("Q8_0", 34, _field(32, Bits(2, 8), is_signed=True), rule="magnitude"),
        BlockFormat("Q4_0", 18, _field(32, Bits(2, 4, 16), zero=8), rule="extreme"),
        BlockFormat("Q4_1", 20, _field(32, Bits(4, 4, 16)), m=2, rule="range"),
        BlockFormat("Q5_0", 22, _field(32, Bits(6, 4, 16), Bits(2, 1), zero=16), rule="extreme"),
        BlockFormat("Q5_1", 24, _field(32, Bits(8, 4, 16), Bits(4, 1)), m=2, rule="range"),
        BlockFormat("MXFP4", 17, _field(32, Bits(1, 4, 16)), rule="exponent"),
        BlockFormat(
            "Q2_K",
            84,
            _field(256, Bits(16, 2, 32)),
            d=80,
            dmin=82,
            scales=(_field(16, Bits(0, 4, 16)),),
            mins=(_field(16, Bits(0, 4, 16, shift=4)),),
            search=Search(_grids(_steps(-0.5, 0.1, 4), _steps(2.9, 3.5, 4)), scales=3, mins=2),
        ),
        BlockFormat(
            "Q3_K",
            110,
            _field(256, Bits(32, 2, 32), Bits(0, 1, 32), zero=4),
            d=108,
            scales=(_field(16, Bits(96, 4, 8), Bits(104, 2, 4), zero=32),),
            search=Search(_grids([0], [*_steps(-4.6, -3.2, 5), 3, 3.4]), scales=3),
            weighted_search=Search(
                _grids([0], [*_steps(-5.6, -2.4, 17), *_steps(2.2, 4.2, 9)]), scales=5
            ),
        ),
        BlockFormat(
            "Q4_K",
            144,
            _field(256, Bits(16, 4, 32)),
            dmin=2,
            scales=_SIX_BIT_SCALES,
            mins=_SIX_BIT_MINS,
            search=Search(_grids(_steps(-0.5, 0.4, 4), _steps(14.6, 15.5, 4)), scales=3, mins=3),
        ),
        BlockFormat(
            "Q5_K",
            176,
            _field(256, Bits(48, 4, 32), Bits(16, 1, 32)),
            dmin=2,
            scales=_SIX_BIT_SCALES,
            mins=_SIX_BIT_MINS,
            search=Search(_grids(_steps(-0.4, 0.5, 3), _steps(30.5, 31.4, 3)), scales=4, mins=4),
        ),
        BlockFormat(
            "Q6_K",
            210,
            _field(256, Bits(0, 4, 64), Bits(128, 2, 32), zero=32),
            d=208,
            scales=(_field(16, Bits(192, 8), is_signed=True),),
            search=Search(_grids([0], [-29.5]), scales=24),
        ),
        BlockFormat(
            "IQ4_NL", 18, _field(32, Bits(2, 4, 16)), table=_IQ4_LEVELS, search=Search(_IQ4_GRIDS)
        ),
        BlockFormat(
            "IQ4_XS",
            136,
            _field(256, Bits(8, 4, 16)),
            scales=(_field(8, Bits(4, 4), Bits(2, 2), zero=32),),
            table=_IQ4_LEVELS,
            search=Search(_IQ4_GRIDS, scales=3),
        ),
    )
}

# Those without blocks.
FLOAT_FORMATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
