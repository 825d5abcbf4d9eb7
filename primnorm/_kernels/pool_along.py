"""Pooling along the axis that the vectors lie on, for rows of pixels with few channels.

The box is (planes, two spatial levels, outputs of a row), and a period is a pixel's channels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.pool_values import (
    Partial,
    as_partial,
    combine,
    combine_all,
    deliver,
    neutral,
    over_row,
)
from primnorm._runtime.dtypes import INT32
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Pointer
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, carry
from primnorm._simd.shuffles import every, split
from primnorm._simd.spans import Span, overlapping, span, whole
from primnorm._simd.vector import Vector, index, iota, maximum, minimum, natural, where

ROW = 3  # the level of the vectors


def pool_sliding(spec: KernelSpec) -> Kernel:
    """Regular windows with a small stride: pool at every position, and keep every stride-th.

    The source is scratch, with room around each row of `extent` pixels for padding, which this
    kernel fills. The first window starts at `start`, which is negative in the padding.
    """
    open_box, narrow, stride = opener(spec), spec.narrow, spec.option("stride")

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, length = box.sizes
        start, extent = box[0].start.scalar, box[0].extent.scalar
        end = start + (length - 1) * stride + (box.taps - 1) * box.step + 1
        for plane in range(planes):
            for d in range(depth):
                # All rows' padding first: a load right after a store that it straddles is slow.
                for h in range(height if start < 0 or end > extent else 0):
                    for i in range(0, -start, narrow):
                        _pad(box[plane, d, h], whole(-i - narrow, narrow))
                    for i in range(extent, end, narrow):
                        _pad(box[plane, d, h], whole(i, narrow))
                for h in range(height):
                    _slide(box[plane, d, h], start)
        return 0

    return kernel


def pool_blocks(spec: KernelSpec) -> Kernel:
    """Small windows side by side, all axes in one pass. Their rows are `offset…` bytes on."""
    open_box = opener(spec)

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, _ = box.sizes
        for plane in range(planes):
            for d in range(depth):
                for h in range(height):
                    _pool_blocks(box[plane, d, h])
        return 0

    return kernel


def pool_gathered(spec: KernelSpec) -> Kernel:
    """Any short windows: the tables `first` and `count` give each lane its own."""
    open_box, narrow = opener(spec), spec.narrow

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, length = box.sizes
        for plane in range(planes):
            for d in range(depth):
                for h in range(height):
                    p = box[plane, d, h]
                    for i in range(0, length, narrow):
                        at = overlapping(i, length, narrow)
                        partial = _nothing(box, narrow)
                        for tap in range(box.taps):
                            partial = _add_gathered_tap(partial, p, at, tap)
                        deliver(p, at, partial)
        return 0

    return kernel


def pool_runs(spec: KernelSpec) -> Kernel:
    """Long undilated windows, as in global pooling: vectors within each, folded at its end."""
    open_box, wide, narrow = opener(spec), spec.wide, spec.narrow

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, length = box.sizes
        for plane in range(planes):
            for d in range(depth):
                for h in range(height):
                    p = box[plane, d, h]
                    for w in range(length):
                        first, count = _run(box[0, 0, 0, w])
                        unrolled = count - count % wide
                        many = _nothing(box, wide)
                        for i in range(0, unrolled, wide):
                            many = _add_run(many, p, first, whole(i, wide))
                        few = _folded(box, many, narrow)
                        for i in range(unrolled, count, narrow):
                            few = _add_run(few, p, first, span(i, count, narrow))
                        deliver(p, whole(w, 1), _folded(box, few, 1))
        return 0

    return kernel


def _taken(p: Cursor, load: Callable[[Pointer], Vector], tap: Vector | int) -> Partial:
    earlier = load(p.x_position) if p.spec.has("x_position") else None
    return as_partial(p, load(p.x), earlier, tap)


@inline
def _nothing(box: Box, steps: int) -> Partial:
    return neutral(box.spec, steps * box.spec.period)


@inline
def _pad(p: Cursor, at: Span) -> None:
    for name, value in zip(("x", "x_position"), _nothing(Box(p.spec), at.steps), strict=False):
        getattr(p, name)[at] = value


def _sliding_tap(p: Cursor, at: Span, start: Vector, tap: Vector | int) -> Partial:
    box, stride = Box(p.spec), p.spec.option("stride")
    source = whole(at.start * stride + start + box.step * tap, at.steps * stride)
    return _taken(p, lambda pointer: pointer[source], box.weight * tap)


@inline
def _slide(p: Cursor, start: Vector) -> None:
    spec, box = p.spec, Box(p.spec)

    def step(at: Span, _: State) -> State:
        def add_tap(tap: Vector, partial: Partial) -> Partial:
            return combine(spec, partial, _sliding_tap(p, at, start, tap))

        unrolled = spec.option("unrolled")
        partial = combine_all(spec, [_sliding_tap(p, at, start, k) for k in range(unrolled or 1)])
        partial = partial if unrolled else carry(index(1), box.taps, 1, partial, add_tap)
        deliver(p, at, tuple(every(v, spec.option("stride"), 0, spec.period) for v in partial))
        return ()

    over_row(box, (), step)


@inline
def _pool_blocks(p: Cursor) -> None:
    spec, box, width = p.spec, Box(p.spec), p.spec.option("stride")
    rows = [p.x + getattr(box, name) for name in spec.parameters if name.startswith("offset")]

    def step(at: Span, _: State) -> State:
        source = whole(at.start * width, at.steps * width)
        if "lookahead" in spec.parameters:  # later rows, in the order that they lie in memory
            p.x.prefetch(whole(source.start * len(rows), source.steps * len(rows)), box.lookahead)
        (value,) = combine_all(spec, [as_partial(p, row[source], None, 0) for row in rows])
        for factor in (2, 2) if width == 4 else (width,):
            taps = [(every(value, factor, k, spec.period),) for k in range(factor)]
            (value,) = combine_all(spec, taps)  # type: ignore[arg-type]
        deliver(p, at, (value,))
        return ()

    over_row(box, (), step)


@inline
def _add_gathered_tap(partial: Partial, p: Cursor, at: Span, tap: Vector) -> Partial:
    """A lane whose window is shorter takes its last element again, and a sum then drops it."""
    spec, box = p.spec, Box(p.spec)
    first, count = at.keep(p.first[at]), at.keep(p.count[at])
    own_tap = maximum(minimum(count - 1, tap), 0)
    channel = iota(INT32, first.lanes) - iota(INT32, first.lanes, spec.period) * spec.period
    elements = (first + own_tap * box.step) * spec.period + channel
    position = own_tap.astype(spec.option("position")) * box.weight if len(partial) == 2 else 0
    taken = _taken(p, lambda pointer: pointer.gather(elements), position)
    if spec.option("reduction") == "sum":
        taken = (where(count > tap, taken[0], 0),)
    return combine(spec, partial, taken)


@inline
def _run(p: Cursor) -> tuple[Vector, Vector]:
    return p.first.scalar, natural(p.count.scalar)


@inline
def _add_run(partial: Partial, p: Cursor, first: Vector, at: Span) -> Partial:
    spec, lanes = p.spec, partial[0].lanes
    position: Vector | int = 0
    if len(partial) == 2:
        position = (iota(spec.option("position"), lanes, spec.period) + at.start) * Box(spec).weight
    taken = _taken(p, lambda pointer: pointer.step(ROW, first)[at], position)
    kept = tuple(map(at.keep, taken, neutral(spec, lanes)))
    return combine(spec, partial, kept)


@inline
def _folded(box: Box, partial: Partial, steps: int) -> Partial:
    lanes = steps * box.spec.period
    merge = functools.partial(combine_all, box.spec)
    while partial[0].lanes % (2 * lanes) == 0:
        partial = merge(list(zip(*(split(part, part.lanes // 2) for part in partial), strict=True)))
    return merge(list(zip(*(split(part, lanes) for part in partial), strict=True)))
