"""The small passes between a norm's large ones: from partial sums to tables, all in float64.

A box is (planes, chunks, members, members, statistics). Each statistic has partial sums for all
its chunks and members, and a table entry for each member: a channel of its group, say.
"""

from __future__ import annotations

import math

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.terms import Sums
from primnorm._runtime.dtypes import FLOAT32, FLOAT64
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.spans import Span, span
from primnorm._simd.vector import Vector, constant, fma, maximum, minimum, sqrt, where

Moments = tuple[Vector, Vector, Vector]  # the mean in two parts, and the variance


def statistics(spec: KernelSpec) -> Kernel:
    """Merge partial moments, or take given ones; store them, and the tables of `normalize`."""
    open_box, lanes = opener(spec), spec.wide
    merges, centers = spec.has("second"), spec.has("pivot")

    def kernel(frame: int) -> int:
        box = open_box()
        planes, chunks, outer, inner, length = box.sizes
        for plane in range(planes):
            for i in range(0, length, lanes):
                at, p = span(i, length, lanes), box[plane]
                origin = _origin(p, at)
                shift = squares = _zeros(at)
                for chunk in range(chunks if centers else 0):
                    for a in range(outer):
                        for b in range(inner):
                            shift += _deviations(box[plane, chunk, a, b], at, origin)
                shift = averaged(p, shift)
                for chunk in range(chunks if merges else 0):
                    for a in range(outer):
                        for b in range(inner):
                            squares += _squares(box[plane, chunk, a, b], at, origin, shift)
                scaling = scaling_of(p, at, moments_of(p, at, origin, shift, averaged(p, squares)))
                for a in range(outer):
                    for b in range(inner):
                        store_tables(box[plane, 0, a, b], at, scaling)
        return 0

    return kernel


def gradient_totals(spec: KernelSpec) -> Kernel:
    """Add up partial gradient sums, to the tables of dx or to dbias and dweight.

    For the latter the last level is over parameters, and the members are whatever shares one.
    """
    open_box, lanes, makes_tables = opener(spec), spec.wide, spec.has("x_gain")

    def kernel(frame: int) -> int:
        box = open_box()
        planes, chunks, outer, inner, length = box.sizes
        for plane in range(planes):
            for i in range(0, length, lanes):
                at = span(i, length, lanes)
                sums = _zeros(at), _zeros(at)
                for chunk in range(chunks):
                    for a in range(outer):
                        for b in range(inner):
                            sums = _add_gradient_sums(sums, box[plane, chunk, a, b], at)
                for a in range(outer if makes_tables else 1):
                    for b in range(inner if makes_tables else 1):
                        _store_totals(box[plane, 0, a, b], at, sums)
        return 0

    return kernel


@inline
def _zeros(at: Span) -> Vector:
    return constant(0, FLOAT64, at.steps)


@inline
def averaged(p: Cursor, total: Vector) -> Vector:
    return total * p.reciprocal_count.scalar if p.spec.has("reciprocal_count") else total


@inline
def _origin(p: Cursor, at: Span) -> Vector:
    """A value near the mean. Working relative to it keeps the digits of a small spread."""
    return p.pivot[at] if p.spec.has("pivot") else _zeros(at)


@inline
def _deviations(p: Cursor, at: Span, origin: Vector) -> Vector:
    if not p.spec.has("pivot"):
        return _zeros(at)
    return fma(p.pivot[at] - origin, p.count[at], p.first[at])


@inline
def _squares(p: Cursor, at: Span, origin: Vector, shift: Vector) -> Vector:
    """A chunk's squared distances from the mean, which is `origin + shift`."""
    if not p.spec.has("pivot"):
        return p.second[at] if p.spec.has("second") else _zeros(at)
    distance = p.pivot[at] - origin - shift
    return fma(distance, fma(distance, p.count[at], 2 * p.first[at]), p.second[at])


@inline
def moments_of(p: Cursor, at: Span, origin: Vector, shift: Vector, variance: Vector) -> Moments:
    """The mean in the units of the stored `x`, and the variance in real ones."""
    has = p.spec.has
    scale = p.src_scale[at] if has("src_scale") else None
    if has("given_var"):
        mean = p.given_mean[at] if has("given_mean") else _zeros(at)
        return mean if scale is None else mean / scale, _zeros(at), p.given_var[at]
    mean = origin + shift
    variance = maximum(0, variance if scale is None else variance * scale * scale)
    if has("mean"):
        p.mean[at] = mean if scale is None else mean * scale
    if has("var"):
        p.var[at] = variance
    # For float32 the rounded mean is plenty, and is what a backward pass will be given.
    is_float64 = p.spec.option("arithmetic") == FLOAT64
    return mean, origin - mean + shift if is_float64 else _zeros(at), variance


@inline
def scaling_of(p: Cursor, at: Span, moments: Moments) -> tuple[Vector, ...]:
    """`unit` and `center`; `slope` and `intercept`, which take centered x to x̂; and 1/σ."""
    if (arithmetic := p.spec.option("arithmetic")) is None:  # only the moments are wanted
        return moments
    mean, remainder, variance = moments
    rstd = 1 / sqrt(variance + p.eps.scalar)
    per_stored = rstd * p.src_scale[at] if p.spec.has("src_scale") else rstd
    limit = 2.0 ** (120 if arithmetic == FLOAT32 else 1000)
    inverse_unit = maximum(_power_of_two(mean) * (1 / limit), _inverse(_power_of_two(per_stored)))
    inverse_unit = minimum(maximum(inverse_unit, 1 / limit), limit)
    if not p.spec.option("has_unit"):
        inverse_unit = constant(1, FLOAT64, at.steps)
    unit = _inverse(inverse_unit)
    center = (-mean * unit).astype(arithmetic)
    lost = fma(remainder, unit, mean * unit + center.astype(FLOAT64))
    slope = per_stored * inverse_unit
    slope = where(slope < math.inf, minimum(slope, limit), slope)
    intercept = where((lost == 0) | (abs(mean) == math.inf), 0, -lost * slope)
    for name, value in (("slope", slope), ("intercept", intercept), ("rstd", rstd)):
        if p.spec.has(name):
            getattr(p, name)[at] = value
    return unit, center, slope, intercept, rstd


def _power_of_two(value: Vector) -> Vector:
    return (value.bits & 0x7FF << 52).view(FLOAT64)


def _inverse(power_of_two: Vector) -> Vector:
    return ((2046 << 52) - power_of_two.bits).view(FLOAT64)


@inline
def store_tables(p: Cursor, at: Span, scaling: tuple[Vector, ...]) -> None:
    has = p.spec.has
    if not has("center"):
        return
    unit, p.center[at], gain, offset, dy_gain = scaling
    if has("unit"):
        p.unit[at] = unit
    if has("weight"):
        weight = p.weight[at]
        gain, offset, dy_gain = gain * weight, offset * weight, dy_gain * weight
    p.gain[at], p.offset[at] = gain, offset + p.bias[at] if has("bias") else offset
    if has("dy_gain"):
        p.dy_gain[at] = dy_gain


def of_normalized(p: Cursor, at: Span, sums: Sums) -> Sums:
    """From the sums of u and of u * centered x to those of u and of u * x̂."""
    return sums[0], fma(sums[1], p.slope[at], sums[0] * p.intercept[at])


def through_statistics(p: Cursor, at: Span, sums: Sums) -> tuple[Vector, Vector]:
    """The part of dx that flows through the statistics is `x_gain * centered + dx_offset`."""
    factor = -averaged(p, p.rstd[at])
    of_variance = sums[1] * factor
    of_mean = sums[0] * factor if p.spec.option("centered") else _zeros(at)
    return of_variance * p.slope[at], fma(of_variance, p.intercept[at], of_mean)


@inline
def _add_gradient_sums(sums: Sums, p: Cursor, at: Span) -> Sums:
    """Add a chunk's sums of u and of u * x̂."""
    first, second = p.first[at], p.second[at]
    if p.spec.has("slope"):
        first, second = of_normalized(p, at, (first, second))
    if p.spec.has("weight"):
        first, second = first * p.weight[at], second * p.weight[at]
    return sums[0] + first, sums[1] + second


@inline
def _store_totals(p: Cursor, at: Span, sums: Sums) -> None:
    if p.spec.has("x_gain"):
        p.x_gain[at], p.dx_offset[at] = through_statistics(p, at, sums)
    else:
        p.dbias[at], p.dweight[at] = sums
