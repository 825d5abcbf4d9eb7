"""Stages for kernels that handle each element on its own, and the epilogue that they share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from primnorm._planning.nest import Nest, View
from primnorm._planning.stage import Stage, access_of, make_stage
from primnorm._planning.target import WORTH_SPECIALIZING, Target

# Post-ops whose formulas are long enough to fill the registers without much unrolling.
_LONG_STEPS = {"elu", "gelu", "gelu_tanh", "softplus", "mish", "sigmoid", "tanh", "exp", "log"}
_LONG_STEPS |= {"silu", "pow"}


def has_long_steps(steps: Collection[str]) -> bool:
    return not _LONG_STEPS.isdisjoint(steps)


class Epilogue(NamedTuple):
    """Post-ops and quantization: the formulas' names, and their operands with those of `dst`."""

    steps: tuple[str, ...] = ()
    views: Mapping[str, View] = {}
    saturate: bool = False

    def unroll(self, target: Target) -> int:
        long_steps = sum(step in _LONG_STEPS for step in self.steps)
        return 1 if long_steps > 2 else min(target.unroll, 2) if long_steps else target.unroll

    @property
    def options(self) -> dict[str, Any]:
        return {"steps": self.steps, "saturate": self.saturate or None}


def period_axis(target: Target, nest: Nest, views: Collection[View], size: int) -> str | None:
    """The innermost axis, if it is short and vectors do better to span it and the next."""
    if len(nest.axes) < 2 or math.prod(nest.sizes.values()) < WORTH_SPECIALIZING:
        return None
    *_, outer, inner = nest.axes
    period = nest.sizes[inner]
    if nest.is_walked(inner) or not target.fits_period(period, size):
        return None
    if nest.extent(outer) < target.widths(size, period)[0]:
        return None
    is_regular = all(access_of(view, outer, inner, period) != "strided" for view in views)
    return inner if is_regular else None


def elementwise_stage(
    target: Target,
    kernel: str,
    views: Mapping[str, View],
    nest: Nest,
    size: int,
    unroll: int | None = None,
    is_block: bool = False,
    with_period: bool = True,
    **options: Any,
) -> Stage:
    """Cover `nest`, computing with elements of `size` bytes. A block is not cut any further."""
    nest = nest.merged(views.values())
    period = period_axis(target, nest, views.values(), size) if with_period else None
    axes = [axis for axis in nest.axes if axis != period]
    widths = target.widths(size, nest.extent(period), unroll)
    if not is_block:
        elements = target.task_bytes(nest.volume() * size) // (size * nest.extent(period))
        nest = nest.cut_to(elements, axes, 64)
    open_axes = [axis for axis in axes if nest.extent(axis) > 1]
    levels = [*nest.pick(open_axes[:-1], 2), open_axes[-1] if open_axes else None]
    return make_stage(kernel, views, nest, levels, widths, period, knows_tail=True, **options)
