"""Looks for taps that no window has, for the kernels that would only pass over them."""

from __future__ import annotations

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State
from primnorm._simd.shuffles import fold
from primnorm._simd.spans import Span, over_row
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand, Parameter
from primnorm._simd.vector import Vector, constant, count_true, maximum


class CheckTaps(Kernel):
    """Its levels are (planes, rows, length). Its tally is negative if a tap is too large."""

    levels = 3

    taps: Operand
    last: Parameter  # of a window

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            planes, rows, _ = args.sizes
            tally = 0
            for plane in range(planes):
                for row in range(rows):
                    tally -= _check_row(args[plane, row])
            return tally

        return kernel


@inline
def _check_row(p: CheckTaps) -> Vector:
    row = p.spec.row

    def step(at: Span, largest: State) -> State:
        return (maximum(fold(at.keep(p.taps[at]), row.width, maximum), *largest),)

    nothing = constant(0, p.taps.loaded, row.width)
    (largest,) = over_row(row, p.sizes[-1], (nothing,), step, may_repeat=1)
    return count_true(largest > p.last)
