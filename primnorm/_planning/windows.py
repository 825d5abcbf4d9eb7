"""Pooling windows along one axis, and the tables from which kernels read them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from primnorm._planning.nest import Ints


class Table(NamedTuple):
    """Windows with `count` real elements from `first`, after `skipped` taps of padding."""

    first: Ints
    count: Ints  # type: ignore[assignment]
    skipped: Ints
    divisor: Ints


@dataclass(frozen=True)
class Windows:
    inputs: int
    outputs: int
    taps: int  # in the largest window
    step: int  # between its taps

    @property
    def ratio(self) -> int:
        """New inputs for each output."""
        return -(-self.inputs // self.outputs)

    @property
    def overlap(self) -> int:
        """The outputs' worth of work that two neighbouring tiles both do."""
        return 0

    @property
    def cycle(self) -> int:
        """After how many outputs the windows repeat, away from the ends; 0 for never."""
        return 0

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def is_usual(self) -> bool:
        """Whether networks and image tools often have such windows."""
        return False

    def at(self, outputs: Ints) -> Table:
        raise NotImplementedError

    def reach(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """The ranges of inputs, padding included, that ranges of outputs need."""
        table = self.at(np.arange(self.outputs))
        ends = table.first + table.count
        return (
            np.array([table.first[a:b].min() for a, b in zip(starts, stops, strict=True)]),
            np.array([ends[a:b].max() for a, b in zip(starts, stops, strict=True)]),
        )

    def transposed(self) -> Windows:
        """For each input, the outputs whose windows hold it."""
        raise NotImplementedError

    def uniform_divisor(self) -> int | None:
        return None


@dataclass(frozen=True)
class Sliding(Windows):
    stride: int = 1
    before: int = 0
    after: int = 0
    counts_padding: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.step + 1

    @property
    def overlap(self) -> int:
        return max(0, min(self.span, self.inputs) - self.stride) // self.stride

    @property
    def cycle(self) -> int:
        return 1

    @property
    def is_identity(self) -> bool:
        return (
            self.taps == 1 and self.inputs == self.outputs and self.stride == 1 - self.before == 1
        )

    @property
    def is_usual(self) -> bool:
        is_short = self.step == 1 and self.stride <= 2 <= self.taps <= 3
        return is_short or self.is_global

    @property
    def are_blocks(self) -> bool:
        is_whole = not self.before and self.outputs * self.taps <= self.inputs
        return is_whole and self.span == self.taps == self.stride

    @property
    def is_global(self) -> bool:
        return self.outputs == 1 and self.taps == self.inputs == self.span and not self.before

    def at(self, outputs: Ints) -> Table:
        start = outputs * self.stride - self.before
        skipped = -(np.minimum(start, 0) // self.step)

        def taps_before(end: int) -> Ints:
            return np.minimum(self.taps, (end - 1 - start) // self.step + 1)

        count = np.maximum(taps_before(self.inputs) - skipped, 0)
        divisor = taps_before(self.inputs + self.after) if self.counts_padding else count
        return Table(start + skipped * self.step, count, skipped, divisor)

    def reach(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        return starts * self.stride - self.before, (
            stops - 1
        ) * self.stride - self.before + self.span

    def transposed(self) -> Windows:
        if self.stride == 1:
            return Sliding(
                self.outputs, self.inputs, self.taps, self.step, 1, self.span - 1 - self.before
            )
        return self.covers()

    def covers(self) -> Covers:
        common = math.gcd(self.stride, self.step)
        taps = -(-self.taps // (self.stride // common))
        return Covers(self.outputs, self.inputs, taps, self.step // common, self)

    def uniform_divisor(self) -> int | None:
        first, last = self.at(np.array([0, self.outputs - 1])).divisor
        return int(first) if self.outputs == 1 or first == last == self.taps else None


def blocks_of(inputs: int, size: int) -> Sliding:
    """Windows side by side, which divide the inputs among them."""
    return Sliding(inputs, inputs // size, size, 1, size)


@dataclass(frozen=True)
class Adaptive(Windows):
    def at(self, outputs: Ints) -> Table:
        first, stop = self.reach(outputs, outputs + 1)
        return Table(first, stop - first, np.zeros_like(first), stop - first)

    def reach(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        return starts * self.inputs // self.outputs, -(-stops * self.inputs // self.outputs)

    def transposed(self) -> Windows:
        return adaptive(self.outputs, self.inputs)


def adaptive(inputs: int, outputs: int) -> Windows:
    if inputs % outputs == 0:
        return blocks_of(inputs, inputs // outputs)
    # A window starts at most `outputs - gcd` parts of `outputs` into an element.
    return Adaptive(
        inputs, outputs, -(-(inputs + outputs - math.gcd(inputs, outputs)) // outputs), 1
    )


@dataclass(frozen=True)
class Covers(Windows):
    """Sliding windows, transposed. `skipped` is the tap that an element is in its first one."""

    of: Sliding

    @property
    def overlap(self) -> int:
        return max(0, min(self.of.span, self.outputs) - self.of.stride)

    @property
    def cycle(self) -> int:
        return self.of.stride

    @property
    def is_usual(self) -> bool:
        return self.of.is_usual

    def at(self, outputs: Ints) -> Table:
        of, common = self.of, self.of.step // self.step
        low, high = self.reach(outputs, outputs + 1)
        low, high = np.maximum(low, 0), np.minimum(high, self.inputs)
        # Window w holds position p if w * stride ≡ p, modulo the dilation.
        position, misfit = np.divmod(outputs + of.before, common)
        residue = position % self.step * pow(of.stride // common, -1, self.step)
        first = low + (residue - low) % self.step
        count = np.where(misfit, 0, np.maximum(-((first - high) // self.step), 0))
        return Table(first, count, (outputs + of.before - first * of.stride) // of.step, count)

    def reach(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        of = self.of
        return (starts + of.before - of.span) // of.stride + 1, (
            stops - 1 + of.before
        ) // of.stride + 1


@dataclass(frozen=True)
class Parts(Windows):
    """Long undilated windows, each cut into parts that different threads can take."""

    of: Windows

    def at(self, outputs: Ints) -> Table:
        window, part = np.divmod(outputs, self.outputs // self.of.outputs)
        table = self.of.at(window)
        skipped = np.where(part * self.taps < table.count, part * self.taps, 0)
        count = np.clip(table.count - part * self.taps, 0, self.taps)
        return Table(table.first + skipped, count, table.skipped + skipped, count)


@dataclass(frozen=True)
class Anywhere(Adaptive):
    """Every output needs every input."""

    def reach(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(starts), np.full_like(stops, self.inputs)


class Tiles(NamedTuple):
    """Ranges of outputs, and the range of real inputs, never empty, that each needs."""

    windows: Windows
    starts: Ints
    sizes: Ints
    input_starts: Ints
    input_sizes: Ints

    @property
    def outputs(self) -> tuple[Ints, Ints]:
        return self.starts, self.sizes

    @property
    def inputs(self) -> tuple[Ints, Ints]:
        return self.input_starts, self.input_sizes

    @classmethod
    def over(cls, windows: Windows, starts: Ints, sizes: Ints) -> Tiles:
        low, high = windows.reach(starts, starts + sizes)
        low = np.clip(low, 0, windows.inputs - 1) if len(starts) > 1 else np.zeros_like(low)
        return cls(windows, starts, sizes, low, np.clip(high, low + 1, windows.inputs) - low)

    @classmethod
    def of_size(cls, windows: Windows, size: int) -> Tiles:
        starts = np.arange(0, windows.outputs, size)
        return cls.over(windows, starts, np.minimum(size, windows.outputs - starts))

    def tabulate(self, is_shared: bool = True) -> tuple[Table, Ints, Ints]:
        """The windows' table, the first input of each entry's tile, and each tile's first entry.

        Away from the ends, like tiles share their entries: a long signal needs no long table.
        """
        windows, owner = self.windows, np.arange(len(self.starts))
        if is_shared and windows.cycle and len(owner) > 3:
            low, high = windows.reach(self.starts, self.starts + self.sizes)
            inner = np.flatnonzero((low >= 0) & (high <= windows.inputs) & (low < high))
            kinds = self.sizes[inner] * windows.cycle + self.starts[inner] % windows.cycle
            _, firsts, kind = np.unique(kinds, return_index=True, return_inverse=True)
            owner[inner] = inner[firsts[kind]]
        sizes = np.where(owner == np.arange(len(owner)), self.sizes, 0)
        entries = np.cumsum(sizes) - sizes
        outputs = np.arange(sizes.sum()) + np.repeat(self.starts - entries, sizes)
        return windows.at(outputs), np.repeat(self.input_starts, sizes), entries[owner]


def merged(outer: Sliding, inner: Sliding) -> Sliding:
    """Two global axes as one."""
    size = outer.inputs * inner.inputs
    return replace(inner, inputs=size, taps=size, stride=size, step=1)
