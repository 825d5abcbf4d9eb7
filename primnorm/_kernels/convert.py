"""The kernel of a reorder's runs: copy, cast, quantize, accumulate.

So that no shape needs a kernel of its own, it looks at its box to choose a loop. While it
writes, it fetches what the next task will read, which keeps memory busy in both directions.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel, elementwise
from primnorm._kernels.epilogue import finish, real_value
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Span, overlapping, span, whole
from primnorm._simd.bridge import inline, opener
from primnorm._simd.vector import Vector, where


def convert(spec: KernelSpec) -> Kernel:
    ends = [o._replace(access="dense") if o.name in ("x", "y") else o for o in spec.operands]
    open_box, open_dense = opener(spec), opener(spec._replace(operands=tuple(ends)))
    wide, narrow = spec.wide, spec.narrow

    def kernel(frame: int) -> int:
        box, dense = open_box(), open_dense()
        planes, rows, length = box.sizes
        unrolled = length - length % wide
        fetching = _first_fetch()
        for plane in range(planes):
            if not _is_dense(box[0]):
                for row in range(rows):
                    for i in range(0, length, narrow):
                        _convert(box[plane, row], span(i, length, narrow))
            elif length == narrow or length == 2 * narrow:  # blocks of channels
                for row in range(rows):
                    _convert(dense[plane, row], whole(0, narrow))
                    if length > narrow:
                        _convert(dense[plane, row], whole(narrow, narrow))
            else:
                for row in range(rows):
                    p = dense[plane, row]
                    for i in range(0, unrolled, wide):
                        fetching = _fetch(box, fetching)
                        _convert(p, whole(i, wide))
                    for i in range(unrolled, length, narrow):
                        _convert(p, overlapping(i, length, narrow, box.is_out_of_place))
        return 0

    return kernel


def fill(spec: KernelSpec) -> Kernel:
    """Store one value everywhere."""
    return elementwise(spec, _convert)


@inline
def _is_dense(p: Cursor) -> Vector:
    return p.x.is_dense & p.y.is_dense


@inline
def _first_fetch() -> tuple[int, int]:
    return 0, 0


@inline
def _fetch(box: Box, place: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    """Fetch the next piece of `ahead`, whose rows are its own. Returns a row and a place in it."""
    row, column = place
    size = box.spec.wide * box.spec.operand("x").stored.size
    box[0].ahead.prefetch(whole(0, size), row + column)
    ends_row = column + size >= box.ahead_length
    return where(ends_row, row + box.ahead_pitch, row), where(ends_row, 0, column + size)


@inline
def _convert(p: Cursor, at: Span) -> int:
    value = real_value(p, at)
    if p.spec.has("beta"):
        value += p.beta[at] * real_value(p, at, "y", "dst")
    finish(p, at, value)
    return 0
