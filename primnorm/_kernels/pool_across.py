"""Pooling with vectors across the windows: over channels, or along rows that are not yet pooled.

The box is (planes, three spatial levels, length). Level `n` is pooled if it has tables `first{n}`
and `count{n}`: where each window's real elements start, and how many there are. They lie
`step{n}` apart, and each adds `weight{n}` to a position. With `follows{n}`, the start moves with
the output. Windows of the size `unrolled` have their taps at the bytes `offset{tap}`.

Testing every tap of overlapping windows for NaN doubles the work of a maximum. So with `fresh`,
only the taps that no earlier window has seen are watched, and a box with a suspect is done again.

With tables `origin…` it is max pooling's backward pass: it sums only the elements whose
`x_position` is the one that their window expects.
"""

from __future__ import annotations

import itertools
import operator

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.pool_values import (
    Partial,
    as_partial,
    combine,
    combine_all,
    deliver,
    neutral,
    pool_span,
)
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.shuffles import fold_sum, tree
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, constant, count_true, fma, index, maximum, where

SPATIAL = 1, 2, 3

# The source's place of a window's first real element, their counts, and that element's position.
Window = tuple[Cursor, tuple[Vector, ...], Vector]


def pool_across(spec: KernelSpec) -> Kernel:
    open_box, wide, watches = opener(spec), spec.wide, spec.option("fresh") is not None

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, width, length = box.sizes
        for attempt in range(1 + watches):
            watch = _no_suspects(box)
            for plane in range(planes):
                for d in range(depth):
                    for h in range(height):
                        for w in range(width):
                            p = box[plane, d, h, w]
                            window = _window(p)
                            counts = window[1]
                            if watches and attempt == 0 and _follows_others(p, window):
                                for i in range(0, length, wide):
                                    watch = _quick(p, window, pool_span(box, i, length), watch)
                            elif _is_usual(box, counts):
                                for i in range(0, length, wide):
                                    watch = _usual(p, window, pool_span(box, i, length), watch)
                            else:
                                for i in range(0, length, wide):
                                    at = pool_span(box, i, length)
                                    partial = _nothing(box, at)
                                    for a in range(counts[0]):
                                        for b in range(counts[1]):
                                            for c in range(counts[2]):
                                                partial = _add_tap(partial, window, at, (a, b, c))
                                    watch = _finish(p, at, partial, watch)
            if not _has_suspect(watch):
                break
        return 0

    return kernel


def _pooled(spec: KernelSpec) -> list[int]:
    return [level for level in SPATIAL if spec.has(f"first{level}")]


@inline
def _window(p: Cursor) -> Window:
    corner, counts = list(p.indices), dict.fromkeys(SPATIAL, index(1))
    for level in _pooled(p.spec):
        own = corner[level] * getattr(Box(p.spec), f"follows{level}", 0)
        corner[level] = own + getattr(p, f"first{level}").scalar
        counts[level] = getattr(p, f"count{level}").scalar
    origins = [getattr(p, name).scalar for name in p.spec.names("origin")]
    return Cursor(p.spec, tuple(corner)), tuple(counts.values()), sum(origins, index(0))


def _tap(window: Window, at: Span, tap: tuple[Vector | int, ...], offset: Vector | None) -> Partial:
    corner, _, origin = window
    spec, box = corner.spec, Box(corner.spec)

    def moved(name: str) -> Vector:
        pointer = getattr(corner, name)
        for level in _pooled(spec):
            pointer += pointer.stride(level) * getattr(box, f"step{level}") * tap[level - 1]
        return pointer[at]  # type: ignore[no-any-return]

    position = sum(getattr(box, f"weight{level}") * tap[level - 1] for level in _pooled(spec))
    value = moved("x") if offset is None else (corner.x + offset)[at]
    earlier = moved("x_position") if spec.has("x_position") else None
    if spec.names("origin"):
        return (where(earlier == origin + position, value, 0),)
    return as_partial(corner, value, earlier, position)


@inline
def _nothing(box: Box, at: Span) -> Partial:
    return neutral(box.spec, at.steps)


@inline
def _add_tap(partial: Partial, window: Window, at: Span, tap: tuple[Vector, ...]) -> Partial:
    return combine(window[0].spec, partial, _tap(window, at, tap, None))


@inline
def _is_usual(box: Box, counts: tuple[Vector, ...]) -> Vector:
    """Whether the window has the size that the kernel is unrolled for, if there is one."""
    if (usual := box.spec.option("unrolled")) is None:
        return index(0) != 0
    return tree(operator.and_, [count == size for count, size in zip(counts, usual, strict=True)])


def _usual_taps(window: Window, at: Span) -> list[Partial]:
    """Each of the parameters `lookahead…` is the distance to data that a later window needs."""
    corner, box = window[0], Box(window[0].spec)
    for name in box.spec.parameters:
        if name.startswith("lookahead"):
            corner.x.prefetch(at, getattr(box, name))
    taps = itertools.product(*map(range, box.spec.option("unrolled")))
    return [_tap(window, at, tap, getattr(box, f"offset{i}")) for i, tap in enumerate(taps)]


@inline
def _usual(p: Cursor, window: Window, at: Span, watch: Vector) -> Vector:
    if p.spec.option("unrolled") is None:
        return watch
    return _finish(p, at, combine_all(p.spec, _usual_taps(window, at)), watch)  # type: ignore[no-any-return]


@inline
def _follows_others(p: Cursor, window: Window) -> Vector:
    """Whether it is a usual window, and those that it overlaps came before it in this box."""
    is_inside = (p.indices[level] > 0 for level in _pooled(p.spec))
    return tree(operator.and_, [_is_usual(Box(p.spec), window[1]), *is_inside])


@inline
def _quick(p: Cursor, window: Window, at: Span, watch: Vector) -> Vector:
    """A maximum that may lose a NaN. One multiply-add carries that of two taps into `watch`."""
    if (fresh := p.spec.option("fresh")) is None:
        return watch
    values = [value for (value,) in _usual_taps(window, at)]
    deliver(p, at, (tree(maximum, values),))
    products = values[fresh[0]] * values[fresh[-1]]
    for i in range(1, len(fresh) - 1, 2):
        products = fma(values[fresh[i]], values[fresh[i + 1]], products)
    return watch + fold_sum(products, watch.lanes)


@inline
def _no_suspects(box: Box) -> Vector:
    return constant(0, box.spec.operand("x").loaded, box.spec.narrow)


@inline
def _finish(p: Cursor, at: Span, partial: Partial, watch: Vector) -> Vector:
    deliver(p, at, partial)
    return watch + fold_sum(partial[0], watch.lanes) if p.spec.option("fresh") else watch


@inline
def _has_suspect(watch: Vector) -> Vector:
    """Infinities of both signs also make a NaN, which only costs the second attempt."""
    return count_true(watch != watch) != 0
