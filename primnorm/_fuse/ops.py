"""The details of the ops that call a function on whole arrays, or run a kernel over rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from primnorm._call.operation import Operation
from primnorm._fusion.promotion import Dtype


class Called(NamedTuple):
    """One of primnorm's functions, whose arguments are those of its arrays that are not None."""

    operation: Operation
    is_given: tuple[bool, ...]  # for each of its arrays
    # The type in which it computes, if a formula may follow as a post-op.
    arithmetic: Dtype | None
    takes_formula_before: bool
    works_in_place: bool


class HostFunction(NamedTuple):
    function: Callable[..., Any]


class Rows(NamedTuple):
    """Its arguments are x and then the `optional` ones."""

    parameter: float  # a norm's eps, or the scale of a softmax
    optional: tuple[str, ...]  # of "weight", "bias" and "mask"
    arithmetic: Dtype
