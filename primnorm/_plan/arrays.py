"""What a plan knows of an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from primnorm._plan.sizes import Expression, Level, Size, is_fixed, maximum, minimum, same
from primnorm._plan.views import View
from primnorm._runtime import abi
from primnorm._simd.formats import Format, format_of, unsigned


class _cached_property:
    """That of Python 3.11 takes a lock, which a forked child might find held."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


@dataclass(frozen=True, eq=False)
class ArrayInfo:
    origin: Any  # its number among the call's arrays, or the `Output` that makes it
    address: Size
    shape: tuple[Size, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...]  # the axes from the slowest in memory to the fastest
    # For each axis, its stride; or None, if it steps over just the faster axes.
    pitches: tuple[Size | None, ...]

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def is_empty(self) -> bool:
        return any(same(size, 0) for size in self.shape)

    @property
    def format(self) -> Format:
        """For a dtype that can only be moved, the largest unit that it consists of."""
        return format_of(self.dtype) or unsigned(8 * math.gcd(self.dtype.itemsize, 8))

    @_cached_property
    def strides(self) -> tuple[Size, ...]:
        strides, spanned = list(self.pitches), self.dtype.itemsize
        for axis in reversed(self.order):
            if strides[axis] is None:
                strides[axis] = spanned
            if not same(strides[axis], 0):
                spanned = strides[axis] * self.shape[axis]
        return tuple(strides)

    @_cached_property
    def extent(self) -> tuple[Size, Size]:
        """The address of its first byte, and that after its last."""
        if all(pitch is None for pitch in self.pitches):
            return self.address, self.address + self.nbytes
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(minimum(r, 0) for r in reaches), sum(maximum(r, 0) for r in reaches)
        return self.address + low, self.address + high + self.dtype.itemsize

    def shaped(self, shape: Sequence[Size]) -> ArrayInfo:
        """In terms of sizes that its own are known to equal, so that loops can merge."""
        return replace(self, shape=tuple(shape))

    def view(self, axes: Sequence[str], loaded: Format | None = None) -> View:
        """Its last axes get these last names. It is broadcast along those that are fixed at 1."""
        named = zip(reversed(axes), reversed(self.shape), reversed(self.strides), strict=False)
        strides = {axis: stride for axis, size, stride in named if not same(size, 1)}
        return View(self.address, self.format, strides, loaded, extent=self.extent)


def dense_array(
    origin: Any,
    address: Size,
    shape: Sequence[Size],
    dtype: np.dtype[Any],
    order: Sequence[int] | None = None,
) -> ArrayInfo:
    order = range(len(shape)) if order is None else order
    return ArrayInfo(origin, address, tuple(shape), dtype, tuple(order), (None,) * len(shape))


class Input:
    """One of the call's arrays: the symbols for its address and sizes, and what is fixed."""

    def __init__(self, array: np.ndarray[Any, Any], is_written: bool) -> None:
        self.dtype = array.dtype
        self.flags_mask = abi.C_CONTIGUOUS | (abi.WRITEABLE if is_written else 0)
        self.flags = array.flags.num & self.flags_mask
        self.address = Expression(array.__array_interface__["data"][0], Level.INPUTS)
        self.shape = tuple(Expression(size, Level.INPUTS) if size else 0 for size in array.shape)
        for size in filter(lambda size: not is_fixed(size), self.shape):
            size.is_positive = True  # type: ignore[union-attr]
        self.strides = tuple(Expression(stride, Level.INPUTS) for stride in array.strides)

    def described(self, number: int) -> ArrayInfo:
        """With the guards that its memory order and gaps stay as they are."""
        if self.flags & abi.C_CONTIGUOUS:
            return dense_array(number, self.address, self.shape, self.dtype)
        shape, strides = self.shape, self.strides
        # Broadcast axes have no say, and stay in place.
        moving = [axis for axis, stride in enumerate(strides) if stride != 0]
        ranked = iter(sorted(moving, key=lambda a: (-abs(strides[a]), bool(shape[a] == 1))))
        order = [next(ranked) if axis in moving else axis for axis in range(len(shape))]
        pitches: list[Size | None] = [None] * len(shape)
        spanned = self.dtype.itemsize
        for axis in reversed(order):
            if shape[axis] == 1 or strides[axis] == spanned:
                spanned = spanned * shape[axis]
            elif axis in moving:
                pitches[axis], spanned = strides[axis], strides[axis] * shape[axis]
            else:
                pitches[axis] = 0
        return ArrayInfo(number, self.address, shape, self.dtype, tuple(order), tuple(pitches))
