"""A pool's axes in their roles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from primnorm._family.windows import Windows, adaptive, identity
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, maximum, same
from primnorm._plan.views import Nest, View, merged, views_in, volume
from primnorm.dispatch import Target


@dataclass(frozen=True)
class Axes:
    """Slowest first: `planes` are pooled one by one, and a `channel` lies inside the pixels."""

    planes: dict[str, Size]
    windows: Mapping[str, Windows]
    channel: dict[str, Size]  # one axis or none
    channel_step: int | None = None  # if not the usual `channel_tile`

    @classmethod
    def arrange(
        cls,
        nest: Nest,
        windows: Mapping[str, Windows],
        operands: tuple[Any, ...],
    ) -> Axes:
        """From a `nest` in memory order, merged where all views of the `operands` allow."""
        order, views = list(nest), list(views_in(operands))
        spatial = [axis for axis in order if axis in windows]
        long = [
            a for a in spatial if not (same(windows[a].inputs, 1) and same(windows[a].outputs, 1))
        ]
        inside = order[order.index(long[-1]) + 1 :] if long else order
        planes, channels = (
            merged({a: nest[a] for a in order if a not in windows and (a in inside) == side}, views)
            for side in (False, True)
        )
        inner = list(channels.items())
        ordered = {axis: windows[axis] for axis in (*(a for a in spatial if a not in long), *long)}
        return cls({**planes, **dict(inner[:-1])}, ordered, dict(inner[-1:]))

    @property
    def channels(self) -> Size:
        return volume(self.channel)

    @property
    def row(self) -> str:
        return list(self.windows)[-1]

    @property
    def outputs(self) -> dict[str, Size]:
        return {
            **self.planes,
            **{a: each.outputs for a, each in self.windows.items()},
            **self.channel,
        }

    @property
    def inputs(self) -> dict[str, Size]:
        return {
            **self.planes,
            **{a: each.inputs for a, each in self.windows.items()},
            **self.channel,
        }

    @property
    def taps(self) -> Size:
        """Of the largest window."""
        return math.prod(each.taps for each in self.windows.values())

    @property
    def advance(self) -> Size:
        """New inputs for each output."""
        return math.prod(each.advance for each in self.windows.values())

    @property
    def volume(self) -> Size:
        """Elements of the input or the output, whichever has more."""
        return maximum(volume(self.inputs), volume(self.outputs))

    def has_few_channels(self, target: Target, size: int) -> bool:
        """Then vectors run along the rows. `size` is an element's."""
        channels = self.channels
        if same(channels, 1):
            return True
        grows = self.windows[self.row].grows
        most = tuning.MOST_GATHERED_CHANNELS if grows else tuning.MOST_SLIDING_CHANNELS
        return tuning.fits_in_vectors(target, channels, size) and channels <= most

    def has_dense_rows(self, view: View) -> bool:
        size = view.stored.size
        is_pixel_dense = all(same(view.stride(axis), size) for axis in self.channel)
        return is_pixel_dense and same(view.stride(self.row), size * self.channels)

    def with_windows_merged(
        self, inputs: Collection[View], views: Collection[View], units: Nest
    ) -> Axes:
        """Neighbours that are both global, or that both have windows of one element, as one.

        Positions that count in these `units` have to stay right.
        """
        windows = dict(self.windows)
        for outer, inner in itertools.pairwise(self.windows):
            a, b = windows[outer], windows[inner]
            are_global = a.is_global and b.is_global
            if not (are_global or (a.is_identity and b.is_identity)):
                continue
            steps = [view.strides for view in (inputs if are_global else views)]
            if all(same(s.get(outer, 0), s.get(inner, 0) * b.inputs) for s in (*steps, units)):
                size = a.inputs * b.inputs
                windows[inner] = adaptive(size, 1) if are_global else identity(size)
                del windows[outer]
        return replace(self, windows=windows)
