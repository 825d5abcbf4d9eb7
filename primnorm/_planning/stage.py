"""A stage: one kernel, and the frames with which it covers a loop nest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from primnorm._planning.nest import RUN, Ints, Nest, View, Walk
from primnorm._planning.target import WORTH_UNROLLING
from primnorm._runtime.frame import NEVER_STREAM, STREAM_IF_ALIGNED, Access, KernelSpec, Operand

_LONGEST_TAILED = (
    512  # steps; the way that a longer row ends costs too little to compile a kernel for
)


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

    def streaming(self) -> Stage:
        return replace(self, details=(STREAM_IF_ALIGNED, *self.details[1:]))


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
    knows_tail: bool = False,
    **options: Any,
) -> Stage:
    """The kernel covers `levels`; other axes are walked one element at a time.

    `stream` says whether stores to `y` should bypass the cache; None compiles no such stores.
    If the call's `work`, in elements, is large, the kernel drops the loops and strides that this
    nest does not need, which matters when rows are short. With `knows_tail`, it is also compiled
    for the way that the rows end.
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
            view.in_registers,
            view.access or access_of(view, levels[-1], period_axis, period),
            view.slack,
            name == "y" and stream is not None,
        )
        for name, view in views.items()
    )
    parameters, tail = parameters or {}, None
    if work >= WORTH_UNROLLING:
        operands = _with_known_strides(operands, views, levels)
        options["unused_levels"] = tuple(i for i, axis in enumerate(levels[:-1]) if axis is None)
        if knows_tail and levels[-1]:
            tail = _tail(nest, levels[-1], widths[1])
            options["is_short"] = is_short(nest, levels[-1], widths[1]) or None
    chosen = tuple((name, value) for name, value in options.items() if value not in (None, ()))
    spec = KernelSpec(
        kernel, len(levels), period, *widths, tail, operands, tuple(parameters), chosen
    )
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


def is_short(nest: Nest, axis: str, wide: int) -> bool:
    """Whether a row is too short for a loop of wide steps to pay."""
    return nest.sizes[axis] <= 4 * wide and not nest.is_walked(axis)


def _tail(nest: Nest, axis: str, wide: int) -> int | None:
    size, walks = nest.sizes[axis], [walk for walk in nest.walks if walk.axis == axis]
    if is_short(nest, axis, wide):
        return size
    tiles = [walk.step if walk.sizes is None else np.gcd.reduce(walk.sizes) for walk in walks]
    if math.gcd(size, *tiles) % wide == 0:
        return 0
    return size % wide if size <= _LONGEST_TAILED and not walks else None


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
