"""Looks for indices or taps that are out of range, before any gradient is written."""

from __future__ import annotations

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State
from primnorm._simd.shuffles import fold
from primnorm._simd.spans import Span, over_row
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand, Parameter
from primnorm._simd.vector import Vector, constant, count_true, maximum, where


class CheckArgmax(Kernel):
    """Its levels are (planes, rows, length). Its tally is negative if it finds one."""

    levels = 3

    argmax: Operand  # as unsigned, so that a negative one is too large
    is_real: Operand | None  # 0 for the padding of a block, which may hold anything
    last: Parameter  # that is in range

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
def _check_row(p: CheckArgmax) -> Vector:
    row = p.spec.row

    def step(at: Span, largest: State) -> State:
        argmax = p.argmax[at] if p.is_real is None else where(p.is_real[at] != 0, p.argmax[at], 0)
        return (maximum(fold(at.keep(argmax), row.width, maximum), *largest),)

    nothing = constant(0, p.argmax.loaded, row.width)
    (largest,) = over_row(row, p.sizes[-1], (nothing,), step, may_repeat=1)
    return count_true(largest > p.last)
