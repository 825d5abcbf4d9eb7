"""No format may hold a NaN or an infinity. Each kernel that writes one tallies those it meets."""

from __future__ import annotations

import math

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State
from primnorm._simd.convert import encode
from primnorm._simd.spans import Span, over_row
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand
from primnorm._simd.vector import Vector, count_true, index


def tally_of(values: Vector) -> Vector:
    """Negative if any is not finite, which stops the call after its phase."""
    return 0 - count_true(~(abs(values) < math.inf))


class CheckFloats(Kernel):
    """Its levels are (rows, length). With `y`, it also writes a format without blocks."""

    levels = 2

    x: Operand
    y: Operand | None = None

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
def _check_row(p: CheckFloats) -> Vector:
    def step(at: Span, tally: State) -> State:
        values = p.x[at]
        if p.y is not None:
            p.y.store_raw(at, encode(values, p.y.stored, saturate=True))
        return (tally[0] + tally_of(at.keep(values)),)

    return over_row(p.spec.row, p.sizes[-1], (index(0),), step, may_repeat=1)[0]
