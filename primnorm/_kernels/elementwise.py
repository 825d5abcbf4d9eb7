"""The loop of every kernel that handles each element on its own."""

from __future__ import annotations

from collections.abc import Callable

from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Cursor, Span, overlapping, whole
from primnorm._simd.bridge import inline, opener
from primnorm._simd.vector import Vector

Kernel = Callable[[int], int]


def elementwise(spec: KernelSpec, body: Callable[[Cursor, Span], Vector | int]) -> Kernel:
    """Run `body` over a box of (planes, rows, length), and add up what it returns."""
    open_box, wide, narrow = opener(spec), spec.wide, spec.narrow
    has_tail = spec.has_tail

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, length = box.sizes
        unrolled = length - length % wide if wide > narrow or not has_tail else 0
        tally = 0
        for plane in range(planes):
            for row in range(rows):
                p = box[plane, row]
                for i in range(0, unrolled, wide):
                    prefetch_ahead(p, whole(i, wide))
                    tally += body(p, whole(i, wide))
                for i in range(unrolled, length if has_tail else unrolled, narrow):
                    prefetch_ahead(p, whole(i, narrow))
                    tally += body(p, overlapping(i, length, narrow, box.is_out_of_place))
        return tally

    return kernel


@inline
def prefetch_ahead(p: Cursor, at: Span) -> None:
    """Fetch the operands named `ahead…`, which the plan points at what is needed next."""
    for name in p.spec.names("ahead"):
        getattr(p, name).prefetch(at, 0)
