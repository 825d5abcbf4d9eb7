"""What a pool makes of the values in a window: it picks one, or it sums some term of each."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from primnorm._simd.formats import Format
from primnorm._simd.functions import exp, log, log1p_of_fraction
from primnorm._simd.shuffles import tree
from primnorm._simd.vector import Vector, either_is_nan, maximum, minimum, sqrt, where

_LARGEST_MULTIPLIED_POWER = 16
_SOUND_EXPONENTS = 960  # of two, either way: within float64's, with room for a sum


@dataclass(frozen=True, eq=False, repr=False)
class Reducer:
    """What the kernels read. Make one by `picking` or `summing`: they serve no other kind."""

    name: str  # which tells it from all others, since it keys the kernels
    identity: Callable[[Format], float]  # what changes no result, and so stands for padding
    combine: Callable[[Vector, Vector], Vector]
    prologue: Callable[[Vector], Vector] | None = None  # for each element; it then works in floats
    finalize: Callable[[Vector], Vector] | None = None  # for each result
    # For one that picks an element: whether the first beats the second. Such a pool is exact in
    # every dtype and can tell its argmax. `combine` may then lose a NaN; the kernels see to that.
    beats: Callable[[Vector, Vector], Vector] | None = None
    divides: bool = False  # by the window's size, or by `divisor`
    needs_float64: bool = False
    p: float = 1  # the power that it takes of each element
    skips_nan: bool = False
    # For a variance: what a partial holds. See `kernels.variance`.
    moments: Literal["sums", "pivoted"] | None = None
    least_sound_sum: float = 0  # if it has one, a smaller sum may have lost terms to underflow
    # See `kernels.base.in_order`: 1 sorts the keys of NaNs last, -1 first, and 0 uses no keys.
    nan_order: int = 0

    @property
    def further_sums(self) -> int:
        """The parts of a partial between its value and any count."""
        return {None: 0, "sums": 1, "pivoted": 2}[self.moments]

    def __repr__(self) -> str:
        return self.name


def picking(name: str, is_largest: bool) -> Reducer:
    if is_largest:
        return Reducer(name, _lowest, maximum, beats=operator.gt, nan_order=1)
    return Reducer(name, _highest, minimum, beats=operator.lt, nan_order=-1)


def summing(
    name: str,
    term: Callable[[Vector], Vector] | None = None,
    finalize: Callable[[Vector], Vector] | None = None,
    divides: bool = False,
    needs_float64: bool = False,
) -> Reducer:
    """Padding adds nothing, so the `term` of 0 must be 0."""
    return Reducer(
        name,
        lambda _: 0,
        operator.add,
        term,
        finalize,
        divides=divides,
        needs_float64=needs_float64,
    )


def _lowest(element: Format) -> Any:
    return -math.inf if element.is_float else element.limits[0]


def _highest(element: Format) -> Any:
    return math.inf if element.is_float else element.limits[1]


MAX = picking("MAX", is_largest=True)
MIN = picking("MIN", is_largest=False)
MEAN = summing("MEAN", divides=True)
VARIANCE = replace(summing("VARIANCE"), moments="sums")


@functools.lru_cache
def lp_norm(p: float) -> Reducer:
    """Powers are taken in float64, where those of any float32 are in range up to the sixth."""

    def power(x: Vector) -> Vector:
        if p.is_integer() and p <= _LARGEST_MULTIPLIED_POWER:
            return tree(operator.mul, [abs(x)] * int(p))
        return exp(log(abs(x)) * p)

    def root(total: Vector) -> Vector:
        return total if p == 1 else sqrt(total) if p == 2 else exp(log(total) / p)

    return replace(summing(f"L{p!r}", power, root, needs_float64=p != 1), p=p)


def for_range_of(reducer: Reducer, stored: Format, is_careful: bool) -> Reducer:
    """The reducer itself, unless it takes powers of such values that float64 may not hold."""
    exponents = math.log2(stored.limits[1]), -math.log2(stored.least_positive)
    if reducer.p <= 1 or reducer.p * max(exponents) <= _SOUND_EXPONENTS:
        return reducer
    return _by_ratios(reducer) if is_careful else _showing_underflow(reducer)


@functools.lru_cache
def _showing_underflow(reducer: Reducer) -> Reducer:
    """Only 0 has a power of 0, so a sum tells whether it is sound."""

    def power(x: Vector) -> Vector:
        return reducer.prologue(x) + minimum(abs(x), sys.float_info.min)  # type: ignore[misc, no-any-return]

    least = 2.0**-_SOUND_EXPONENTS
    return replace(reducer, name=f"CHECKED{reducer.name}", prologue=power, least_sound_sum=least)


@functools.lru_cache
def _by_ratios(reducer: Reducer) -> Reducer:
    """It combines two norms as `hypot` does: only their ratio is raised to the power."""

    def combine(left: Vector, right: Vector) -> Vector:
        large, small = maximum(left, right), minimum(left, right)
        ratio = where(small < large, small / large, 1)
        growth = exp(log1p_of_fraction(exp(log(ratio) * reducer.p)) / reducer.p)
        return where(either_is_nan(left, right), math.nan, large * growth)

    name = f"CAREFUL{reducer.name}"
    return replace(reducer, name=name, combine=combine, prologue=abs, finalize=None)


@functools.lru_cache
def pivoted(variance: Reducer) -> Reducer:
    return replace(variance, name=f"CAREFUL{variance.name}", moments="pivoted")


@functools.lru_cache
def skipping_nan(reducer: Reducer) -> Reducer:
    """The kernels take NaN for 0 in a sum. Where an element is picked, NaN loses to all."""
    skipping = replace(reducer, name=f"NAN{reducer.name}", skips_nan=True)
    if not reducer.beats:
        return skipping

    def identity(element: Format) -> float:
        return math.nan if element.is_float else reducer.identity(element)

    def combine(left: Vector, right: Vector) -> Vector:
        picked = reducer.combine(left, right)  # which is `right` if either is NaN
        return where(right != right, left, picked) if right.is_float else picked

    return replace(skipping, identity=identity, combine=combine, nan_order=-reducer.nan_order)
