"""Copies of the arrays that lie across the memory order of the input."""

from __future__ import annotations

from collections.abc import Sequence

from primnorm._family.reordering.plan import plan_reorder
from primnorm._family.reordering.problem import moving_bits
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import same


def goes_against(builder: Builder, array: ArrayInfo, order: Sequence[int]) -> bool:
    """Whether walking a large array in this order would take a cache line for each element."""
    if len(array.shape) != len(order) or array.is_empty or any(same(s, 0) for s in array.strides):
        return False
    own, wanted = (
        [a for a in each if not same(array.shape[a], 1)] for each in (array.order, order)
    )
    if own[-1:] == wanted[-1:]:
        return False
    return builder.size_class(array.size >= tuning.SMALLEST_REORDERED)


def copy(builder: Builder, source: ArrayInfo, target: ArrayInfo, name: str) -> None:
    builder.plan.copies.append(f"{name}, between its memory order and the input's")
    sizes = {f"{axis}:": 1 if size == 1 else size for axis, size in enumerate(source.shape)}
    x, y = (array.shaped(list(sizes.values())) for array in (source, target))
    strides = dict(zip(sizes, x.strides, strict=True)), dict(zip(sizes, y.strides, strict=True))
    plan_reorder(builder, moving_bits(x, y, strides, sizes, sizes, permutes=True))


def in_order(builder: Builder, name: str, order: Sequence[int]) -> ArrayInfo:
    """An input, or a copy of it in this order. From then on the plan knows that by its name."""
    if goes_against(builder, array := builder.arrays[name], order):
        builder.arrays[name] = builder.temporary(array, order)
        copy(builder, array, builder.arrays[name], name)
    return builder.arrays[name]


def contiguous(builder: Builder, name: str) -> ArrayInfo:
    """An input, or a copy of it that is C-contiguous."""
    array = builder.arrays[name]
    order = range(len(array.shape))
    if array.is_empty or (array.order == tuple(order) and all(p is None for p in array.pitches)):
        return array
    copy(builder, array, dense := builder.temporary(array, order), name)
    return dense
