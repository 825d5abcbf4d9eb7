"""What a plan knows of an array, and how it makes new ones."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primnorm._planning.nest import View
from primnorm._runtime.dtypes import Format, format_of, unsigned

Array = NDArray[Any]
Maker = Callable[[Sequence[Any]], Array]  # gets the call's arrays so far
ALIGNED_FROM = 32 << 10  # below this, aligning a result costs more than it saves


class ArrayInfo(NamedTuple):
    """All that a plan may know of an array."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_aligned: bool = False  # it is known to start a cache line

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def format(self) -> Format:
        """For a dtype that can only be moved, the largest unit that it consists of."""
        return format_of(self.dtype) or unsigned(8 * math.gcd(self.dtype.itemsize, 8))

    @property
    def order(self) -> list[int]:
        """The axes from the slowest in memory to the fastest. Those with no say stay in place."""
        movable = [i for i, size in enumerate(self.shape) if size > 1 and self.strides[i]]
        ranked = iter(sorted(movable, key=lambda i: -abs(self.strides[i])))
        return [next(ranked) if i in movable else i for i in range(len(self.shape))]

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and the one after the last, from the array's address."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(
            max(r, 0) for r in reaches
        ) + self.dtype.itemsize

    def view(self, axes: Sequence[str], loaded: Format | None = None) -> View:
        """Broadcast against these axes, by NumPy's rules."""
        named = zip(reversed(axes), reversed(self.shape), reversed(self.strides), strict=False)
        strides = {axis: stride if size > 1 else 0 for axis, size, stride in named}
        return View(self.slot, 0, self.format, strides, loaded)


# The quickest way to an array's address.
_address_of = ctypes.addressof
_first_byte: Any = ctypes.c_char.from_buffer


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool
) -> Maker:
    nbytes, new = math.prod(shape) * dtype.itemsize, np.zeros if zeroed else np.empty

    def aligned(_: Sequence[Any]) -> Array:
        raw = new(nbytes + 64, np.uint8)
        return np.ndarray(shape, dtype, raw, -_address_of(_first_byte(raw)) & 63, strides)

    if nbytes >= ALIGNED_FROM or (nbytes and list(strides) != sorted(strides, reverse=True)):
        return aligned
    return lambda _: new(shape, dtype)
