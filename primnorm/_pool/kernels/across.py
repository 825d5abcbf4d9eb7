"""Pooling with vectors across the windows: over channels, or along rows that are not yet pooled.

The levels are (planes, three spatial levels, length).
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.borders import Border
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, carry, when
from primnorm._simd.formats import MASK
from primnorm._simd.memory import as_number, pin
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import split, tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Function, KernelSpec, Operand, Parameter, Record
from primnorm._simd.vector import Traced, Vector, constant, count_true, fma, index, minimum, where

Tap = tuple[Any, ...]  # an index within the window for each spatial level


class LevelWindows(Record):
    """Tables with an entry for each output of one level; or the extent of its only window."""

    first: Operand | None = None  # where each window's real elements start
    count: Operand | None = None
    extent: Parameter = None
    dilation: Parameter
    position_step: Parameter  # what each tap adds to a position
    # If padding repeats elements, every window has its whole `extent`.
    border: Border | None = None
    start: Parameter = None
    stride: Parameter = None


class Unrolling(NamedTuple):
    """Windows of the usual size take a path without loops."""

    taps: tuple[int, ...]
    is_ragged: bool = False  # each smaller size has such a path too
    pitch: int | None = None  # the bytes between taps on the last level, if a model fixes them
    prefetched: tuple[int, ...] = ()  # the taps, by number, that the windows before have not seen
    # Testing every tap of a maximum for NaN would double its work. So this path only adds these
    # taps, which the window before has not seen, to some sums. If one of those ends as NaN, the
    # kernel goes over its tile again without this path.
    tested_for_nan: tuple[int, ...] = ()


@dataclass
class Window(Traced):
    corner: tuple[Vector, ...]  # the indices of its first real element
    counts: tuple[Vector, ...]


class PoolAcross(PoolKernel):
    levels = 5

    windows: tuple[LevelWindows | None, ...]  # for the spatial levels that are pooled
    unrolling: Unrolling | None = None
    # Taps that are summed on their own, so that rounding errors stay small.
    run_length: int | None = None

    def at_tap(self, operand: Pointer, tap: Tap) -> Pointer:
        """`operand` is one of this record's, and at the window's corner."""
        for level, windows in enumerate(self.windows, 1):
            if windows is not None:
                pitch: Any = operand.stride(level) * windows.dilation
                if level == 3 and self.unrolling and operand.operand == self.x.operand:
                    pitch = self.unrolling.pitch or pitch
                operand += pitch * tap[level - 1]
        return operand

    def position(self, tap: Tap) -> Any:
        return sum(
            own.position_step * k
            for own, k in zip(self.windows, tap, strict=True)
            if own is not None
        )

    def tap(self, window: Window, at: Span, tap: Tap) -> Partial:
        return self[window.corner].take(lambda x: self.at_tap(x, tap)[at], self.position(tap))

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, unrolling = opener(spec), spec.kernel.unrolling or Unrolling((0,))
        turns = 2 if unrolling.tested_for_nan else 1  # the second is for a tile with NaN
        # A row's first window has no window before it, so all of its taps need testing.
        first_unrolled = int(0 < len(unrolling.tested_for_nan) < math.prod(unrolling.taps))
        fewest = 1 if unrolling.is_ragged else unrolling.taps[-1]

        def kernel(address: int) -> int:
            args = open_args()
            planes, depth, height, width, _ = args.sizes
            for turn in range(turns):
                nan_sums = _new_nan_sums(args)
                for plane in range(planes):
                    for d in range(depth):
                        for h in range(height):
                            most = _unrolled_count(args[plane, d, h, 0], turn)
                            for w in range(width):
                                p = args[plane, d, h, w]
                                window = _window(p)
                                if _has_padding(p, window):
                                    nan_sums = _pool_padded(p, window, nan_sums)
                                elif fewest <= window.counts[2] <= most and w >= first_unrolled:
                                    nan_sums = _pool_usual(p, window, nan_sums)
                                else:
                                    nan_sums = _pool_any(p, window, nan_sums)
                if not _has_nan(nan_sums):
                    break
            return 0

        return kernel


@inline
def _window(p: PoolAcross) -> Window:
    corner, counts = list(p.indices), [index(1)] * 3
    for level, windows in enumerate(p.windows, 1):
        if windows is None:
            continue
        if windows.first is None or windows.count is None:
            counts[level - 1] = windows.extent
            if windows.border is not None:
                corner[level] = windows.start + corner[level] * windows.stride
        else:
            entry = corner[level] * windows.first.stored.size
            corner[level] = (windows.first + entry).scalar
            counts[level - 1] = (windows.count + entry).scalar
    return Window(tuple(corner), tuple(counts))


def _borders(p: PoolAcross) -> dict[int, Any]:
    """The levels whose padding repeats elements, and their windows."""
    return {
        n: own for n, own in enumerate(p.windows, 1) if own is not None and own.border is not None
    }


@inline
def _has_padding(p: PoolAcross, window: Window) -> Vector:
    is_inside = constant(1, MASK)
    for level, own in _borders(p).items():
        first = window.corner[level]
        is_inside &= own.border.holds(first) & own.border.holds(
            first + (own.extent - 1) * own.dilation
        )
    return ~is_inside


@inline
def _pool_padded(p: PoolAcross, window: Window, nan_sums: State) -> State:
    """Each tap is the corner of a window of its own, at the element that it stands for."""
    if not (borders := _borders(p)):
        return nan_sums

    def place(level: int, tap: Any) -> Vector:
        own, first = p.windows[level - 1], window.corner[level]
        position = first if own is None else first + tap * own.dilation
        return borders[level].border.source(position) if level in borders else position  # type: ignore[no-any-return]

    def take(at: Span, places: Iterable[Vector]) -> Partial:
        return p[window.corner[0], *places].take(lambda x: x[at], 0)

    if p.unrolling is None or len(borders) < sum(own is not None for own in p.windows):
        # Empty padding on another level may cut the window short.
        return _pool_looping(p, window, nan_sums, take, place)
    places = [[place(n, k) for k in range(taps)] for n, taps in enumerate(p.unrolling.taps, 1)]

    def pool_at(at: Span) -> Partial:
        return p.combine(*(take(at, each) for each in itertools.product(*places)))

    return _deliver_testing(p, nan_sums, pool_at)


@inline
def _pool_any(p: PoolAcross, window: Window, nan_sums: State) -> State:
    return _pool_looping(
        p, window, nan_sums, lambda at, tap: p.tap(window, at, tap), lambda _, k: k
    )


def _pool_looping(
    p: PoolAcross,
    window: Window,
    nan_sums: State,
    take: Callable[[Span, Tap], Partial],
    place: Callable[[int, Any], Any],
) -> State:
    """`take` gets what `place` makes of each level's tap."""

    def over_taps(at: Span, tap: Tap, partial: Partial) -> Partial:
        if len(tap) == 3:
            return p.combine(partial, take(at, tap))
        if p.windows[len(tap)] is None:
            return over_taps(at, (*tap, place(len(tap) + 1, 0)), partial)
        count, run = window.counts[len(tap)], p.run_length

        def add(k: Vector, own: Partial) -> Partial:
            return over_taps(at, (*tap, place(len(tap) + 1, k)), own)

        if run is None or any(p.windows[len(tap) + 1 :]):
            return carry(0, count, 1, partial, add)

        def add_run(start: Vector, own: Partial) -> Partial:
            stop = minimum(start + run, count)
            return p.combine(own, carry(start, stop, 1, p.identity(at.width), add))

        return carry(0, count, run, partial, add_run)

    return _deliver_testing(p, nan_sums, lambda at: over_taps(at, (), p.identity(at.width)))


def _deliver_testing(p: PoolAcross, nan_sums: State, pool_at: Callable[[Span], Partial]) -> State:
    def step(at: Span, nan_sums: State) -> State:
        p.deliver(at, partial := pool_at(at))
        return (
            _with_nans_of(nan_sums, [partial[0]])
            if p.unrolling and p.unrolling.tested_for_nan
            else nan_sums
        )

    return p.over_row(nan_sums, step)


def _may_repeat_taps(p: PoolAcross) -> bool:
    """Then a window that an edge cuts short on an outer level takes its last element again."""
    return p.reducer.is_idempotent and not p.reducer.position_format


@inline
def _unrolled_count(p: PoolAcross, turn: Vector) -> Vector:
    """The count on the last level with which a window of this row takes the path without loops."""
    if (unrolling := p.unrolling) is None:
        return index(-1)
    fits = turn == 0
    for count, size in zip(_window(p).counts[:-1], unrolling.taps, strict=False):
        fits &= count > 0 if _may_repeat_taps(p) or unrolling.is_ragged else count == size
    return where(fits, index(unrolling.taps[-1]), -1)


@inline
def _pool_usual(p: PoolAcross, window: Window, nan_sums: State) -> State:
    if (unrolling := p.unrolling) is None:
        return nan_sums
    if not unrolling.is_ragged:
        return _pool_unrolled(p, unrolling, window, nan_sums, unrolling.taps)
    for counts in itertools.product(*(range(1, size + 1) for size in unrolling.taps)):
        with when(tree(operator.and_, list(map(operator.eq, window.counts, counts)))):
            _pool_unrolled(p, unrolling, window, nan_sums, counts)
    return nan_sums


def _pool_unrolled(
    p: PoolAcross, unrolling: Unrolling, window: Window, nan_sums: State, counts: tuple[int, ...]
) -> State:
    taps: list[Tap] = list(itertools.product(*map(range, counts)))
    if _may_repeat_taps(p):
        last = [count - 1 for count in window.counts]
        taps = [(a and minimum(last[0], a), b and minimum(last[1], b), c) for a, b, c in taps]

    def step(at: Span, nan_sums: State) -> State:
        if unrolling.prefetched and counts == unrolling.taps and at.left is None:
            with when(p.lookahead.is_on, likely=False):
                _prefetch(p[window.corner], [taps[number] for number in unrolling.prefetched], at)
        partials = [p.tap(window, at, tap) for tap in taps]
        if not unrolling.tested_for_nan:
            p.deliver(at, p.combine(*partials))
            return nan_sums
        picked = tree(p.reducer.combine, partials)  # which may lose a NaN
        nan_sums = _with_nans_of(
            nan_sums, [partials[number][0] for number in unrolling.tested_for_nan]
        )
        if p.delivery.epilogue and p.delivery.epilogue.y.operand.stream_mask is not None:
            # Or LLVM puts this off until after the store's branch, and spills all taps meanwhile.
            for each in nan_sums:
                pin(each)
        p.deliver(at, picked)
        return nan_sums

    return p.over_row(nan_sums, step)


def _prefetch(corner: PoolAcross, taps: list[Tap], at: Span) -> None:
    for tap in taps:
        address = corner.at_tap(corner.x, tap).address
        corner.lookahead.fetch(at, as_number(address) - as_number(corner.x.address))


def _with_nans_of(nan_sums: State, values: list[Vector]) -> State:
    """One multiply-add carries the NaNs of two vectors into a sum."""
    pieces, state = [piece for v in values for piece in split(v, nan_sums[0].lanes)], [*nan_sums]
    for i in range(0, len(pieces), 2):
        state = [*state[1:], fma(pieces[i - 1], pieces[i], state[0])]
    return tuple(state)


@inline
def _new_nan_sums(p: PoolAcross) -> State:
    """Several, so that no multiply-add waits for the one before."""
    count = 3 if p.unrolling and p.unrolling.tested_for_nan else 1
    return (constant(0, p.x.loaded, p.spec.row.width),) * count


@inline
def _has_nan(nan_sums: State) -> Vector:
    """Infinities can also make a NaN, which only costs the second turn."""
    total = tree(Vector.__add__, nan_sums)
    return count_true(total != total) != 0
