"""Max pooling's backward pass for a few channels: each window offers its gradients to every tap.

The target is a zeroed tile of dx. Taps that lie outside it, or on padding, are skipped.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import choose, when
from primnorm._simd.formats import UINT64
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import whole
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand, Parameter, Record
from primnorm._simd.vector import Vector, where


class SpreadAxis(Record):
    taps: int
    stride: int
    dilation: int
    unit: int  # what each tap adds to an argmax
    offset: Parameter  # of the first window, within the tile
    size: Parameter  # of the tile
    pitch: Parameter  # in the tile, in bytes

    def holds(self, place: Vector) -> Vector:
        return place.astype(UINT64) < self.size.astype(UINT64)


class SpreadGradients(Kernel):
    """Its levels are (planes, three spatial levels, channels), over the pool's result."""

    levels = 5

    dy: Operand
    argmax: Operand
    axes: tuple[SpreadAxis, ...]  # of the last spatial levels
    sums: Operand  # at each plane's start

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            planes, depth, height, width, _ = args.sizes
            for plane in range(planes):
                for d in range(depth):
                    for h in range(height):
                        for w in range(width):
                            _spread(args[plane, d, h, w])
            return 0

        return kernel


@inline
def _spread(p: SpreadGradients) -> None:
    row = p.spec.row
    assert row.length
    spans = [whole(start, row.width) for start in range(0, row.length, row.width)]
    offers = [(at, p.argmax[at], p.dy[at]) for at in spans]

    levels = zip(p.axes, p.indices[4 - len(p.axes) : 4], strict=True)
    starts = [(axis, window * axis.stride + axis.offset) for axis, window in levels]

    def over_taps(sums: Pointer, position: int, axes: list[Any], checks: bool) -> None:
        if not axes:
            for at, argmax, dy in offers:
                sums[at] = sums.reload(at) + where(argmax == position, dy, 0)
            return
        (axis, start), *inner = axes
        for tap in range(axis.taps):
            place = start + tap * axis.dilation
            with when(axis.holds(place)) if checks else contextlib.nullcontext():
                over_taps(sums + place * axis.pitch, position + tap * axis.unit, inner, checks)

    ends = [a.holds(start + tap * a.dilation) for a, start in starts for tap in (0, a.taps - 1)]
    choose(
        tree(operator.and_, ends),
        lambda: over_taps(p.sums, 0, starts, checks=False),
        lambda: over_taps(p.sums, 0, starts, checks=True),
    )
