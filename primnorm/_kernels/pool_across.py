"""Pooling with vectors across the windows: over channels, or along rows that are not yet pooled.

The box is (planes, three spatial levels, length). Level `n` is pooled if it has tables `first{n}`
and `count{n}`: where each window's real elements start, and how many there are. They lie
`step{n}` apart, and each adds `weight{n}` to a position. With `follows{n}`, the start moves with
the output. Windows of the size `unrolled` take a path without loops, which with a `pitch` also
knows how many bytes apart the taps of the last level are. With `is_ragged`, each smaller size has
such a path too.

Testing every tap of a maximum for NaN doubles its work. So with `watched`, that path only watches
the taps that the window before has not seen, and a box with a suspect is done again.

With tables `origin…` it is max pooling's backward pass: it sums only the elements whose
`x_position` is the one that their window expects.
"""

from __future__ import annotations

import itertools
import math
import operator

from primnorm._kernels.elementwise import Kernel
from primnorm._kernels.pool_values import (
    Partial,
    as_partial,
    combine,
    combine_all,
    deliver,
    neutral,
    over_row,
    pool_span,
)
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor, Pointer
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, when
from primnorm._simd.shuffles import split, tree
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, constant, count_true, fma, index, maximum, minimum, where

SPATIAL = 1, 2, 3

# The source's place of a window's first real element, their counts, and that element's position.
Window = tuple[Cursor, tuple[Vector, ...], Vector]
Tap = tuple[Vector | int, ...]


def pool_across(spec: KernelSpec) -> Kernel:
    open_box, wide, watches = opener(spec), spec.wide, spec.option("watched") is not None
    first_usual = int(watches and len(spec.option("watched")) < math.prod(spec.option("unrolled")))
    fewest = 1 if spec.option("is_ragged") else spec.option("unrolled", (0,))[-1]

    def kernel(frame: int) -> int:
        box = open_box()
        planes, depth, height, width, length = box.sizes
        for attempt in range(1 + watches):
            watch = _no_suspects(box)
            for plane in range(planes):
                for d in range(depth):
                    for h in range(height):
                        usual_count = _usual_count(box[plane, d, h, 0], attempt)
                        for w in range(width):
                            p = box[plane, d, h, w]
                            window = _window(p)
                            counts = window[1]
                            if fewest <= counts[2] <= usual_count and w >= first_usual:
                                watch = _usual(p, window, watch)
                                continue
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


def _at_tap(window: Window, name: str, tap: Tap) -> Pointer:
    corner, box = window[0], Box(window[0].spec)
    pointer: Pointer = getattr(corner, name)
    for level in _pooled(box.spec):
        pitch = pointer.stride(level) * getattr(box, f"step{level}")
        if (name, level) == ("x", SPATIAL[-1]):
            pitch = box.spec.option("pitch", pitch)
        pointer += pitch * tap[level - 1]
    return pointer


def _tap(window: Window, at: Span, tap: Tap) -> Partial:
    corner, _, origin = window
    spec, box = corner.spec, Box(corner.spec)
    position = sum(getattr(box, f"weight{level}") * tap[level - 1] for level in _pooled(spec))
    value = _at_tap(window, "x", tap)[at]
    earlier = _at_tap(window, "x_position", tap)[at] if spec.has("x_position") else None
    if spec.names("origin"):
        return (where(earlier == origin + position, value, 0),)
    return as_partial(corner, value, earlier, position)


@inline
def _nothing(box: Box, at: Span) -> Partial:
    return neutral(box.spec, at.steps)


@inline
def _add_tap(partial: Partial, window: Window, at: Span, tap: Tap) -> Partial:
    return combine(window[0].spec, partial, _tap(window, at, tap))


def _may_repeat_taps(spec: KernelSpec) -> bool:
    """Then a window that an edge cuts short on an outer level takes its last element again."""
    return spec.option("reduction") == "max" and spec.option("position") is None


@inline
def _usual_count(p: Cursor, attempt: Vector) -> Vector:
    """The count on the last level with which a window of this row takes the path without loops."""
    if (usual := p.spec.option("unrolled")) is None:
        return index(-1)
    fits = attempt == 0
    for count, size in zip(_window(p)[1][:-1], usual, strict=False):
        fits &= (
            count > 0 if _may_repeat_taps(p.spec) or p.spec.option("is_ragged") else count == size
        )
    return where(fits, index(usual[-1]), -1)


@inline
def _usual(p: Cursor, window: Window, watch: State) -> State:
    if (usual := p.spec.option("unrolled")) is None:
        return watch
    if not p.spec.option("is_ragged"):
        return _unrolled(p, window, watch, usual)
    for counts in itertools.product(*(range(1, size + 1) for size in usual)):
        with when(tree(operator.and_, list(map(operator.eq, window[1], counts)))):
            _unrolled(p, window, watch, counts)
    return watch


def _unrolled(p: Cursor, window: Window, watch: State, usual: tuple[int, ...]) -> State:
    """The `fetched` taps ask for what a later window needs, `lookahead` bytes on."""
    spec, box = p.spec, Box(p.spec)
    taps: list[Tap] = list(itertools.product(*map(range, usual)))
    if _may_repeat_taps(spec):
        last = [count - 1 for count in window[1]]
        taps = [(a and minimum(last[0], a), b and minimum(last[1], b), c) for a, b, c in taps]

    def step(at: Span, watch: State) -> State:
        for tap in spec.option("fetched", ()) if usual == spec.option("unrolled") else ():
            _at_tap(window, "x", taps[tap]).prefetch(at, box.lookahead)
        partials = [_tap(window, at, tap) for tap in taps]
        if (watched := spec.option("watched")) is None:
            deliver(p, at, combine_all(spec, partials))
            return watch
        deliver(p, at, (tree(maximum, [value for (value,) in partials]),))  # may lose a NaN
        return _watching(watch, [partials[number][0] for number in watched])

    return over_row(box, watch, step)


def _watching(watch: State, values: list[Vector]) -> State:
    """One multiply-add carries the NaNs of two vectors into the watch."""
    pieces, state = [piece for v in values for piece in split(v, watch[0].lanes)], [*watch]
    for i in range(0, len(pieces), 2):
        state = [*state[1:], fma(pieces[i - 1], pieces[i], state[0])]
    return tuple(state)


@inline
def _no_suspects(box: Box) -> State:
    """Several, so that no multiply-add waits for the one before."""
    count = 3 if box.spec.option("watched") else 1
    return (constant(0, box.spec.operand("x").loaded, box.spec.narrow),) * count


@inline
def _finish(p: Cursor, at: Span, partial: Partial, watch: State) -> State:
    deliver(p, at, partial)
    return _watching(watch, [partial[0]]) if p.spec.option("watched") else watch


@inline
def _has_suspect(watch: State) -> Vector:
    """Infinities can also make a NaN, which only costs the second attempt."""
    total = tree(Vector.__add__, watch)
    return count_true(total != total) != 0
