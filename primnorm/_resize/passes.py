"""The order in which a resize takes its axes."""

from __future__ import annotations

from typing import NamedTuple

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import merged, volume
from primnorm._resize.problem import ResizeProblem


class PixelSteps(NamedTuple):
    """In the source, by elements."""

    pixel: Size
    channel: Size


class ResizePass(NamedTuple):
    axes: tuple[str, ...] = ()  # without any it only converts
    is_along: bool = False
    grows: bool = False
    picture: PixelSteps | None = None  # if it takes the row straight from the source


class Order(NamedTuple):
    """Axes shrink from the outside in, and grow from the inside out, so rows are few in between."""

    has_few_channels: bool  # then the row has a pass of its own kind, `along` it
    shrinking: tuple[ResizePass, ...] = ()
    along: tuple[ResizePass, ...] = ()
    growing: tuple[ResizePass, ...] = ()

    @classmethod
    def of(cls, builder: Builder, problem: ResizeProblem, is_mirrored: bool) -> Order:
        channels = volume(problem.inputs, problem.channel_axes)
        has_few_channels = builder.size_class(channels < tuning.FEWEST_RESIZED_CHANNELS)
        axes = tuple(axis for axis in problem.inputs if axis in problem.windows)
        if problem.picks and not has_few_channels:
            return cls(False, (ResizePass(axes),))
        if has_few_channels and (steps := _picture_steps(builder, problem)):
            grown = [a for a in axes[:-1] if problem.outputs[a] > problem.inputs[a]]
            first = ResizePass(tuple(a for a in axes if a not in grown), picture=steps)
            return cls(True, (first,), (), tuple(ResizePass((a,), grows=True) for a in grown))
        shrinking, along, growing = list[ResizePass](), list[ResizePass](), list[ResizePass]()
        for axis in axes:
            windows = problem.windows[axis]
            if axis == problem.row and has_few_channels:
                if is_mirrored or builder.size_class(windows.changes):
                    along.append(ResizePass((axis,), is_along=True))
            elif builder.size_class(windows.outputs > windows.inputs):
                growing.insert(0, ResizePass((axis,), grows=True))
            elif builder.size_class(windows.changes):
                shrinking.append(ResizePass((axis,)))
        return cls(has_few_channels, tuple(shrinking), tuple(along), tuple(growing))

    @property
    def axes(self) -> list[str]:
        """Those that it resizes."""
        return [axis for each in self.passes for axis in each.axes]

    @property
    def passes(self) -> list[ResizePass]:
        """With few channels, the first pass always ends in scratch and the last starts there.

        So pictures of all sizes share their kernels.
        """
        if not self.has_few_channels:
            return [*self.shrinking, *self.growing] or [ResizePass()]
        return [*(self.shrinking or [ResizePass()]), *self.along, *(self.growing or [ResizePass()])]

    def split(self, row_grows: bool) -> tuple[Order, Order]:
        """What shrinks, and what grows."""
        first = self._replace(growing=(), along=() if row_grows else self.along)
        return first, self._replace(shrinking=(), along=self.along if row_grows else ())


def _picture_steps(builder: Builder, problem: ResizeProblem) -> PixelSteps | None:
    """If windows have few taps at any size, and the source's rows have at most small gaps."""
    x, windows = problem.source.x, problem.windows[problem.row]
    if problem.is_backward or len(problem.windows) > 2 or problem.source.is_computed:
        return None
    channels = merged({axis: problem.inputs[axis] for axis in problem.channel_axes}, [x])
    if (windows.filter.antialias and not problem.picks) or len(channels) > 1:
        return None
    size, fits = x.stored.size, True
    strides = x.stride(problem.row), x.stride(next(iter(channels), None))
    for stride in strides:
        fits &= (stride % size == 0) & (abs(stride) <= tuning.FEWEST_RESIZED_CHANNELS * size)
    return PixelSteps(*(each // size for each in strides)) if builder.size_class(fits) else None
