"""A stage: one kernel, and the frames with which it covers a loop nest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._planning.nest import RUN, Ints, Nest, View, Walk
from primnorm._planning.target import WORTH_SPECIALIZING
from primnorm._runtime.frame import NEVER_STREAM, STREAM_IF_ALIGNED, Access, KernelSpec, Operand


@dataclass(frozen=True, eq=False)
class Stage:
    spec: KernelSpec
    first_frame: tuple[int, ...]
    limits: tuple[int, ...]  # the largest box
    buffers: tuple[int, ...]
    run_row: tuple[int, ...]
    walks: tuple[tuple[int, Ints], ...]
    details: tuple[int, ...]
    grain: int = 1  # tasks that must stay in one block

    @property
    def tasks(self) -> int:
        return math.prod(count for count, _ in self.walks)

    @property
    def streams(self) -> bool:
        return self.details[0] != NEVER_STREAM


def make_stage(
    kernel: str,
    views: Mapping[str, View],
    nest: Nest,
    levels: Sequence[str | None],
    widths: tuple[int, int],
    period_axis: str | None = None,
    parameters: Mapping[str, int] | None = None,
    stream: bool | None = None,
    work: int = 0,
    **options: Any,
) -> Stage:
    """The kernel covers `levels`; other axes are walked one element at a time.

    `stream` says whether stores to `y` should bypass the cache; None compiles no such stores.
    If the call's `work`, in elements, is large, the kernel drops the loops, strides and tail that
    this nest does not need, which matters when rows are short.
    """
    for axis in nest.sizes:
        if axis not in levels and axis != period_axis:
            assert axis not in nest.tiled, "a kernel's box must cover the tiles"
            nest = nest if nest.is_walked(axis) else nest.cut(axis, 1)
    period = nest.extent(period_axis)
    operands = tuple(
        Operand(
            name,
            view.stored,
            view.loaded or view.stored,
            view.access or access_of(view, levels[-1], period_axis, period),
            view.slack,
            name == "y" and stream is not None,
        )
        for name, view in views.items()
    )
    parameters = parameters or {}
    if work >= 8 * WORTH_SPECIALIZING:
        operands = _with_known_strides(operands, views, levels)
        options["unused_levels"] = tuple(i for i, axis in enumerate(levels[:-1]) if axis is None)
        options.setdefault("is_exact", _is_exact(nest, levels[-1], widths[1]) or None)
    chosen = tuple((name, value) for name, value in options.items() if value not in (None, ()))
    spec = KernelSpec(kernel, len(levels), period, *widths, operands, tuple(parameters), chosen)
    if stream := stream and "y" in views:
        # A line that gets both streaming and plain stores is very slow, so rows must fit.
        group = period * views["y"].stored.size
        row = nest.extent(levels[-1]) * group
        stream = row >= 4096 or row % 16 == widths[0] * group % 16 == 0
    irregular = {walk.axis for walk in nest.walks if walk.sizes is not None}
    sizes = [1 if a is None else 0 if a in irregular else nest.sizes[a] for a in levels]
    strides = (view.stride(axis) for view in views.values() for axis in (*levels, period_axis))
    return Stage(
        spec,
        first_frame=(*sizes, *(view.offset for view in views.values())),
        limits=tuple(map(nest.extent, levels)),
        buffers=tuple(view.buffer for view in views.values()),
        run_row=(*[0] * len(levels), *(int(view.jumps.get(RUN, 0)) for view in views.values())),
        walks=tuple((walk.tiles, _rows(walk, levels, views)) for walk in nest.walks),
        details=(STREAM_IF_ALIGNED if stream else NEVER_STREAM, *parameters.values(), *strides),
    )


def _with_known_strides(
    operands: tuple[Operand, ...], views: Mapping[str, View], levels: Sequence[str | None]
) -> tuple[Operand, ...]:
    strides = [[view.stride(axis) for view in views.values()] for axis in levels[:-1]]
    return tuple(
        operand._replace(
            moves_like=tuple(each.index(each[i]) if each[i] else None for each in strides)
        )
        for i, operand in enumerate(operands)
    )


def _is_exact(nest: Nest, axis: str | None, wide: int) -> bool:
    """Whether every tile of an axis is a multiple of `wide`."""
    walks = (walk for walk in nest.walks if walk.axis == axis)
    tiles = [walk.step if walk.sizes is None else np.gcd.reduce(walk.sizes) for walk in walks]
    return axis is not None and math.gcd(nest.sizes[axis], *tiles) % wide == 0


def access_of(view: View, axis: str | None, period_axis: str | None, period: int) -> Access:
    size = view.stored.size
    between, within = view.stride(axis), view.stride(period_axis)
    if not view.strides or (axis and between == within == 0):
        return "uniform"
    if period > 1 and within != size:
        return "strided"
    if axis is None or between == size * period:
        return "dense"
    return "repeated" if between == 0 else "strided"


def _rows(walk: Walk, levels: Sequence[str | None], views: Mapping[str, View]) -> Ints:
    """What a walk adds to a frame: one row for every step, or a row for each tile."""
    own = -walk.step if walk.sizes is None else walk.sizes
    columns = [own if axis == walk.axis else 0 for axis in levels]
    columns += [view.jump(walk) for view in views.values()]
    if not any(isinstance(column, np.ndarray) for column in columns):
        return np.array(columns, np.int64)
    rows, turns = np.empty((walk.tiles, len(columns)), np.int64), np.arange(walk.tiles)
    for position, column in enumerate(columns):
        rows[:, position] = column if isinstance(column, np.ndarray) else column * turns
    return rows
