"""Pooling with vectors across the windows: over channels, or along rows that are not yet pooled.

The box is (planes, three spatial levels, length). Level `n` is pooled if it has tables `first{n}`
and `count{n}`: where each window's real elements start, and how many there are. They lie
`step{n}` apart, and each adds `weight{n}` to a position. With `follows{n}`, the start moves with
the output.
"""

from __future__ import annotations

import itertools
import operator

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.pool_values import (
    Partial,
    as_partial,
    by_register,
    combine,
    combine_all,
    deliver,
    neutral,
)
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Span, span, whole
from primnorm._simd.bridge import inline, opener
from primnorm._simd.shuffles import tree
from primnorm._simd.vector import Vector, index

SPATIAL = 1, 2, 3


def pool_across(spec: KernelSpec) -> Kernel:
    open_box, wide, narrow = opener(spec), spec.wide, spec.narrow
    has_tail = spec.has_tail or wide == narrow

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, width, length = box.sizes
        unrolled = length - length % wide if wide > narrow else 0

        def pool(p, corner, counts, at):  # type: ignore[no-untyped-def]
            if _is_usual(box, counts):
                partial = _usual_window(corner, at)
            else:
                partial = _nothing(box, at)
                for a in range(counts[0]):
                    for b in range(counts[1]):
                        for c in range(counts[2]):
                            partial = _add_tap(partial, corner, at, (a, b, c))
            deliver(p, at, partial)

        for plane in range(planes):
            for d in range(depth):
                for h in range(height):
                    for w in range(width):
                        p = box[plane, d, h, w]
                        corner, counts = _window(p)
                        for i in range(0, unrolled, wide):
                            _prefetch(corner, whole(i, wide))
                            pool(p, corner, counts, whole(i, wide))
                        for i in range(unrolled, length if has_tail else unrolled, narrow):
                            pool(p, corner, counts, span(i, length, narrow))
        return 0

    return kernel


def _pooled(spec: KernelSpec) -> list[int]:
    return [level for level in SPATIAL if spec.has(f"first{level}")]


@inline
def _window(p: Cursor) -> tuple[Cursor, tuple[Vector, ...]]:
    """The source's place of a window's first real element, and its counts of them."""
    corner, counts = list(p.indices), dict.fromkeys(SPATIAL, index(1))
    for level in _pooled(p.spec):
        own = corner[level] * getattr(Box(p.spec), f"follows{level}", 0)
        corner[level] = own + getattr(p, f"first{level}").scalar
        counts[level] = index(getattr(p, f"count{level}").scalar)
    return Cursor(p.spec, tuple(corner)), tuple(counts.values())


def _tap(
    corner: Cursor, at: Span, tap: tuple[Vector | int, ...], offset: Vector | None = None
) -> Partial:
    spec, box = corner.spec, Box(corner.spec)

    def moved(name: str) -> Vector:
        pointer = getattr(corner, name)
        for level in _pooled(spec):
            pointer += pointer.stride(level) * getattr(box, f"step{level}") * tap[level - 1]
        return pointer[at]  # type: ignore[no-any-return]

    position = sum(getattr(box, f"weight{level}") * tap[level - 1] for level in _pooled(spec))
    earlier = moved("x_position") if spec.has("x_position") else None
    value = moved("x") if offset is None else (corner.x + offset)[at]
    return as_partial(corner, value, earlier, position)


@inline
def _nothing(box: Box, at: Span) -> Partial:
    return neutral(box.spec, at.steps)


@inline
def _add_tap(partial: Partial, corner: Cursor, at: Span, tap: tuple[Vector, ...]) -> Partial:
    return combine(corner.spec, partial, _tap(corner, at, tap))


@inline
def _is_usual(box: Box, counts: tuple[Vector, ...]) -> Vector:
    """Whether the window has the size that the kernel is unrolled for, if there is one."""
    usual = box.spec.option("unrolled", (-1, -1, -1))
    return tree(operator.and_, [count == size for count, size in zip(counts, usual, strict=True)])


@inline
def _usual_window(corner: Cursor, at: Span) -> Partial:
    spec, box = corner.spec, Box(corner.spec)
    taps = list(itertools.product(*map(range, spec.option("unrolled", (1, 1, 1)))))
    offsets = [getattr(box, f"offset{number}", None) for number in range(len(taps))]

    def window(part: Span) -> Partial:
        return combine_all(
            spec, [_tap(corner, part, *each) for each in zip(taps, offsets, strict=True)]
        )

    return by_register(spec, at, window)


@inline
def _prefetch(corner: Cursor, at: Span) -> None:
    """Each of the parameters `lookahead…` is the distance to data that a later window needs."""
    for name in corner.spec.parameters:
        if name.startswith("lookahead"):
            corner.x.prefetch(at, getattr(Box(corner.spec), name))
