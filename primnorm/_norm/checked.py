"""Which elements of a norm share statistics, and how its small arrays lie over the axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from primnorm._args.axes import LANE
from primnorm._args.coerce import as_axes
from primnorm._args.results import with_shape
from primnorm._family.checked import CheckedCall
from primnorm._fusion.arguments import NO_FUSION, Fusion
from primnorm._norm.kernels.values import Affine
from primnorm._norm.problem import NormProblem, Planar
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, same
from primnorm._plan.views import View, map_views
from primnorm._simd.formats import FLOAT64, Format

T = TypeVar("T")

_ANY_COUNT = 1 << 62


class NormKind(NamedTuple):
    name: Literal["layer", "rms", "batch", "instance", "group", "moments"]
    axis: Any = None  # for layer and RMS norm, and `moments`
    layout: Any = None
    groups: int = 0

    @property
    def is_per_channel(self) -> bool:
        return self.name in ("batch", "instance", "group")


class NormCall(CheckedCall):
    """A norm's checked call."""

    def __init__(
        self,
        builder: Builder,
        inputs: Sequence[str],
        kind: NormKind,
        fusion: Fusion = NO_FUSION,
        statistics_are: str = "",
    ) -> None:
        """`statistics_are` goes before "mean" and "var" in messages."""
        layout, has_letters = kind.layout, kind.is_per_channel
        super().__init__(builder, inputs, fusion, layout=layout, has_letters=has_letters)
        self.kind, self._statistics_are, axes, x = kind, statistics_are, self.axes, self.x
        if kind.is_per_channel:
            self._arrange_channels()
        else:
            everything = tuple(range(len(x.shape)))
            numbers = as_axes(everything if kind.axis is None else kind.axis, len(x.shape))
            self.parameter_axes = [axes.names[number] for number in sorted(numbers)]
            self.statistic_axes = [a for a in axes.names if a not in self.parameter_axes]
        self._in_memory = [axes.names[number] for number in x.order]
        self._fix_sizes(is_empty=x.is_empty)
        reduced = (a for a in axes.names if a != LANE and a not in self.statistic_axes)
        self.count = math.prod(map(self.size_of, reduced)) // (kind.groups or 1)
        for name in filter(builder.arrays.__contains__, ("weight", "bias")):
            self._check(name, self.parameter_axes)

    def _arrange_channels(self) -> None:
        axes, name, groups = self.axes, self.kind.name, self.kind.groups
        if name == "instance" and not axes.spatial:
            raise ValueError(
                f"x of shape {self.x.shape} has no spatial axes for instance norm to normalize"
                " over; name them with layout=, or use layer_norm"
            )
        batch = ["n"] if "n" in axes.sizes and name != "batch" else []
        self.parameter_axes = ["c"]
        self.statistic_axes = [*batch, "group" if name == "group" else "c"]
        for parameter in (
            ("weight", "bias") if name == "group" else ("weight", "bias", "mean", "var")
        ):
            array = self.builder.arrays.get(parameter)
            if axes.block and array and array.shape:
                axes.true_sizes.state(
                    "c", array.shape[-1], f"{self._label(parameter)} of shape {array.shape}"
                )
        if name == "group" and (groups < 1 or axes.channels % groups):
            raise ValueError(
                f"groups must be a positive divisor of the {axes.channels} channels; got {groups}"
            )

    def _fix_sizes(self, is_empty: bool) -> None:
        """Those that a model fixes, and the innermost ones if they are 1."""
        axes, sizes = self.axes, self.axes.sizes
        if self.kind.name in ("layer", "rms"):
            axes.fix(*self.parameter_axes)
        inwards = [axis for axis in reversed(self._in_memory) if not same(sizes[axis], 1)]
        if is_empty or not inwards:
            return
        is_kept = inwards[0] in self.statistic_axes
        run = list(
            itertools.takewhile(
                lambda a: (a in self.statistic_axes) == is_kept and not is_fixed(sizes[a]), inwards
            )
        )
        if run and self.builder.size_class(math.prod(sizes[axis] for axis in run) == 1):
            sizes.update(dict.fromkeys(run, 1))
        elif self.kind.name == "moments" and is_kept:
            self.fix_colours()

    def size_of(self, dimension: str) -> Size:
        return self.kind.groups if dimension == "group" else self.axes.true_size(dimension)

    def _check(self, name: str, dimensions: list[str]) -> None:
        shape = [self.size_of(dimension) for dimension in dimensions]
        with_shape(self.builder, name, shape, f" for x of shape {self.x.shape}", self._label(name))

    def _label(self, name: str) -> str:
        return self._statistics_are + name if name in ("mean", "var") else name

    def check_given_statistics(self) -> None:
        for name in filter(self.builder.arrays.__contains__, ("mean", "var")):
            self._check(name, self.statistic_axes)

    def is_per_statistic(self, view: View) -> bool:
        """Whether a view of the data has one value for each statistic."""
        lanes = [LANE] if not self.kind.groups else []
        return not any(
            view.varies_along(axis)
            for axis in self._nest
            if axis not in (*self.statistic_axes, *lanes)
        )

    @property
    def _nest(self) -> dict[str, Size]:
        """The data's axes in memory order. Unless blocked, channels are cut into groups."""
        nest: dict[str, Size] = {}
        for axis in self._in_memory:
            if axis == "c" and self.kind.groups and not self.axes.block:
                nest |= {"group": self.kind.groups, "member": self._group_size}
            else:
                nest[axis] = self.axes.sizes[axis]
        return nest

    @property
    def _group_size(self) -> int:
        return self.axes.channels // self.kind.groups

    def _grouped(self, view: View) -> View:
        return view.split("c", "group", "member", self._group_size) if self.kind.groups else view

    def view(self, array: ArrayInfo, loaded: Format | None = None) -> View:
        return self.of_data(array.view(self.axes.names, loaded))

    def of_data(self, operands: T) -> T:
        return operands if self.axes.block else map_views(operands, self._grouped)

    def small(self, array: ArrayInfo | None, axes: list[str], name: str) -> View | None:
        """A view of parameters or statistics."""
        if array is None:
            return None
        if not self.kind.groups:
            return self.axes.place(array, axes, name)
        view = self._grouped(array.view(axes))
        return view.but(strides={axis: step for axis, step in view.strides.items() if axis != "c"})

    def _small_shape(self, axes: list[str]) -> list[Size]:
        """With room for padded channels, which the caller then cuts off."""
        is_padded = not self.kind.groups
        return [self.axes.room if a == "c" and is_padded else self.size_of(a) for a in axes]

    def new_small(self, axes: list[str], stored: Format) -> ArrayInfo:
        return self.builder.allocate(self._small_shape(axes), stored.dtype)

    def new_statistics(self) -> tuple[ArrayInfo | None, ArrayInfo]:
        """Room for the mean and the variance."""
        return None if self.kind.name == "rms" else self._new_statistic(), self._new_statistic()

    def _new_statistic(self) -> ArrayInfo:
        if not self.x.is_empty:
            return self.new_small(self.statistic_axes, FLOAT64)
        shape = self._small_shape(self.statistic_axes)
        return self.builder.filled(shape, FLOAT64.dtype, math.nan, "statistics of no values")

    @property
    def channels_to_keep(self) -> int | None:
        """Of what `new_small` makes, if that has padding."""
        axes = self.axes
        return (
            axes.channels
            if axes.block and not self.kind.groups and axes.channels < axes.room
            else None
        )

    def problem(
        self, arithmetic: Format, uses_given: bool = True, is_forward: bool = False, **fields: Any
    ) -> NormProblem:
        axes, arrays, groups = self.axes, self.builder.arrays, self.kind.groups
        nest = self._nest
        members, blocks, is_per_channel = {}, tuple[str, ...](), self.kind.is_per_channel
        if groups and axes.block:
            members, blocks = {"member": self._group_size}, ("c", LANE)
        elif groups and same(self.count, self._group_size):
            is_per_channel = False  # no pixels: coefficients for each would be as large as x
        elif groups:
            members = {"member": self._group_size}
        lanes = [LANE] if axes.block and not blocks else []
        weight, bias = (
            self.small(arrays.get(name), self.parameter_axes, name) for name in ("weight", "bias")
        )
        mean, var = (
            self.small(arrays.get(n), self.statistic_axes, n) if uses_given else None
            for n in ("mean", "var")
        )
        planar, is_in_order = None, self._in_memory == axes.names and axes.names[:2] == ["n", "c"]
        if is_forward and is_in_order and members and not blocks:
            plane = {axis: nest[axis] for axis in axes.spatial}
            planar = Planar(plane, self.x, arrays.get("weight"), arrays.get("bias"))
        return NormProblem(
            nest=nest,
            kept={
                a: nest[a] if a in nest else self.size_of(a) for a in (*self.statistic_axes, *lanes)
            },
            members=members,
            channel_blocks=blocks,
            count=self.count,
            longest_count=self.count if is_fixed(self.count) else _ANY_COUNT,
            is_per_channel=is_per_channel,
            is_centered=self.kind.name != "rms",
            arithmetic=arithmetic,
            affine=map_views(
                Affine(weight=weight, bias=bias), lambda view: view.but(loaded=arithmetic)
            ),
            given_mean=mean,
            given_var=var,
            planar=planar,
            **fields,
        )
