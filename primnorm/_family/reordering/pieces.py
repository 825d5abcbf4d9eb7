"""Cuts a dimension that two layouts block differently into pieces that are plain loop nests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from primnorm._plan.sizes import Size, is_fixed, round_up
from primnorm._plan.views import View

# How one array stores a dimension: for each of its axes, from the most significant, how many
# elements one index spans and how many bytes it moves. The last spans 1.
Digits = Sequence[tuple[int, Size]]


class Piece(NamedTuple):
    """The indices `start + Σ i * step`, for each loop's `i` below its `count`."""

    start: int
    loops: tuple[tuple[Size, int], ...]  # count, step


def digits_of(view: View) -> dict[str, Digits]:
    """By dimension, for a view whose axes are named by `block_axis`."""
    found: dict[str, dict[int, Size]] = {}
    for axis, stride in view.strides.items():
        dimension, _, span = axis.partition("/")
        found.setdefault(dimension, {1: 0})[int(span or 1)] = stride
    return {
        d: [(span, own[span]) for span in sorted(own, reverse=True)] for d, own in found.items()
    }


def distance(start: int, stop: int, digits: Digits) -> Size:
    """The bytes from one index to another."""
    total = 0
    for span, stride in digits:
        (first, start), (last, stop) = divmod(start, span), divmod(stop, span)
        total += (last - first) * stride
    return total


def cut(start: int, stop: Size, sides: Sequence[Digits]) -> list[Piece]:
    """Pieces that cover a range, such that each loop has one stride on every side."""
    if not is_fixed(stop):  # then it starts at 0, and any blocks are whole
        period = math.lcm(*(digits[0][0] for digits in sides))
        inside = cut(0, period, sides)
        return [Piece(piece.start, ((stop // period, period), *piece.loops)) for piece in inside]
    if stop <= start:
        return []
    # On each side, the largest block whose border the range crosses.
    tops = [
        next((span for span, _ in digits if start // span != (stop - 1) // span), 1)
        for digits in sides
    ]
    period = math.lcm(*tops)
    if period == 1:
        return [Piece(start, ((stop - start, 1),))]
    first = round_up(start, period)
    if (repeats := (stop - first) // period) >= 2:
        inside = cut(first, first + period, sides)
        repeated = [Piece(piece.start, ((repeats, period), *piece.loops)) for piece in inside]
        return cut(start, first, sides) + repeated + cut(first + repeats * period, stop, sides)
    block = max(tops)
    borders = [start, *range(start // block * block + block, stop, block), stop]
    return [p for low, high in itertools.pairwise(borders) for p in cut(low, high, sides)]
