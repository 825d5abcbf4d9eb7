"""Fills a table with a weighted sum of its own indices, such as a tile's offsets in an array."""

from __future__ import annotations

from primnorm._simd.bridge import inline, opener
from primnorm._simd.spans import whole
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand, Parameter
from primnorm._simd.vector import Vector, iota, where

MISSING = -1 << 63


class IndexTable(Kernel):
    levels = 5

    table: Operand  # with room for a vector more
    weights: tuple[Parameter, ...]  # for each level
    real: Parameter = None  # if given, entries from this one on along the last level are `MISSING`

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, width = opener(spec), spec.row.width

        def kernel(address: int) -> int:
            args = open_args()
            first, second, third, fourth, length = args.sizes
            for a in range(first):
                for b in range(second):
                    for c in range(third):
                        for d in range(fourth):
                            for i in range(0, length, width):
                                _fill(args[a, b, c, d], i)
            return 0

        return kernel


@inline
def _fill(p: IndexTable, start: Vector) -> None:
    lanes = iota(p.table.stored, p.spec.row.width)
    indices = *p.indices, start
    values = lanes * p.weights[-1] + sum(i * w for i, w in zip(indices, p.weights, strict=True))
    if p.real is not None:
        values = where(lanes < p.real - start, values, MISSING)
    p.table[whole(start, p.spec.row.width)] = values
