"""Windows along one axis, as formulas. Sizes may be those of the input, or of a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from primnorm._plan.sizes import Size, ceil_div, clamp, maximum, minimum, same

PaddingMode = Literal["edge", "reflect", "symmetric", "wrap"]


class Bounds(NamedTuple):
    """Window `o` reaches from `(o * rate + start) // denominator` to the same with `stop`."""

    rate: Size
    start: Size
    stop: Size
    denominator: Size = 1

    def starting_at(self, first_input: Size, first_output: Size) -> Bounds:
        """For a tile, which counts from there."""
        shift = first_output * self.rate - first_input * self.denominator
        return self._replace(start=shift + self.start, stop=shift + self.stop)


@dataclass(frozen=True, eq=False)
class Windows:
    inputs: Size
    outputs: Size
    taps: Size  # in the largest window
    dilation: int
    mode: PaddingMode | None = field(default=None, kw_only=True)  # if padding repeats elements

    @property
    def bounds(self) -> Bounds:
        raise NotImplementedError

    def reach(self, start: Size, stop: Size) -> tuple[Size, Size]:
        """The range of inputs, padding included, that a range of outputs needs."""
        rate, low, high, denominator = self.bounds
        return (start * rate + low) // denominator, (stop * rate + (high - rate)) // denominator

    def most_inputs(self, outputs: Size) -> Size:
        """That so many outputs can need."""
        rate, low, high, denominator = self.bounds
        return clamp(ceil_div(outputs * rate + (high - low - rate), denominator), 1, self.inputs)

    @property
    def advance(self) -> Size:
        """New inputs for each output, rounded up."""
        return ceil_div(self.bounds.rate, self.bounds.denominator)

    @property
    def overlap(self) -> int:
        """The outputs' worth of work that two neighbouring tiles both do."""
        return 0

    @property
    def cycle(self) -> int:
        """After how many outputs the windows repeat, away from the ends; 0 for never."""
        return 0

    @property
    def grows(self) -> bool:
        """Whether there are more outputs than inputs, as a rule."""
        return False

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def is_global(self) -> bool:
        return False

    @property
    def is_long(self) -> bool:
        """Whether each window is known to suit vectors along it."""
        return self.is_global

    def transposed(self) -> Windows:
        """For each input, the outputs whose windows hold it."""
        raise NotImplementedError

    def uniform_divisor(self) -> Size | None:
        return None


@dataclass(frozen=True, eq=False)
class Sliding(Windows):
    stride: int = 1
    before: Size = 0
    after: Size = 0
    counts_padding: bool = False
    may_overhang: bool = False  # the padding's end, as with `ceil_mode`

    @property
    def span(self) -> int:
        return int((self.taps - 1) * self.dilation + 1)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.stride, -self.before, self.span - self.before)

    def most_inputs(self, outputs: Size) -> Size:
        reach = outputs * self.stride + (self.span - self.stride)
        if self.mode in ("reflect", "symmetric"):
            reach = maximum(reach, self.before + 1, self.after + 1)
        return minimum(reach, self.inputs)

    def over_padded_input(self) -> Sliding:
        inputs = self.before + self.inputs + self.after
        return Sliding(inputs, self.outputs, self.taps, self.dilation, self.stride)

    @property
    def overlap(self) -> int:
        return max(0, self.span - self.stride) // self.stride

    @property
    def cycle(self) -> int:
        return 1

    @property
    def is_unpadded(self) -> bool:
        return same(self.before, 0) and same(self.after, 0)

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == 1 and self.is_unpadded

    @property
    def are_blocks(self) -> bool:
        """Whether the windows are whole and side by side."""
        return self.is_unpadded and not self.may_overhang and self.span == self.taps == self.stride

    def real_taps(self, output: Size) -> Size:
        """How many of a window's taps are not padding."""
        start = output * self.stride - self.before
        skipped = ceil_div(maximum(-start, 0), self.dilation)
        return minimum(self.taps, ceil_div(self.inputs - start, self.dilation)) - skipped

    def transposed(self) -> Windows:
        if self.stride > 1 or self.is_identity:
            return identity(self.inputs) if self.is_identity else self.covers()
        margin = self.span - 1
        return Sliding(
            self.outputs,
            self.inputs,
            self.taps,
            self.dilation,
            1,
            margin - self.before,
            margin - self.after,
        )

    def covers(self) -> Covers:
        common = math.gcd(self.stride, self.dilation)
        taps = ceil_div(self.taps, self.stride // common)
        return Covers(self.outputs, self.inputs, taps, self.dilation // common, self)

    def blocks(self) -> Sliding:
        """For each block of `stride` inputs from a window's start, the windows that reach it."""
        first, last = self.before // self.stride, (self.before + self.inputs - 1) // self.stride
        earlier, after = (self.span - 1) // self.stride, last + 1 - self.outputs
        return Sliding(self.outputs, last + 1 - first, earlier + 1, 1, 1, earlier - first, after)

    def uniform_divisor(self) -> Size | None:
        is_whole = not self.may_overhang and (self.counts_padding or self.is_unpadded)
        return self.taps if is_whole else None


def identity(size: Size) -> Sliding:
    return Sliding(size, size, 1, 1)


@dataclass(frozen=True, eq=False)
class Adaptive(Windows):
    is_transposed: bool = False
    joins_parts: bool = False

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.inputs, 0, self.inputs + (self.outputs - 1), self.outputs)

    @property
    def grows(self) -> bool:
        return self.is_transposed

    @property
    def is_global(self) -> bool:
        return same(self.outputs, 1)

    @property
    def is_long(self) -> bool:
        return self.is_global or self.joins_parts

    def transposed(self) -> Windows:
        return adaptive(self.outputs, self.inputs, is_transposed=True)

    def uniform_divisor(self) -> Size | None:
        return self.inputs if self.is_global else None


def adaptive(inputs: Size, outputs: Size, is_transposed: bool = False) -> Adaptive:
    taps = ceil_div(inputs, outputs)
    if not same(outputs, 1):  # a window may start within an element
        taps += inputs % outputs != 0
    return Adaptive(inputs, outputs, taps, 1, is_transposed)


@dataclass(frozen=True, eq=False)
class Covers(Windows):
    """Sliding windows, transposed: the windows that hold each element."""

    of: Sliding

    @property
    def bounds(self) -> Bounds:
        of = self.of
        return Bounds(1, of.before + (of.stride - of.span), of.before + of.stride, of.stride)

    @property
    def overlap(self) -> int:
        return max(0, self.of.span - self.of.stride)

    @property
    def cycle(self) -> int:
        return self.of.stride

    @property
    def grows(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Parts(Windows):
    """Long undilated windows, each cut into equal parts that different threads can take.

    A tile has one part.
    """

    of: Windows
    each: Size  # parts of a window

    def window_start(self, part: Size) -> Size:
        window = part // self.each
        return self.of.reach(window, window + 1)[0]

    def reach(self, start: Size, stop: Size) -> tuple[Size, Size]:
        window, part = start // self.each, start % self.each
        first, end = (clamp(side, 0, self.inputs) for side in self.of.reach(window, window + 1))
        count = end - first
        return first + count * part // self.each, first + count * (part + 1) // self.each

    def most_inputs(self, outputs: Size) -> Size:
        return self.taps

    @property
    def advance(self) -> Size:
        return self.taps

    @property
    def is_long(self) -> bool:
        return True


def parts_of(windows: Windows, length: int) -> Parts:
    each = ceil_div(windows.taps, length)
    return Parts(windows.inputs, windows.outputs * each, length, 1, windows, each)


def joining(parts: Parts) -> Adaptive:
    return Adaptive(parts.outputs, parts.of.outputs, parts.each, 1, joins_parts=True)


@dataclass(frozen=True, eq=False)
class Anywhere(Windows):
    """Every output needs every input."""

    @property
    def bounds(self) -> Bounds:
        return Bounds(0, 0, self.inputs)

    @property
    def advance(self) -> Size:
        return 1
