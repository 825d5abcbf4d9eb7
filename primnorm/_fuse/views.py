"""Views on a tape: their types, how NumPy makes them, and which elements they show."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from primnorm._fusion.array_types import ArrayType, Shape, array_type
from primnorm._fusion.tracing import Op, Role, Unfused, remembered


class Source(NamedTuple):
    """The index along one axis of a view's operand: `start + step * index[axis]`."""

    start: int
    step: int = 0
    axis: int | None = None


class ViewRule(NamedTuple):
    """A view op's detail."""

    of_array: Callable[[Any], Any]
    sources: tuple[Source, ...] | None  # None for a reshape
    offset: int = 0  # in bytes


# What makes a view op, and all its arguments but the type of the array.
Viewing = tuple[Callable[[Any, ArrayType], Op], Any]


def _selection(
    name: str, of_array: Any, sources: list[Source], shape: Shape, kind: ArrayType
) -> Op:
    strides, offset = [0] * len(shape), 0
    for source, stride in zip(sources, kind.strides, strict=True):
        offset += source.start * stride
        if source.axis is not None:
            strides[source.axis] = source.step * stride
    rule = ViewRule(of_array, tuple(sources), offset)
    return Op(Role.VIEW, name, array_type(kind.dtype, shape, tuple(strides)), rule)


@remembered
def indexing(key: tuple[int | range | None, ...], kind: ArrayType) -> Op:
    """The `key` has an entry for each axis, and None for each new one."""
    sources, shape, plain = [], list[int](), list[Any]()
    for entry in key:
        if isinstance(entry, range):
            sources.append(Source(entry.start, entry.step, len(shape)))
            stop = None if entry.stop < 0 else entry.stop
            plain.append(slice(entry.start, stop, entry.step) if entry else slice(0))
        else:
            sources += [] if entry is None else [Source(entry)]
            plain.append(entry)
        if not isinstance(entry, int):
            shape.append(1 if entry is None else len(entry))
    return _selection("slice", operator.itemgetter((*plain, ...)), sources, tuple(shape), kind)


@remembered
def transposing(axes: tuple[int, ...], kind: ArrayType) -> Op:
    sources = [Source(0, 1, axes.index(axis)) for axis in range(len(axes))]
    shape = tuple(kind.shape[axis] for axis in axes)
    return _selection("transpose", operator.methodcaller("transpose", axes), sources, shape, kind)


@remembered
def reshaping(shape: Shape, kind: ArrayType) -> Op:
    if (strides := _reshaped_strides(kind, shape)) is None:
        raise Unfused("a reshape that copies")
    rule = ViewRule(operator.methodcaller("reshape", shape), None)
    return Op(Role.VIEW, "reshape", array_type(kind.dtype, shape, strides), rule)


def _reshaped_strides(kind: ArrayType, shape: Shape) -> Shape | None:
    """None if some new axis would span two old ones that do not follow each other in memory."""
    old = [(n, stride) for n, stride in zip(kind.shape, kind.strides, strict=True) if n != 1]
    strides, left, step = [], 1, 0  # elements that the run in memory has beyond those taken
    for size in reversed(shape):
        while left % size:
            count, stride = old.pop()
            if left > 1 and stride != step * left:
                return None
            step, left = stride if left == 1 else step, left * count
        strides.append(step)
        step, left = step * size, left // size
    return tuple(reversed(strides))


def can_reshape(kind: ArrayType, shape: Shape) -> bool:
    return _reshaped_strides(kind, shape) is not None


def basic_key(key: Any, shape: Shape) -> tuple[int | range | None, ...]:
    """For `indexing`, from what stands between brackets."""
    entries = key if type(key) is tuple else (key,)
    spanned = len(shape) - sum(each is not None and each is not ... for each in entries)
    ellipses = sum(each is ... for each in entries)
    if spanned < 0 or ellipses > 1:
        raise IndexError
    sizes, parsed = iter(shape), list[Any]()
    for entry in entries if ellipses else (*entries, ...):
        if entry is ...:
            parsed += [range(next(sizes)) for _ in range(spanned)]
        elif entry is None:
            parsed.append(None)
        elif type(entry) is slice or type(entry) is int or issubclass(type(entry), np.integer):
            parsed.append(range(next(sizes))[entry])
        else:
            raise Unfused("an index that is an array or a list")
    if not ellipses and all(type(each) is int for each in parsed):
        raise Unfused("an index of one element")
    return tuple(parsed)


def overlaps_itself(kind: ArrayType) -> bool:
    """Or has axes that interleave."""
    reach = kind.dtype.itemsize
    for stride, size in sorted(zip(map(abs, kind.strides), kind.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
