"""The two ends that all kernels share: reading a real value, and finishing a result."""

from __future__ import annotations

from primnorm._kernels.post_ops import FORMULAS
from primnorm._simd.box import Cursor, Pointer
from primnorm._simd.convert import decode, difference, encode
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, where


def real_value(p: Cursor, at: Span, name: str = "x", side: str = "src") -> Vector:
    """An operand, through the zero point and scale of its side if the kernel has them."""
    pointer = getattr(p, name)
    if p.spec.has(f"{side}_zero"):
        stored = decode(pointer.load_raw(at), pointer.operand.stored)
        value = difference(stored, getattr(p, f"{side}_zero")[at], pointer.operand.loaded)
    else:
        value = pointer[at]
    return value * getattr(p, f"{side}_scale")[at] if p.spec.has(f"{side}_scale") else value


def finish(p: Cursor, at: Span, t: Vector) -> None:
    """Apply the post-ops, quantize, narrow once, and store in `y`."""
    spec = p.spec
    if spec.option("steps") or spec.has("dst_scale") or spec.has("dst_reciprocal"):
        t = t.astype(p.y.operand.loaded)
    for number, name in enumerate(spec.option("steps", ())):
        t = FORMULAS[name].value(t, *operands(p, at, f"step{number}_"))
    if spec.has("dst_scale"):
        t = t.astype(p.dst_scale.operand.loaded) / p.dst_scale[at]
    if spec.has("dst_reciprocal"):
        t *= p.dst_reciprocal[at]
    if spec.has("scale_adjust"):
        t *= p.scale_adjust[at]
    zero_point = p.dst_zero[at] if spec.has("dst_zero") else None
    _store(p, at, p.y, encode(t, p.y.operand.stored, spec.option("saturate", False), zero_point))


def store_result(p: Cursor, at: Span, target: Pointer, value: Vector) -> None:
    """Store a result that has no post-ops."""
    _store(p, at, target, encode(value, target.operand.stored))


def gradient_before_steps(p: Cursor, at: Span, g: Vector, t: Vector) -> Vector:
    """Carry a gradient back through the post-ops of `t`, storing those of operands if asked."""
    steps = []
    for number, name in enumerate(p.spec.option("steps", ())):
        steps.append((number, FORMULAS[name], t, own := operands(p, at, f"step{number}_")))
        t = FORMULAS[name].value(t, *own)
    for number, formula, t, own in reversed(steps):
        assert formula.gradient
        if formula.operand_gradient and p.spec.has(name := f"gradient{number}"):
            store_result(p, at, getattr(p, name), formula.operand_gradient(g, t))
        g = formula.gradient(g, t, *own)
    return g


def operands(p: Cursor, at: Span, prefix: str) -> list[Vector]:
    return [getattr(p, name)[at] for name in p.spec.names(prefix)]


def _store(p: Cursor, at: Span, target: Pointer, raw: Vector) -> None:
    if p.spec.has("is_real"):  # the padding of a block is written as 0
        raw = where(p.is_real[at] != 0, raw, 0)
    target.store_raw(at, raw)
