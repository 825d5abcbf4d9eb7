"""Operations across lanes: folds, interleaves and register transposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from primnorm._simd.vector import Vector

T = TypeVar("T")
Combine = Callable[[Vector, Vector], Vector]

HALF_LINE = 16  # bytes within which every SIMD instruction set shuffles cheaply


def tree(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine values pairwise, in their order."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:]))


def fold(value: Vector, lanes: int, combine: Combine) -> Vector:
    """Combine the lanes whose numbers are equal modulo `lanes`."""
    while value.lanes % (2 * lanes) == 0:
        half = value.lanes // 2
        value = combine(value.part(0, half), value.part(half, half))
    return tree(combine, split(value, lanes))


def fold_sum(value: Vector, lanes: int) -> Vector:
    return fold(value, lanes, Vector.__add__)


def fold_each(values: Sequence[Vector], combine: Combine = Vector.__add__) -> Vector:
    """Fold each of 2**n vectors into its own lane, in an order that is always the same.

    Pairs share their first folds, so that it takes three operations a vector, not three a fold.
    """
    lanes, count = values[0].lanes, len(values)
    if count < (side := min(lanes, HALF_LINE // values[0].element.size)):
        return fold_each([*values] * (side // count), combine).part(0, count)
    blocks = range(0, lanes, side)
    even = [block + own + i for block in blocks for own in (0, lanes) for i in range(0, side, 2)]
    while len(values) * side > count:
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [
            combine(a.shuffle(even, b), a.shuffle([i + 1 for i in even], b)) for a, b in pairs
        ]
    return concatenate([fold(value, side, combine) for value in values])


def split(value: Vector, lanes: int) -> list[Vector]:
    return [value.part(start, lanes) for start in range(0, value.lanes, lanes)]


def pieces(value: Vector) -> list[Vector]:
    """For a loop, which LLVM takes a vector through lane by lane unless they are a power of two."""
    lanes = value.lanes & -value.lanes
    return split(value, lanes) if lanes >= 4 else [value]


def concatenate(parts: Sequence[Vector]) -> Vector:
    def join(left: Vector, right: Vector) -> Vector:
        lanes = max(left.lanes, right.lanes)
        picks = [*range(left.lanes), *range(lanes, lanes + right.lanes)]
        return left.tile(lanes).shuffle(picks, right.tile(lanes))

    return tree(join, parts)


def interleave(parts: Sequence[Vector]) -> Vector:
    """Lane 0 of every part, then lane 1 of every part, and so on."""
    lanes = parts[0].lanes
    picks = [part * lanes + lane for lane in range(lanes) for part in range(len(parts))]
    return concatenate(parts).shuffle(picks)


def every(value: Vector, step: int, start: int = 0, channels: int = 1) -> Vector:
    """Every `step`-th group of `channels` lanes, from group `start`."""
    groups = range(start, value.lanes // channels, step)
    return value.shuffle([group * channels + lane for group in groups for lane in range(channels)])


def zip_rows(rows: Sequence[Vector], block: int) -> list[Vector]:
    """Interleave 2**n rows within each block of lanes: row k gets the k-th part of the outcome.

    Each round zips the first half of the rows with the second. With blocks of 16 bytes, a zip is
    one unpack instruction.
    """
    lanes, middle, half = rows[0].lanes, len(rows) // 2, block // 2

    def zipped(offset: int) -> list[int]:
        firsts = (start + offset + i for start in range(0, lanes, block) for i in range(half))
        return [lane for first in firsts for lane in (first, first + lanes)]

    for _ in range(len(rows).bit_length() - 1):
        pairs = zip(rows[:middle], rows[middle:], strict=True)
        rows = [
            upper.shuffle(zipped(offset), lower) for upper, lower in pairs for offset in (0, half)
        ]
    return list(rows)


def transpose_squares(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose the square blocks that stand side by side in `rows`."""
    return zip_rows(rows, len(rows))


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose one square: first within blocks of 16 bytes, and then the blocks themselves."""
    lanes = len(rows)
    side = min(lanes, HALF_LINE // rows[0].element.size)
    groups = [transpose_squares(rows[start : start + side]) for start in range(0, lanes, side)]
    for _ in range(len(groups).bit_length() - 1):
        pairs = list(zip(groups[::2], groups[1::2], strict=True))
        groups = [
            [every(concatenate(pair), 2, start, side) for pair in zip(*two, strict=True)]
            for start in (0, 1)
            for two in pairs
        ]
    return [row for group in groups for row in group]
