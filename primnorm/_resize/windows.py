"""Which inputs each output of a resize takes, as formulas in integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from primnorm._family.windows import Bounds, Windows
from primnorm._plan.sizes import Size, ceil_div, maximum, minimum
from primnorm._resize.kernels.filters import NEAREST, Filter
from primnorm._resize.kernels.tables import Weighting


class Region(NamedTuple):
    """The sizes of a whole axis, and where the arrays of a call start on it."""

    inputs: Size
    outputs: Size
    first_input: Size = 0
    first_output: Size = 0


class Placement(NamedTuple):
    """Input `i` is `(i * input_step - o * output_step + shift) / unit` from output `o`'s centre.

    It is in that output's window if the numerator is from `lowest` to `highest`.
    """

    input_step: Size
    output_step: Size
    shift: Size
    unit: Size
    lowest: Size
    highest: Size

    @classmethod
    def of(cls, region: Region, filter: Filter, align_corners: bool) -> Placement:
        n, m = region.inputs, region.outputs
        if align_corners:  # a step cannot be 0, so a lone input has its outputs just after it
            input_step, output_step = maximum(m - 1 + (n == 1), 1), maximum(n - 1, 1)
            shift = 0
        else:
            input_step, output_step, shift = 2 * m, 2 * n, m - n
        unit = maximum(input_step, output_step) if filter.antialias else input_step
        reach = filter.radius * unit
        ends = (1 - m, m) if filter.method == "nearest" else (1 - reach, reach - 1)
        whole = cls(input_step, output_step, shift, unit, *ends)
        return whole.starting_at(region.first_input, region.first_output)

    def starting_at(self, i: Size, o: Size) -> Placement:
        return self._replace(shift=self.shift + i * self.input_step - o * self.output_step)


@dataclass(frozen=True, eq=False)
class Resampling(Windows):
    """If it `is_transposed`, its inputs are the outputs of the `placement`, and the reverse."""

    filter: Filter
    placement: Placement
    is_transposed: bool

    @property
    def bounds(self) -> Bounds:
        input_step, output_step, shift, _, lowest, highest = self.placement
        if self.is_transposed:
            first, last = shift - highest, shift - lowest
            return Bounds(input_step, first + output_step - 1, last + output_step, output_step)
        first, last = lowest - shift, highest - shift
        return Bounds(output_step, first + input_step - 1, last + input_step, input_step)

    @property
    def changes(self) -> Size:
        """Whether any output is not just the input of its number."""
        placement = self.placement
        return (placement.input_step != placement.output_step) | (self.inputs != self.outputs)

    def most_outputs(self, inputs: Size) -> Size:
        """That need no more than so many inputs; at least 1."""
        rate, low, high, denominator = self.bounds
        return maximum((inputs * denominator - (high - low - rate)) // rate, 1)

    def transposed(self) -> Resampling:
        return resampling(
            self.outputs, self.inputs, self.filter, self.placement, not self.is_transposed
        )

    def weighting(self, first_input: Size, first_output: Size) -> Weighting:
        """For a tile that starts there."""
        i, o = (first_output, first_input) if self.is_transposed else (first_input, first_output)
        input_step, output_step, shift, unit, *_ = self.placement.starting_at(i, o)
        return Weighting(
            filter=self.filter,
            input_step=input_step,
            output_step=output_step,
            shift=shift,
            unit=unit,
            first_input=-i,
            last_input=(self.outputs if self.is_transposed else self.inputs) - 1 - i,
        )


def resampling(
    inputs: Size, outputs: Size, filter: Filter, placement: Placement, is_transposed: bool = False
) -> Resampling:
    step = placement.output_step if is_transposed else placement.input_step
    taps: Size = minimum(ceil_div(placement.highest - placement.lowest + 1, step), inputs)
    return Resampling(inputs, outputs, taps, 1, filter, placement, is_transposed)


def unchanged(size: Size) -> Resampling:
    return resampling(size, size, NEAREST, Placement.of(Region(size, size), NEAREST, False))
