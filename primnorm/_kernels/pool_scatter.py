"""Max pooling's backward pass: add each gradient to the element that won its window.

The target is a tile of dx. A gradient whose element lies outside the tile, or on padding, counts
as 0 here; the task that owns the right tile gets to it too.
Coordinates are floats, which divide quickly and hold these integers exactly.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel
from primnorm._runtime.dtypes import INT32
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.convert import rint
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.vector import Vector, constant, count_true, fma, where


@inline
def _scatter(p: Cursor, at: Span) -> Vector:
    """Returns the taps that are out of range; for indices, those that fell in the tile."""
    spec, box = p.spec, Box(p.spec)
    rest = p.position[at]
    exists = at.keep(p.is_real[at] if spec.has("is_real") else constant(1, INT32, rest.lanes)) != 0
    inside = in_range = (rest >= 0) & (rest < box.positions)
    element = place = at.keep(p.place[at])
    for axis in range(spec.option("rank")):
        digit = rest
        if spec.has(f"inverse_radix{axis}"):
            radix, inverse = (getattr(p, f"{name}radix{axis}")[at] for name in ("", "inverse_"))
            digit = rint(fma(rest + 0.5, inverse, -0.5))
            rest = fma(digit, -radix, rest)
        coordinate = fma(digit, getattr(box, f"step{axis}"), getattr(p, f"start{axis}")[at])
        inside &= (coordinate >= 0) & (coordinate < getattr(box, f"tile{axis}"))
        element = fma(coordinate, getattr(box, f"stride{axis}"), element)
    inside &= exists
    p.sums.scatter_add(where(inside, element, place).astype(INT32), where(inside, p.dy[at], 0))
    return count_true(inside if spec.option("counts_hits") else exists & ~in_range)


def pool_scatter(spec: KernelSpec) -> Kernel:
    """The box is (planes, three more levels, length), over the pool's result."""
    open_box, narrow = opener(spec), spec.narrow

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, width, length = box.sizes
        tally = 0
        for plane in range(planes):
            for d in range(depth):
                for h in range(height):
                    for w in range(width):
                        p = box[plane, d, h, w]
                        for i in range(0, box.unrolled, narrow):
                            tally += _scatter(p, whole(i, narrow))
                        if box.unrolled < length:
                            tally += _scatter(p, span(box.unrolled, length, narrow))
        return tally

    return kernel
