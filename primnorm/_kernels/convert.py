"""The kernel of a reorder's runs: copy, cast, quantize, accumulate.

So that no shape needs a kernel of its own, it looks at its box to choose a loop. Beyond the cache
it fetches what the next task will read while it writes, which keeps memory busy both ways.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel, elementwise
from primnorm._kernels.epilogue import finish, real_value
from primnorm._kernels.fetching import fetch, first_fetch
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.spans import Span, overlapping, span, whole
from primnorm._simd.vector import Vector


def convert(spec: KernelSpec) -> Kernel:
    open_box, wide, narrow, double = opener(spec), spec.wide, spec.narrow, 2 * spec.narrow
    open_cached, open_streaming = opener(_densely(spec, False)), opener(_densely(spec, True))

    def kernel(frame: int) -> int:
        box, cached, streaming = open_box(), open_cached(), open_streaming()
        planes, rows, length = box.sizes
        unrolled, is_far = length - length % wide, box.ahead_length > 0
        if not _is_dense(box[0]):
            for plane in range(planes):
                for row in range(rows):
                    for i in range(0, length, narrow):
                        _convert(box[plane, row], span(i, length, narrow))
        elif length == narrow and not is_far:  # blocks of channels
            for plane in range(planes):
                for row in range(rows):
                    _convert(cached[plane, row], whole(0, narrow))
        elif length == double and not is_far:
            for plane in range(planes):
                for row in range(rows):
                    _convert(cached[plane, row], whole(0, double))
        else:
            fetching = first_fetch()
            for plane in range(planes):
                for row in range(rows):
                    p = streaming[plane, row]
                    if is_far:
                        for i in range(0, unrolled, wide):
                            fetching = fetch(box, fetching, wide)
                            _convert(p, whole(i, wide))
                    else:
                        for i in range(0, unrolled, wide):
                            _convert(cached[plane, row], whole(i, wide))
                    for i in range(unrolled, length, narrow):
                        _convert(p, overlapping(i, length, narrow, box.is_out_of_place))
        return 0

    return kernel


def _densely(spec: KernelSpec, streams: bool) -> KernelSpec:
    """The same frame, read with the knowledge that `x` and `y` are dense."""
    operands = (
        each._replace(access="dense", streams=streams) if each.name in ("x", "y") else each
        for each in spec.operands
    )
    return spec._replace(operands=tuple(operands))


def fill(spec: KernelSpec) -> Kernel:
    """Store one value everywhere."""
    return elementwise(spec, _convert)


@inline
def _is_dense(p: Cursor) -> Vector:
    return p.x.is_dense & p.y.is_dense


@inline
def _convert(p: Cursor, at: Span) -> int:
    value = real_value(p, at)
    if p.spec.has("beta"):
        value += p.beta[at] * real_value(p, at, "y", "dst")
    finish(p, at, value)
    return 0
