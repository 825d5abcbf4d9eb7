"""The kernel of a reorder's contiguous runs: copy, cast, quantize, accumulate."""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel, elementwise
from primnorm._kernels.epilogue import finish, real_value
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Cursor, Span
from primnorm._simd.bridge import inline


@inline
def _convert(p: Cursor, at: Span) -> int:
    value = real_value(p, at)
    if p.spec.has("beta"):
        value += p.beta[at] * real_value(p, at, "y", "dst")
    finish(p, at, value)
    return 0


def convert(spec: KernelSpec) -> Kernel:
    return elementwise(spec, _convert)
