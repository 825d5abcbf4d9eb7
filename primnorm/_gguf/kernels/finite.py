"""Looks for NaN and infinity, which MXFP4 cannot hold as llama.cpp reads it."""

from __future__ import annotations

import math

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State
from primnorm._simd.spans import Span, over_row
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand
from primnorm._simd.vector import Vector, count_true, index


def tally_of(values: Vector) -> Vector:
    """Negative if any is not finite, which stops the call after its phase."""
    return 0 - count_true(~(abs(values) < math.inf))


class CheckFinite(Kernel):
    """Its levels are (rows, length)."""

    levels = 2

    x: Operand

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            rows, _ = args.sizes
            tally = 0
            for row in range(rows):
                tally += _check_row(args[row])
            return tally

        return kernel


@inline
def _check_row(p: CheckFinite) -> Vector:
    def step(at: Span, tally: State) -> State:
        return (tally[0] + tally_of(at.keep(p.x[at])),)

    return over_row(p.spec.row, p.sizes[-1], (index(0),), step, may_repeat=1)[0]
