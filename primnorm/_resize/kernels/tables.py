"""Works out the windows and weights of one tile along one axis.

Positions are integers, which float64 holds exactly, and count from the tile's start. So a weight
is as accurate at the end of a long axis as at its start.
"""

from __future__ import annotations

from primnorm._resize.kernels.filters import Filter
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, update_if
from primnorm._simd.convert import floor_divide
from primnorm._simd.formats import FLOAT64, INT32
from primnorm._simd.shuffles import fold
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import EXACT, Operand, Parameter, Record
from primnorm._simd.vector import (
    Vector,
    any_true,
    clamp,
    constant,
    index,
    iota,
    maximum,
    minimum,
    where,
)


class Weighting(Record):
    """Input `i` is `(i * input_step - o * output_step + shift) / unit` from output `o`'s centre.

    Inputs and outputs are those of the forward pass.
    """

    filter: Filter
    input_step: Parameter
    output_step: Parameter
    shift: Parameter
    unit: Parameter
    first_input: Parameter  # of the whole axis
    last_input: Parameter

    def weight(self, i: Vector, o: Vector) -> Vector:
        distance = (i * self.input_step - o * self.output_step + self.shift) / self.unit
        weight = self.filter.weight(distance)
        if self.filter.antialias or self.filter.method == "nearest":
            return weight
        ends = (i == self.first_input, -1), (i == self.last_input, 1)

        def with_those_beyond(state: State) -> State:
            (total,) = state
            for is_end, side in ends:
                for step in range(1, self.filter.radius + 1):
                    total += where(is_end, self.filter.weight(distance + side * step), 0)
            return (total,)

        return update_if(any_true(ends[0][0] | ends[1][0]), (weight,), with_those_beyond)[0]


class _OverWindows(InlineKernel):
    """Its levels are (blocks of entries, taps, the entries of a block, which are one vector)."""

    levels = 3

    weighting: Weighting
    # As in `windows.Bounds`.
    rate: Parameter
    start: Parameter
    stop: Parameter
    denominator: Parameter
    length: Parameter  # at which windows are cut
    entries: Parameter  # the last block repeats the last of them

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # a weight of 0 must be exactly that

    @property
    def at(self) -> Span:
        return whole(0, self.spec.row.width)

    @property
    def numbers(self) -> Vector:
        """Those of this block's entries."""
        lanes = self.spec.row.width
        return minimum(iota(FLOAT64, lanes) + self.indices[0] * lanes, self.entries - 1)  # type: ignore[no-any-return]

    def window(self, result: Vector) -> tuple[Vector, Vector]:
        """Its start and its end."""
        start, stop = (
            clamp(floor_divide(result * self.rate + side, self.denominator), 0, self.length)
            for side in (self.start, self.stop)
        )
        return start, stop

    def fill_block(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        _fill(self)


def _fill(p: _OverWindows) -> None:
    with loop(p.sizes[0]) as block:
        p[block].fill_block()


class WeightTotals(_OverWindows):
    """For each output of the forward pass, the reciprocal of the sum of its weights."""

    reciprocals: Operand

    def fill_block(self) -> None:
        output = self.numbers
        start, stop = self.window(output)

        def add(tap: Vector, state: State) -> State:
            i = start + tap
            return (state[0] + where(i < stop, self.weighting.weight(i, output), 0),)

        (total,) = carry(0, self.sizes[1], 1, (constant(0, FLOAT64, output.lanes),), add)
        self.reciprocals[self.at] = 1 / total


class Normalization(Record):
    reciprocals: Operand  # from `WeightTotals`, at the tile's first output
    last: Parameter  # the last that may be read


class RowPlaces(Record):
    """For the kernels whose entries are the channels of a row's pixels: where their taps are.

    Channel `c` of pixel `i` is element `origin + i * pixel_step + c * channel_step` of the row.
    """

    channels: Parameter
    origin: Parameter
    pixel_step: Parameter
    channel_step: Parameter
    # For each block, the range of the elements that it takes.
    starts: Operand | None = None
    ends: Operand
    # For each entry: its first tap, within that range. Or with a ring of `slots`, the bytes to the
    # slot of each tap; for a weight of 0, to that after the ring.
    offsets: Operand
    slots: Parameter = None
    slot_bytes: int = 0


class WeightTable(_OverWindows):
    """An entry is an output; or with `places`, one channel of an output."""

    is_transposed: bool  # for the backward pass, whose results are the forward's inputs
    normalization: Normalization | None
    weights: Operand | None
    halvings: Parameter  # of each weight, so that no sum on the way overflows
    first: Operand | None = None
    taps: Operand | None = None
    places: RowPlaces | None = None

    def fill_block(self) -> None:
        row, at, entry = self.places, self.at, self.numbers
        result = entry if row is None else floor_divide(entry, row.channels)
        start, stop = self.window(result)

        def element(source: Vector) -> Vector:
            assert row is not None
            pixel, channel = clamp(source, 0, self.length - 1), entry - result * row.channels
            return pixel * row.pixel_step + (channel * row.channel_step + row.origin)  # type: ignore[no-any-return]

        if row is not None:
            ends = element(start), element(stop - 1)
            row.ends.store_raw(whole(0, 1), (fold(maximum(*ends), 1, maximum) + 1).astype(INT32))
            if row.starts is not None:
                lowest = fold(minimum(*ends), 1, minimum)
                row.starts.store_raw(whole(0, 1), lowest.astype(INT32))
                row.offsets.store_raw(at, (ends[0] - lowest).astype(INT32))
        for column, values in ((self.first, start), (self.taps, stop - start)):
            if column is not None:
                column.store_raw(at, values.astype(column.stored))
        factor = 1 / (index(1) << self.halvings).astype(FLOAT64)
        if not self.is_transposed:
            factor = self._normalized(factor, result)
        with loop(self.sizes[1]) as tap:
            here, source = self[*self.indices, tap], start + tap
            if self.is_transposed:
                weight = self.weighting.weight(result, source) * self._normalized(factor, source)
            else:
                weight = self.weighting.weight(source, result) * factor
            weight = where(source < stop, weight, 0)
            if here.weights is not None:
                here.weights[at] = weight
            if (places := here.places) is not None and places.slots is not None:
                place = element(source)
                slot = place - floor_divide(place, places.slots) * places.slots
                offset = where(weight == 0, places.slots, slot) * places.slot_bytes
                places.offsets.store_raw(at, offset.astype(INT32))

    def _normalized(self, factor: Vector, output: Vector) -> Vector:
        if (totals := self.normalization) is None:
            return factor
        return totals.reciprocals.gather(minimum(output, totals.last).astype(INT32)) * factor  # type: ignore[no-any-return]
