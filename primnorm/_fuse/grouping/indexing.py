"""Follows the index of an element through views, as a linear function of a kernel's loops.

A reshape is linear only if the loops suit both shapes. So a loop is split in two where it must be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primnorm._fuse.grouping.graph import Node
from primnorm._fusion.array_types import Shape

Linear = tuple[int, ...]  # a constant, and then a factor for each loop
Index = tuple[Linear, ...]  # for each axis


class Loop(NamedTuple):
    axis: int  # of the kernel's shape
    size: int
    step: int  # along that axis


class NeedsSplit(Exception):
    def __init__(self, loop: int, inner: int) -> None:
        self.loop, self.inner = loop, inner


class NeedsBuffer(Exception):
    """A value cannot be computed where it is read."""

    def __init__(self, node: Node) -> None:
        self.node = node


def split(loops: list[Loop], where: NeedsSplit) -> list[Loop]:
    (axis, size, step), inner = loops[where.loop], where.inner
    halves = Loop(axis, size // inner, step * inner), Loop(axis, inner, step)
    return [*loops[: where.loop], *halves, *loops[where.loop + 1 :]]


def identity(rank: int, loops: Sequence[Loop]) -> Index:
    return tuple((0, *(loop.step * (loop.axis == a) for loop in loops)) for a in range(rank))


def weighted_sum(index: Index, weights: Sequence[int], loops: int) -> Linear:
    total = [0] * (1 + loops)
    for linear, weight in zip(index, weights, strict=True):
        for place, factor in enumerate(linear if weight else ()):
            total[place] += factor * weight
    return tuple(total)


def broadcast_back(index: Index, shape: Shape, loops: int) -> Index:
    """That of an operand of this shape."""
    zero, own = (0,) * (1 + loops), index[len(index) - len(shape) :]
    return tuple(zero if size == 1 else linear for size, linear in zip(shape, own, strict=True))


def through(view: Node, index: Index, loops: Sequence[Loop]) -> Index:
    """That of the view's operand."""
    zero = (0,) * (1 + len(loops))
    if (sources := view.op.detail.sources) is not None:
        lines = ((s, zero if s.axis is None else index[s.axis]) for s in sources)
        return tuple((s.start + s.step * k, *(s.step * f for f in rest)) for s, (k, *rest) in lines)
    weights, weight = list[int](), 1
    for size in reversed(view.type.shape):
        weights.insert(0, weight)
        weight *= size
    rest, digits = weighted_sum(index, weights, len(loops)), list[Linear]()
    for size in reversed(view.args[0].type.shape):
        rest, digit = _divided(rest, size, loops, view.args[0].base)
        digits.insert(0, digit)
    return tuple(digits)


def _divided(linear: Linear, size: int, loops: Sequence[Loop], base: Node) -> tuple[Linear, Linear]:
    """The quotient and the remainder."""
    start, *factors = linear
    within = [factor if factor % size else 0 for factor in factors]
    reaches = [factor * (loop.size - 1) for factor, loop in zip(within, loops, strict=True)]
    low, high = (start % size + sum(side(reach, 0) for reach in reaches) for side in (min, max))
    if low >= 0 and high < size:
        quotient = (
            0 if own else factor // size for factor, own in zip(factors, within, strict=True)
        )
        return (start // size, *quotient), (start % size, *within)
    for number, (factor, loop) in enumerate(zip(within, loops, strict=True)):
        inner = size // abs(factor) if factor and size % factor == 0 else 0
        if 1 < inner < loop.size and loop.size % inner == 0:
            raise NeedsSplit(number, inner)
    raise NeedsBuffer(base)
