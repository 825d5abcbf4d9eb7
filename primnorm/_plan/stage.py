"""A stage: one kernel, and the args with which it covers a tile."""

from __future__ import annotations

import functools
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from primnorm._plan import tuning
from primnorm._plan.sizes import Expression, Size, is_fixed, maximum, same, value_of, where
from primnorm._plan.tiles import Loops, balanced, cut, tile_sizes_for
from primnorm._plan.views import Nest, View, innermost, merged, rebuilt, views_in, volume
from primnorm._runtime.program import ALWAYS
from primnorm._simd.spec import (
    LONGEST_PREFETCH,
    NEVER_STREAM,
    STREAM_IF_ALIGNED,
    Access,
    Kernel,
    KernelSpec,
    Operand,
    OperandSpec,
    Parameter,
    ParameterSpec,
    Record,
    RowShape,
)
from primnorm.dispatch import Target


@dataclass(frozen=True, eq=False)
class Stage:
    spec: KernelSpec
    args: tuple[Size, ...]
    invocations: Size  # of the kernel, for each tile
    views: tuple[View, ...]
    # A thread skips the stage if this is the same as for its last tile. For tables in scratch.
    key: Size = ALWAYS

    def only_if(self, condition: Size) -> Stage:
        return replace(self, invocations=where(condition, self.invocations, 0))


def make_stage(
    kernel: Kernel,
    nest: Nest,
    levels: Sequence[str | None],
    row: RowShape,
    channel_axis: str | None = None,
    invocations: Loops | None = None,
) -> Stage:
    """The kernel covers `levels` and the channels. It is called for each index of other axes."""
    assert len(levels) == kernel.levels
    assert not row.is_long or value_of(nest[levels[-1] or ""]) >= row.unrolled_width
    invocations = invocations or Loops.over_invocations()
    if others := {axis: 1 for axis in nest if axis not in levels and axis != channel_axis}:
        kernel = cut(nest, others, invocations).of(kernel)
    hoisting = None if kernel.hoisting_level is None else levels[kernel.hoisting_level]
    layout = _ArgsLayout(nest, levels, channel_axis, hoisting, row)
    spec = KernelSpec(layout.of_record(kernel), row)
    return Stage(spec, tuple(layout.args), invocations.total, tuple(views_in(kernel)))


@functools.cache
def _field_kinds(record: Any) -> dict[str, Any]:
    """For each field, `Operand` or `Parameter` if it holds those, alone or in a tuple."""

    def kind(hint: Any) -> Any:
        if hint in (Operand, Parameter):
            return hint
        return next(filter(None, map(kind, typing.get_args(hint))), None)

    hints = typing.get_type_hints(record, include_extras=True)
    return {name: kind(hint) for name, hint in hints.items()}


class _ArgsLayout:
    """Gives each operand and parameter of a record its places among the args."""

    def __init__(
        self,
        nest: Nest,
        levels: Sequence[str | None],
        channel: str | None,
        hoisting: str | None,
        row: RowShape,
    ) -> None:
        self.args = [nest[axis] if axis else 1 for axis in levels]
        self._length, self._hoisting = self.args[-1], hoisting
        self._levels, self._channel, self._row = levels, channel, row
        self._stride_places: dict[int, int] = {}

    def of_record(self, record: Record) -> Any:
        kind: Any = type(record)
        kinds, owner = _field_kinds(kind), kind.__name__
        fields = vars(record).items()
        return rebuilt(record, {n: self._of(v, kinds[n], f"{owner}.{n}") for n, v in fields})

    def _of(self, value: Any, kind: Any, name: str) -> Any:
        if value is None:
            return None
        if type(value) is tuple:
            return tuple(self._of(item, kind, name) for item in value)
        if isinstance(value, View) != (kind is Operand):
            raise TypeError(f"{name} must {'' if kind is Operand else 'not '}be a View")
        if kind is Operand:
            return self._of_view(value)
        if kind is Parameter:
            return ParameterSpec(self._add(value))
        if isinstance(value, Expression):
            raise TypeError(f"{name} is compiled in, so it cannot depend on an input's size")
        return self.of_record(value) if isinstance(value, Record) else value

    def _add(self, *words: Size) -> int:
        self.args += words
        return len(self.args) - len(words)

    def _of_view(self, view: View) -> OperandSpec:
        access = view.access or access_of(view, self._levels[-1], self._channel, self._row.channels)
        if view.strides and id(view.strides) not in self._stride_places:
            strides = map(view.stride, (*self._levels, self._channel))
            self._stride_places[id(view.strides)] = self._add(*strides)
        return OperandSpec(
            view.stored,
            view.in_registers,
            access,
            view.slack,
            is_hoisted=self._hoisting is not None and not view.varies_along(self._hoisting),
            address=self._add(view.address),
            strides=self._stride_places.get(id(view.strides)),
            stream_mask=None if view.streams is None else self._add(self._stream_mask(view)),
            prefetch_range=None if view.prefetches is None else self._add(*_prefetch_range(view)),
            step=view.step,
        )

    def _stream_mask(self, view: View) -> Size:
        """A line that gets both streaming and plain stores is very slow, so rows must fit."""
        if same(view.streams, 0):
            return NEVER_STREAM
        pixel = self._row.channels * view.stored.size
        fits = self._length * pixel >= tuning.LONG_STREAMED_ROW
        if self._row.width * pixel % 16 == 0:
            fits |= self._length * pixel % 16 == 0
        return where(fits, where(view.streams, STREAM_IF_ALIGNED, NEVER_STREAM), NEVER_STREAM)


def _prefetch_range(view: View) -> tuple[Size, Size]:
    """Where a prefetch may start, so that it ends within the array. No bytes switch it off.

    A prefetch from a page that was never touched walks the page tables every time, in vain.
    """
    first, end = view.extent
    return first, where(view.prefetches, maximum(end - first - LONGEST_PREFETCH, 0), 0)


def access_of(view: View, axis: str | None, channel_axis: str | None, channels: int) -> Access:
    size = view.stored.size
    between, within = view.stride(axis), view.stride(channel_axis)
    if not view.strides or (axis and same(between, 0) and same(within, 0)):
        return "uniform"
    if channels > 1 and not same(within, size):
        return "spread" if same(within, 0) and same(between, size) else "strided"
    if axis is None or same(between, size * channels):
        return "dense"
    return "repeated" if same(between, 0) else "strided"


def with_known_end(
    row: RowShape, length: Size, longest: int = tuning.LONGEST_KNOWN_ROW
) -> RowShape:
    """Compile for the way a row ends, if a model fixes its length.

    To keep the kernels few, that is only done for the shortest rows and those of whole vectors.
    """
    if not is_fixed(length) or length > longest:
        return row
    if length % row.width:
        return row._replace(length=length) if row.width < length <= tuning.LONGEST_ODD_ROW else row
    if length <= tuning.SHORT_ROW_VECTORS * row.unrolled_width:
        return row._replace(length=length)
    return row._replace(tail=length % row.unrolled_width)


def channel_axis_of(
    target: Target, nest: Nest, views: Sequence[View], size: int, spreads: bool = True
) -> str | None:
    """The innermost axis, if it has so few channels that one vector should span several pixels."""
    if len(nest) < 2:
        return None
    *_, outer, inner = nest
    if not tuning.fits_in_vectors(target, nest[inner], size):
        return None
    accesses = {access_of(view, outer, inner, nest[inner]) for view in views}
    return None if "strided" in accesses or ("spread" in accesses and not spreads) else inner


def elementwise_stage(
    target: Target,
    kernel: Kernel,
    nest: Nest,
    size: int,
    unroll: int | None = None,
    tiles: Loops | None = None,
    is_general: bool = False,
) -> Stage:
    """Cover `nest`, computing with elements of `size` bytes. With `tiles`, first cut it into them.

    A kernel that `is_general` is compiled for no channel count or length.
    """
    views = list(views_in(kernel))
    nest = merged(nest, views)
    channel = None if is_general else channel_axis_of(target, nest, views, size, kernel.spreads)
    channels = nest[channel] if channel else 1
    pixels = {axis: count for axis, count in nest.items() if axis != channel}
    row = tuning.row_shape(target, size, channels, unroll)
    if pixels and not is_general:
        row = with_known_end(row, list(pixels.values())[-1])
    if tiles:
        elements = tuning.tile_bytes(target, volume(nest) * size) // (size * channels)
        sizes = tile_sizes_for(pixels, elements, tuning.ROW_MULTIPLE)
        multiples = dict.fromkeys(pixels, 1) | dict.fromkeys(list(pixels)[-1:], tuning.ROW_MULTIPLE)
        multiples = {axis: n for axis, n in multiples.items() if not is_fixed(sizes[axis])}
        threads = tuning.busy_threads(target, 2 * size * volume(nest))
        tile = cut(nest, balanced(nest, sizes, threads, multiples), tiles)
        kernel, nest = tile.of(kernel), tile.sizes
    return make_stage(kernel, nest, innermost(list(pixels), kernel.levels), row, channel)
