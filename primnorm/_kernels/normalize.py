"""The passes of a norm that write a value for each element.

The statistics reach them as tables. `centered` is `(x - mean) * unit`, where `unit` is a power of
two near 1/σ, so that nothing overflows however large or small `x` is; formats of small range need
none. `gain` and `offset` finish the normalization, with the part of the mean that did not fit the
arithmetic's type. Where weight and bias are per channel, the tables include them.
"""

from __future__ import annotations

from collections.abc import Sequence

from primnorm._kernels.elementwise import Kernel, elementwise
from primnorm._kernels.epilogue import finish, gradient_before_steps, real_value, store_result
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Cursor
from primnorm._simd.bridge import inline
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, fma


def centered(p: Cursor, at: Span, tables: Sequence[Vector] = ()) -> Vector:
    """`tables` are given where the kernel holds them in registers."""
    value, center = real_value(p, at), tables[1] if tables else p.center[at]
    if not p.spec.option("has_unit"):
        return value + center
    return fma(value, tables[0] if tables else p.unit[at], center)


def normalized(p: Cursor, at: Span, tables: Sequence[Vector] = ()) -> Vector:
    return fma(centered(p, at, tables), *(tables[2:] or (p.gain[at], p.offset[at])))


def affine(p: Cursor, at: Span, tables: Sequence[Vector] = ()) -> Vector:
    """The result before its post-ops."""
    value, has = normalized(p, at, tables), p.spec.has
    if has("weight") and has("bias"):
        return fma(value, p.weight[at], p.bias[at])
    if has("weight"):
        return value * p.weight[at]
    return value + p.bias[at] if has("bias") else value


def upstream(p: Cursor, at: Span) -> Vector:
    """The gradient of `affine`'s result. Recomputing that result gives the forward's own mask."""
    dy = p.dy[at]
    return gradient_before_steps(p, at, dy, affine(p, at)) if p.spec.option("steps") else dy


def weighted(p: Cursor, at: Span, gradient: Vector) -> Vector:
    return gradient * p.weight[at] if p.spec.has("weight") else gradient


def store_input_gradient(p: Cursor, at: Span, tables: Sequence[Vector]) -> None:
    """`tables` are `x_gain` and `dx_offset`, or nothing if the statistics are constants."""
    u = weighted(p, at, upstream(p, at))
    dx = fma(u, p.dy_gain[at], fma(centered(p, at), *tables)) if tables else u * p.dy_gain[at]
    store_result(p, at, p.y, dx + p.add_to_dx[at] if p.spec.has("add_to_dx") else dx)


@inline
def _normalize(p: Cursor, at: Span) -> int:
    finish(p, at, affine(p, at))
    return 0


@inline
def _input_gradient(p: Cursor, at: Span) -> int:
    store_input_gradient(p, at, (p.x_gain[at], p.dx_offset[at]) if p.spec.has("x_gain") else ())
    return 0


@inline
def _add_residual(p: Cursor, at: Span) -> int:
    store_result(p, at, p.y, real_value(p, at) + p.residual[at])
    return 0


def normalize(spec: KernelSpec) -> Kernel:
    return elementwise(spec, _normalize)


def input_gradient(spec: KernelSpec) -> Kernel:
    return elementwise(spec, _input_gradient)


def add_residual(spec: KernelSpec) -> Kernel:
    return elementwise(spec, _add_residual)
