"""Arrays over the memory of a caller's tensors, which must outlive them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primnorm._core.coerce import Array
from primnorm._core.plan import Arrays
from primnorm._core.recipe import host_address
from primnorm._runtime import borrowing, jit
from primnorm._runtime.native import OBJECT

Form = tuple[np.dtype[Any], Array]


def form(number: int, dtype: np.dtype[Any], shape: Sequence[int], steps: Sequence[int]) -> Form:
    """Of the array at the address with this number. `steps` are strides in elements."""
    strides = (step * dtype.itemsize for step in steps)
    return dtype, np.array([number, len(shape), *shape, *strides], np.int64)


@functools.cache
def borrower() -> Callable[[tuple[Form | None, ...], tuple[int, ...]], Arrays]:
    """The function from a tuple of forms and one of addresses to the arrays."""
    compiled = jit.jit("borrow", lambda: borrowing.borrow, 3, OBJECT, no_rewrites=True)
    return functools.partial(compiled.call, host_address())
