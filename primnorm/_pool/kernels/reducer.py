"""What the pools' kernels ask of a kind of window.

A *partial* is the result of some of a window's elements so far, such as a sum and a count. Kernels
make a partial of each element, combine partials in any grouping, and finish the window's partial.
A *position* says where in its window an element lies, as an argmax counts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from primnorm._simd.formats import FLOAT32, MASK, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, constant

Partial = tuple[Vector, ...]
Load = Callable[[Pointer], Vector]  # loads the current vector of an operand


def first_pass_only(default: Any = None) -> Any:
    """A field that only the pass which reads the elements gets."""
    return dataclasses.field(default=default, metadata={"for": "first"})


def last_pass_only(default: Any = None) -> Any:
    """A field that only the pass which writes the results gets."""
    return dataclasses.field(default=default, metadata={"for": "last"})


def planner_only(default: Any = None) -> Any:
    """A field for the planner alone."""
    return dataclasses.field(default=default, metadata={"for": "planner"})


class Reducer(Record):
    accumulator: Format = FLOAT32  # the type that elements are loaded as
    position_format: Format | None = None  # if it needs to know where in its window an element is
    is_first: bool = True  # the pass reads elements, and not the partials of an earlier one
    is_last: bool = True  # it finishes its partials
    retry: Operand | None = last_pass_only()  # see `Builder.retry_flag`

    @property
    def formats(self) -> tuple[Format, ...]:
        """Of the parts of a partial."""
        return (self.accumulator,) * len(self.identity)

    @property
    def identity(self) -> tuple[float, ...]:
        """The partial of no elements, which stands for padding."""
        raise NotImplementedError

    def of_element(self, x: Pointer, load: Load) -> Partial:
        return (load(x),)

    def shifted(self, partial: Partial, distance: Any) -> Partial:
        """The same partial, where it lies so many positions from the start of a window."""
        return partial

    def combine(self, left: Partial, right: Partial) -> Partial:
        raise NotImplementedError

    def combine_all(self, partials: Sequence[Partial]) -> Partial:
        return tree(self.combine, partials)

    def hand_on(self, at: Span, partial: Partial) -> Partial:
        """What a pass stores for the next."""
        return partial

    def finish(self, at: Span, partial: Partial) -> Partial:
        """A window's result, and then a value for each further result of the call."""
        return partial[:1]

    # What lets kernels take a shorter path.

    @property
    def is_idempotent(self) -> bool:
        """Whether taking an element twice changes nothing."""
        return False

    @property
    def rounds(self) -> bool:
        """Whether combining rounds, so that its error grows with the length of a chain."""
        return self.accumulator.is_float and not self.is_idempotent

    @property
    def may_lose_nan(self) -> bool:
        """Whether `combine` may lose a NaN. The kind then has a `combine_all` that keeps it."""
        return False

    @property
    def may_subtract(self) -> bool:
        """Whether its partials are sums of integers, which are exact. Then it has `difference`."""
        return False

    def difference(self, gained: Vector, lost: Vector) -> Partial:
        """What is added to a partial where one element takes the place of another."""
        raise NotImplementedError

    # If it has a `retry` flag: for each vector of windows, the last pass takes the `evidence`, asks
    # whether that `is_unsound`, and sets the flag if `confirms_retry` agrees.

    def evidence(self, at: Span, partial: Partial) -> Vector:
        """A value by which `is_unsound` judges a partial. A 0 is always sound."""
        return partial[0]

    def is_unsound(self, registers: list[Vector]) -> Vector:
        """A mask with a lane set if the `evidence` in these registers calls for a careful plan."""
        raise NotImplementedError

    def confirms_retry(self) -> Vector:
        """A second, slower test, such as one of the CPU's overflow flag."""
        return constant(1, MASK)
