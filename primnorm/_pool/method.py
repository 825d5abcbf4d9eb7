"""What the passes of a pool compute, what each hands to the next, and how the last one ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from primnorm._family.windows import Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.problem import Numbering
from primnorm._pool.reducers import Reducer
from primnorm._simd.formats import FLOAT32, INT16, INT32, UINT16, Format


@dataclass(frozen=True)
class Method:
    """What the passes compute."""

    reducer: Reducer
    accumulator: Format
    numbering: Numbering | None = None
    counts: bool = False  # as in `PoolKernel`
    # For the first pass, as in `PoolKernel`.
    has_prologue: bool = True
    prescale: Size = None
    key_nans: int | None = None

    @property
    def formats(self) -> tuple[Format, ...]:
        """Of the parts of a partial."""
        if self.numbering:
            return self.accumulator, self.numbering.format
        return (self.accumulator,) * (1 + self.reducer.further_sums + self.counts)

    @property
    def may_subtract(self) -> bool:
        """Whether it sums exactly, and in a type that is quick to."""
        return not self.reducer.beats and self.accumulator in (INT16, UINT16, INT32)

    @property
    def needs_short_chains(self) -> bool:
        """Whether a long chain of its additions would lose too much."""
        is_variance = self.reducer.moments and self.accumulator.is_float
        return bool(is_variance) or (not self.reducer.beats and self.accumulator == FLOAT32)

    def partials(self, new: Callable[[Format], View]) -> Partials:
        """In new memory."""
        values, *others = map(new, self.formats)
        return Partials(values, others[0]) if self.numbering else Partials(values, sums=(*others,))


@dataclass(frozen=True)
class Ending:
    """What the last pass does beyond pooling. The delivery has no tables yet."""

    delivery: Delivery
    divided_by: Mapping[str, Windows] = field(default_factory=dict)  # whose sizes vary
    counted: Mapping[str, Windows] = field(
        default_factory=dict
    )  # for a zero point's share of a sum


@dataclass(frozen=True)
class Partials:
    """The input of a pass."""

    values: View
    argmax: View | None = None
    scaling: Source | None = None  # of `values`, if each tile has to be dequantized first
    sums: tuple[View, ...] = ()  # the further parts, if there is no argmax

    @property
    def delivery(self) -> Delivery:
        """For the pass that writes them."""
        return Delivery(epilogue=Epilogue(y=self.values), argmax=self.argmax, sums=self.sums)
