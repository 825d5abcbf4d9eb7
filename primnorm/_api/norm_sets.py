"""Which elements of a norm share statistics, and how its small arrays lie over the axes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._api.axes import LANE, NamedAxes
from primnorm._api.extras import Extras
from primnorm._api.results import check_shape
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.nest import View
from primnorm._planning.norm import Norm
from primnorm._planning.plan import Builder
from primnorm._planning.reduction import LONGEST_SUM
from primnorm._planning.target import WORTH_UNROLLING
from primnorm._runtime.dtypes import FLOAT64, Format
from primnorm._values.coerce import as_axes

_TINY_PLANE = 64  # elements, for which tables of their own would be too much work


class Kind(NamedTuple):
    name: str  # layer, rms, batch, instance, group or moments
    where: Any  # the axes, or the layout
    groups: int = 0


class Sets:
    """Which elements share statistics, and how parameters and statistics lie over the axes."""

    def __init__(self, builder: Builder, x: ArrayInfo, kind: Kind, extras: Extras) -> None:
        self.builder, self.kind = builder, kind
        self.is_by_channel = kind.name in ("batch", "instance", "group")
        layout = kind.where if self.is_by_channel else None
        self.axes = axes = NamedAxes(builder, x.shape, extras, layout, self.is_by_channel)
        if self.is_by_channel:
            self._arrange_channels()
        else:
            everything = tuple(range(len(x.shape)))
            numbers = as_axes(everything if kind.where is None else kind.where, len(x.shape))
            self.parameter_axes = [axes.names[number] for number in sorted(numbers)]
            self.statistic_axes = [a for a in axes.names if a not in self.parameter_axes]
        self.true = {"c": 1, **axes.true_sizes.settle(), "group": kind.groups}
        self.parameter_shape = tuple(self.true[axis] for axis in self.parameter_axes)
        self.statistic_shape = tuple(self.true[axis] for axis in self.statistic_axes)
        reduced = (a for a in axes.names if a != LANE and a not in self.statistic_axes)
        self.count = math.prod(self.true[axis] for axis in reduced) // (kind.groups or 1)
        for name in ("weight", "bias"):
            if array := builder.arrays.get(name):
                check_shape(array, name, self.parameter_shape, f" for x of shape {x.shape}")
        for name in ("mean", "var"):
            if array := builder.arrays.get(name):
                check_shape(array, name, self.statistic_shape, f" for x of shape {x.shape}")

    def _arrange_channels(self) -> None:
        axes, (name, _, groups) = self.axes, self.kind
        batch = ["n"] if "n" in axes.sizes and name != "batch" else []
        self.parameter_axes, self.statistic_axes = (
            ["c"],
            [*batch, "group" if name == "group" else "c"],
        )
        for parameter in ("weight", "bias", *(("mean", "var") if name != "group" else ())):
            array = self.builder.arrays.get(parameter)
            if axes.block and array and array.shape:
                source = f"{parameter} of shape {array.shape}"
                axes.true_sizes.state("c", array.shape[-1], source)
        if name == "group" and (groups < 1 or axes.channels % groups):
            raise ValueError(
                f"groups must be a positive divisor of the {axes.channels} channels; got {groups}"
            )

    @property
    def _group_size(self) -> int:
        return self.axes.channels // self.kind.groups

    def _grouped(self, view: View) -> View:
        return view.split("c", "group", "member", self._group_size) if self.kind.groups else view

    def data(self, array: ArrayInfo, loaded: Format | None = None) -> View:
        return self.of_data(array.view(self.axes.names, loaded))

    def of_data(self, view: View) -> View:
        return view if self.axes.block else self._grouped(view)

    def small(self, array: ArrayInfo, axes: list[str], name: str) -> View:
        """A view of parameters or statistics."""
        if not self.kind.groups:
            return self.axes.place(array, axes, name)
        view = self._grouped(array.view(axes))
        return view.but(strides={axis: step for axis, step in view.strides.items() if axis != "c"})

    def new_small(self, axes: list[str], stored: Format, zeroed: bool) -> ArrayInfo:
        """With room for padded channels, which the caller then cuts off."""
        sizes = self.true if self.kind.groups else {**self.true, "c": self.axes.room}
        return self.builder.allocate([sizes[axis] for axis in axes], stored.dtype, zeroed=zeroed)

    @property
    def facts(self) -> dict[str, Any]:
        is_padded = self.axes.block and not self.kind.groups and self.true["c"] < self.axes.room
        return {"count": self.count, "channels": self.true["c"] if is_padded else None}

    def given(self, arithmetic: Format) -> dict[str, View]:
        arrays, views = self.builder.arrays, dict[str, View]()
        for name in ("weight", "bias"):
            if name in arrays:
                views[name] = self.small(arrays[name], self.parameter_axes, name).but(
                    loaded=arithmetic
                )
        for name in ("mean", "var"):
            if name in arrays:
                views[f"given_{name}"] = self.small(arrays[name], self.statistic_axes, name)
        return views

    def norm(self, arithmetic: Format, views: dict[str, View], **more: Any) -> Norm:
        sizes, members, blocks = dict(self.axes.sizes), {}, tuple[str, ...]()
        per_channel = self.is_by_channel
        if self.kind.groups:
            members = {"member": self._group_size}
            if self.axes.block:
                blocks = "c", LANE
            else:
                sizes.pop("c", None)
                sizes |= {"group": self.kind.groups, **members}
                if self.count == self._group_size:  # no pixels: tables would be as large as x
                    per_channel, members = False, {}
        lanes = [LANE] if self.axes.block and not blocks else []
        kept = {a: sizes.get(a, self.true.get(a, 1)) for a in (*self.statistic_axes, *lanes)}
        centered = self.kind.name != "rms"
        return Norm(
            sizes,
            kept,
            members,
            self.count,
            arithmetic,
            views,
            per_channel,
            centered,
            channel_blocks=blocks,
            **more,
        )

    def as_rows(self, norm: Norm, x: ArrayInfo) -> Norm:
        """Group norm of tiny planes as a layer norm, whose weight and bias repeat over each plane.

        Not with post-ops, for which a backward pass has to round as the forward did.
        """
        plane = tuple(self.axes.sizes[axis] for axis in self.axes.spatial)
        shape, is_plain = (self.axes.channels, *plane), not (norm.epilogue.steps or self.axes.block)
        is_planar = self.axes.names[:2] == ["n", "c"] and x.order == sorted(x.order)
        is_tiny = math.prod(plane) <= _TINY_PLANE and math.prod(shape) <= min(
            LONGEST_SUM, x.size // 8
        )
        if not (norm.members and is_plain and is_planar and is_tiny and x.size >= WORTH_UNROLLING):
            return norm
        views = dict(norm.views)
        for name in filter(views.__contains__, ("weight", "bias")):
            repeated = self.builder.derive(
                self.builder.arrays[name],
                lambda values: values.repeat(math.prod(plane)),
                shape,
                norm.arithmetic.dtype,
                f"{name}, repeated over each plane",
            )
            views[name] = self.data(repeated)
        return replace(norm, views=views, members={}, per_channel=False)

    def statistics(self, views: dict[str, View], is_empty: bool) -> list[ArrayInfo | None]:
        """Make room for computed statistics."""
        results: list[ArrayInfo | None] = [None] if self.kind.name == "rms" else []
        for name in ("mean", "var")[len(results) :]:
            results.append(array := self.new_small(self.statistic_axes, FLOAT64, is_empty))
            views[name] = self.small(array, self.statistic_axes, name)
        return results
