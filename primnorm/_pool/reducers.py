"""What a pool makes of the values in a window. A new kind of pool is one more record."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primnorm._simd.formats import Format
from primnorm._simd.vector import Vector, maximum


@dataclass(frozen=True, eq=False, repr=False)
class Reducer:
    name: str  # that of its variable in this module
    identity: Callable[[Format], float]  # what changes no result, and so stands for padding
    combine: Callable[[Vector, Vector], Vector]
    prologue: Callable[[Vector], Vector] | None = None  # for each element; it then works in floats
    finalize: Callable[[Vector], Vector] | None = None  # for each result
    # For one that picks an element: whether the first beats the second. Such a pool is exact in
    # every dtype and can tell its argmax. `combine` may then lose a NaN; the kernels see to that.
    beats: Callable[[Vector, Vector], Vector] | None = None
    divides: bool = False  # by the window's size, or by `divisor`
    has_integer_keys: bool = False  # see `kernels.base.in_order`

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        return self.name


def _lowest(element: Format) -> Any:
    return -math.inf if element.is_float else element.limits[0]


MAX = Reducer("MAX", _lowest, maximum, beats=operator.gt, has_integer_keys=True)
MEAN = Reducer("MEAN", lambda _: 0, operator.add, divides=True)
