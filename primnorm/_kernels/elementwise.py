"""The loop of every kernel that handles each element on its own."""

from __future__ import annotations

from collections.abc import Callable

from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State
from primnorm._simd.spans import Span, over_tail, whole
from primnorm._simd.vector import Vector, index

Kernel = Callable[[int], int]


def elementwise(spec: KernelSpec, body: Callable[[Cursor, Span], Vector | int]) -> Kernel:
    """Run `body` over a box of (planes, rows, length), and add up what it returns."""
    open_box, wide, narrow = opener(spec), spec.wide, spec.narrow
    is_unrolled = wide > narrow or spec.tail is not None

    @inline
    def finish_row(p: Cursor, start: Vector, stop: Vector) -> Vector:
        def step(at: Span, tally: State) -> State:
            prefetch_ahead(p, at)
            return (tally[0] + body(p, at),)

        return over_tail(spec, start, stop, (index(0),), step, Box(spec).is_out_of_place)[0]

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, length = box.sizes
        unrolled = box.unrolled if is_unrolled else 0
        tally = 0
        for plane in range(planes):
            for row in range(rows):
                p = box[plane, row]
                for i in range(0, unrolled, wide):
                    prefetch_ahead(p, whole(i, wide))
                    tally += body(p, whole(i, wide))
                tally += finish_row(p, unrolled, length)
        return tally

    return kernel


@inline
def prefetch_ahead(p: Cursor, at: Span) -> None:
    """Fetch the operands named `ahead…`, which the plan points at what is needed next."""
    for name in p.spec.names("ahead"):
        getattr(p, name).prefetch(at, 0)
