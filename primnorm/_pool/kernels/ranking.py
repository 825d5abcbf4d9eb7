"""Medians and modes, which see all taps of a window at once.

They read a padded tile of *keys*: unsigned integers in the order of the values.
An element that is missing has the highest key, and a 0 in a second tile, that of *presence*.

The levels are (planes, three spatial levels, length).
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._pool.kernels import networks
from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.borders import Border
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, repeat, update_if, when
from primnorm._simd.formats import INT32, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import every, tree
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, any_true, constant, index, maximum, minimum, where


class FillPadding(InlineKernel):
    """Of one axis of a tile in scratch. Its levels are the other axes, the inner ones as one."""

    levels = 4

    x: Operand
    pitch: Parameter  # along that axis
    start: Parameter  # of the first window
    end: Parameter  # of the last
    extent: Parameter
    border: Border | None
    filler: int  # without one

    def run(self) -> None:
        repeat(self.start, minimum(self.end, index(0)), 1, self._fill)
        repeat(maximum(self.start, self.extent), self.end, 1, self._fill)

    def _fill(self, position: Vector) -> None:
        (first, second, third, length), width = self.sizes, self.spec.row.width
        source = self.border.source(position) if self.border else position

        def copy(x: Pointer, at: Span) -> None:
            real = x + source * self.pitch
            (x + position * self.pitch)[at] = (
                real.reload(at) if self.border else constant(self.filler, x.stored)
            )

        with loop(first) as a, loop(second) as b, loop(third) as c:
            repeat(0, length, width, lambda i: copy(self[a, b, c].x, span(i, length, width)))


class Ranked(NamedTuple):
    """What a kind's `finish` gets: the keys at the two middle ranks, or twice the mode's."""

    lower: Vector
    upper: Vector
    top: Vector  # the highest key that is present, which may be that of NaN
    present: Vector  # a count of elements


def _counting_up(count: Vector, mask: Vector) -> Vector:
    return where(mask, count + 1, count)


class _Ranking(PoolKernel):
    """Its `x` steps from window to window."""

    levels = 5
    pads_every_axis = True

    pitches: tuple[Parameter, ...]  # from tap to tap, for each pooled axis
    step: int  # pixels from window to window, if the vectors lie along those
    is_mode: bool

    def _load(self, source: Pointer, at: Span, offset: Any) -> Vector:
        if self.step == 1:
            return (source + offset)[at]  # type: ignore[no-any-return]
        pixels = (source + offset)[whole(at.start * self.step, at.width * self.step)]
        return every(pixels, self.step, 0, self.spec.row.channels)

    def _each_row(self, rows_at_once: int, rank: Callable[[Any, Span], None]) -> None:
        planes, depth, height, width, _ = self.sizes
        with loop(planes) as plane, loop(depth) as d, loop(height) as h:

            def rank_row(w: Vector) -> None:
                here = self[plane, d, h, w]
                prefetches = [
                    self[plane, d, h, w + n].lookahead.along_row() for n in range(rows_at_once)
                ]

                def step(at: Span, _: State) -> State:
                    for prefetch in prefetches:
                        prefetch(at)
                    rank(here, at)
                    return ()

                here.over_row((), step)

            repeat(0, width, rows_at_once, rank_row)


class SortWindows(_Ranking):
    """Small windows, by a network.

    Rows of results share the sorting of each slice of taps, and in pairs the merging of slices.
    """

    taps: tuple[int, ...]  # for each pooled axis
    paired_axis: int | None  # the one among them that the last spatial level steps along, by a tap
    rows_at_once: int  # even, if there is such an axis
    row_pitch: int | None  # the last of the `pitches`, if it is fixed, which spares registers

    def run(self) -> None:
        self._each_row(self.rows_at_once, lambda here, at: here._rank(at))

    def _slice(self, source: Pointer, at: Span, number: int) -> list[Vector]:
        """The taps that have this number along the paired axis, or the first."""
        ranges: list[Sequence[Any]] = [range(count) for count in self.taps]
        axis, pitches = (
            self.paired_axis or 0,
            [*self.pitches[:-1], self.row_pitch or self.pitches[-1]],
        )
        # What lies beyond the tile's last window is not read.
        last = self.sizes[3] - self.indices[3] + self.taps[axis] - 2
        ranges[axis] = [number if number < self.taps[axis] else minimum(last, index(number))]
        offsets = (sum(map(operator.mul, pitches, tap)) for tap in itertools.product(*ranges))
        return [self._load(source, at, offset) for offset in offsets]

    def _rank(self, at: Span) -> None:
        length = self.taps[self.paired_axis or 0]
        slices = [networks.ordered(self._slice(self.x, at, n)) for n in range(length - 1)]
        for row in range(self.rows_at_once):
            slices.append(networks.ordered(self._slice(self.x, at, row + length - 1)))
            if row % 2 == 0:
                shared = networks.merged_all(slices[row + 1 :])
            own = slices[-1] if row % 2 else slices[row]
            presence = [
                each
                for source in self.x_others
                for number in range(row, row + length)
                for each in self._slice(source, at, number)
            ]
            count = tree(operator.add, presence) if presence else None
            if self.is_mode or count is not None:
                keys = networks.merged(shared, own)
                ranked = _mode(keys, count) if self.is_mode else _middle(keys, count)
            else:
                ranked = _fixed_middle(shared, own)
            *outer, w = self.indices
            with when(w + row < self.sizes[3], likely=True):
                self[*outer, w + row].deliver(at, ranked)


def _fixed_middle(a: list[Vector], b: list[Vector]) -> Ranked:
    count = len(a) + len(b)
    lower = networks.at_rank(a, b, (count - 1) // 2)
    upper = lower if count % 2 else networks.at_rank(a, b, count // 2)
    top = tree(maximum, [*a[-1:], b[-1]])
    return Ranked(lower, upper, top, constant(count, INT32, top.lanes))


def _middle(keys: list[Vector], count: Any) -> Ranked:
    """Of the first so many, in each lane."""
    lower = upper = top = keys[0]
    for rank, key in enumerate(keys[1:], 1):
        top = where(count > rank, key, top)
        if 2 * rank <= len(keys):
            lower, upper = where(count > 2 * rank, key, lower), where(count >= 2 * rank, key, upper)
    return Ranked(lower, upper, top, count)


def _mode(keys: list[Vector], count: Vector | None) -> Ranked:
    """The end of the first longest run."""
    best, run = keys[0], constant(0, keys[0].element, keys[0].lanes)
    longest = run
    for rank, (before, key) in enumerate(itertools.pairwise(keys), 1):
        run = where(
            key == before if count is None else (key == before) & (count > rank), run + 1, 0
        )
        best, longest = where(run > longest, key, best), maximum(run, longest)
    return Ranked(
        best, best, best, constant(len(keys), INT32, best.lanes) if count is None else count
    )


class SearchWindows(_Ranking):
    """Larger windows, by counting their taps over and over, from a copy that is aligned."""

    taps: tuple[Parameter, ...]  # for each pooled axis
    counts: Format  # which holds their product
    is_even: bool  # whether a median may lie between two keys
    work: Operand  # scratch for the taps of a vector of windows

    def run(self) -> None:
        self._each_row(1, lambda here, at: here._rank(at))

    @property
    def _size(self) -> Vector:
        return math.prod(self.taps)  # type: ignore[return-value]

    def _slot(self, at: Span, number: Vector) -> Pointer:
        return self.work + number * (at.width * self.work.pixel)  # type: ignore[no-any-return]

    def _over_keys(self, at: Span, state: State, step: Callable[[Vector, State], State]) -> State:
        def with_key(number: Vector, state: State) -> State:
            return step(self._slot(at, number).reload(whole(0, at.width)), state)

        return carry(0, self._size, 1, state, with_key)

    def _rank(self, at: Span) -> None:
        lanes, key = at.width * self.spec.row.channels, self.x.loaded
        lowest, none = constant(0, key, lanes), constant(0, self.counts, lanes)

        def copy(axis: int, offset: Any, state: State) -> State:
            if axis < len(self.taps):
                pitch = self.pitches[axis]
                return carry(
                    0, self.taps[axis], 1, state, lambda k, s: copy(axis + 1, offset + k * pitch, s)
                )
            (number, least, top, count), tap = state, self._load(self.x, at, offset)
            self._slot(at, number)[whole(0, at.width)] = tap
            for presence in self.x_others:
                is_there = self._load(presence, at, offset) != 0
                return (
                    number + 1,
                    minimum(least, tap),
                    where(is_there, maximum(top, tap), top),
                    _counting_up(count, is_there),
                )
            return number + 1, minimum(least, tap), maximum(top, tap), count

        _, least, top, count = copy(0, index(0), (index(0), ~lowest, lowest, none))
        count = count if self.x_others else self._size.astype(self.counts).tile(lanes)
        # Lanes beyond the row's end hold anything, and must not prolong a search.
        top = at.keep(top, least)
        if self.is_mode:
            lower = upper = self._mode(at, least, top, count)
        else:
            lower, upper = self._middle(at, least, top, count)
        self.deliver(at, Ranked(lower, upper, top, count))

    def _middle(self, at: Span, least: Vector, top: Vector, count: Vector) -> State:
        """Halve each lane's range of keys, until the one at the rank is the first in it."""
        rank, none = (count - 1) >> 1, count * 0

        def halve(state: State) -> State:
            low, high = state
            middle = high - (high - low >> 1)
            (below,) = self._over_keys(
                at, (none,), lambda key, s: (_counting_up(s[0], key < middle),)
            )
            is_open, rises = low < high, below <= rank
            high = where(below == rank, middle, where(rises, high, middle - 1))
            return where(is_open & rises, middle, low), where(is_open, high, low)

        def halve_if_open(_: Vector, state: State) -> State:
            return update_if(any_true(state[0] < state[1]), state, halve)

        low, _ = carry(0, least.element.bits, 1, (least, maximum(least, top)), halve_if_open)
        lower = self._least_from(at, low)
        if not self.is_even:
            return lower, lower
        (through,) = self._over_keys(
            at, (none,), lambda key, s: (_counting_up(s[0], key <= lower),)
        )
        return lower, where(through > count >> 1, lower, self._least_from(at, lower + 1))

    def _least_from(self, at: Span, bound: Vector) -> Vector:
        """The least key that is no less. Any other wraps around, and so lies further."""
        distance = self._over_keys(
            at, (~(bound * 0),), lambda key, s: (minimum(s[0], key - bound),)
        )
        return distance[0] + bound  # type: ignore[no-any-return]

    def _mode(self, at: Span, least: Vector, top: Vector, count: Vector) -> Vector:
        """Count each label in turn, upwards, until too few elements are left to beat the best."""

        def count_label(state: State) -> State:
            label, best, most, left = state
            beyond = label + 1

            def add(key: Vector, own: State) -> State:
                return _counting_up(own[0], key == label), minimum(own[1], key - beyond)

            own, distance = self._over_keys(at, (count * 0, ~(label * 0)), add)
            own = minimum(own, left)  # a missing element has the key of the highest label
            left = where(label < top, left - own, 0)
            return beyond + distance, where(own > most, label, best), maximum(own, most), left

        def count_if_open(_: Vector, state: State) -> State:
            return update_if(any_true(state[3] > state[2]), state, count_label)

        return carry(0, self._size, 1, (least, least, count * 0, count), count_if_open)[1]
