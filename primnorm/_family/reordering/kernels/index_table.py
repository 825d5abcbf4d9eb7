"""Fills a table with a weighted sum of its own indices, such as a tile's offsets in an array."""

from __future__ import annotations

from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import loop, repeat
from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, iota, where

MISSING = -1 << 63


class IndexTable(InlineKernel):
    levels = 5

    table: Operand  # with room for a vector more
    weights: tuple[Parameter, ...]  # for each level
    real: Parameter = None  # if given, entries from this one on along the last level are `MISSING`

    def run(self) -> None:
        first, second, third, fourth, length = self.sizes
        with loop(first) as a, loop(second) as b, loop(third) as c, loop(fourth) as d:
            repeat(0, length, self.spec.row.width, lambda i: _fill(self[a, b, c, d], i))


def _fill(p: IndexTable, start: Vector) -> None:
    lanes = iota(p.table.stored, p.spec.row.width)
    indices = *p.indices, start
    values = lanes * p.weights[-1] + sum(i * w for i, w in zip(indices, p.weights, strict=True))
    if p.real is not None:
        values = where(lanes < p.real - start, values, MISSING)
    p.table[whole(start, p.spec.row.width)] = values
