"""Max pooling's backward pass: add each gradient to the element that won its window.

The target is a tile of dx. A gradient whose element lies outside the tile, or on padding, counts
as 0 here; the thread that has the right tile gets to it too.
Coordinates are floats, which divide quickly and hold these integers exactly.
"""

from __future__ import annotations

from primnorm._fusion.elementwise import Elementwise
from primnorm._simd.bridge import inline, opener
from primnorm._simd.convert import rint
from primnorm._simd.formats import INT32
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import EXACT, Function, Kernel, KernelSpec, Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, count_true, fma, where


class Zero(Elementwise):
    y: Operand

    def compute(self, at: Span) -> None:
        self.y[at] = constant(0, self.y.stored)


class ScatterAxis(Record):
    unit: Parameter  # what one more on this axis adds to an argmax; None for the last axis
    dilation: Parameter
    # Where the argmax counts from, within the tile: the table's entry, if any, plus the offset.
    starts: Operand | None
    offset: Parameter
    size: Parameter  # of the tile
    stride: Parameter  # in elements


class ScatterGradients(Kernel):
    """Its levels are over the pool's result."""

    levels = 5

    dy: Operand
    argmax: Operand
    is_real: Operand | None
    positions: Parameter  # that an argmax can have
    axes: tuple[ScatterAxis, ...]
    places: Operand  # the elements to each plane and channel in the tile
    sums: Operand
    counts_hits: bool  # the tally is of the gradients that fell in the tile, not of bad argmax

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # it may round by adding and subtracting

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, lanes = opener(spec), spec.row.width

        def kernel(address: int) -> int:
            args = open_args()
            planes, depth, height, width, length = args.sizes
            tally, in_vectors = 0, length - length % lanes
            for plane in range(planes):
                for d in range(depth):
                    for h in range(height):
                        for w in range(width):
                            p = args[plane, d, h, w]
                            for i in range(0, in_vectors, lanes):
                                tally += _scatter(p, whole(i, lanes))
                            if in_vectors < length:
                                tally += _scatter(p, span(in_vectors, length, lanes))
            return tally

        return kernel


@inline
def _scatter(p: ScatterGradients, at: Span) -> Vector:
    rest = p.argmax[at]
    exists = at.keep(constant(1, INT32, rest.lanes) if p.is_real is None else p.is_real[at]) != 0
    inside = in_range = (rest >= 0) & (rest < p.positions)
    element = place = at.keep(p.places[at])
    for axis in p.axes:
        digit = rest
        if axis.unit is not None:
            unit = axis.unit.astype(rest.element)
            digit = rint(fma(rest + 0.5, 1 / unit, -0.5))
            rest = fma(digit, -unit, rest)
        coordinate = fma(
            digit,
            axis.dilation,
            axis.offset if axis.starts is None else axis.starts[at] + axis.offset,
        )
        inside &= (coordinate >= 0) & (coordinate < axis.size)
        element = fma(coordinate, axis.stride, element)
    inside &= exists
    p.sums.scatter_add(where(inside, element, place).astype(INT32), where(inside, p.dy[at], 0))
    return count_true(inside if p.counts_hits else exists & ~in_range)
