"""The order in which a resize takes its axes."""

from __future__ import annotations

from typing import NamedTuple

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.views import volume
from primnorm._resize.problem import ResizeProblem


class Pass(NamedTuple):
    axes: tuple[str, ...] = ()  # without any it only converts. Only one that picks has several
    is_along: bool = False
    grows: bool = False


def choose_passes(builder: Builder, problem: ResizeProblem, is_mirrored: bool) -> list[Pass]:
    """Axes shrink from the outside in, and grow from the inside out, so rows are few in between.

    With few channels, the first pass always ends in scratch and the last starts there. So pictures
    of all sizes share their kernels.
    """
    channels = volume(problem.inputs, problem.channel_axes)
    is_along = builder.size_class(channels < tuning.FEWEST_RESIZED_CHANNELS)
    axes = tuple(axis for axis in problem.inputs if axis in problem.windows)
    if problem.picks and not is_along:
        return [Pass(axes)]
    shrinking, along, growing = list[Pass](), list[Pass](), list[Pass]()
    for axis in axes:
        windows = problem.windows[axis]
        if axis == problem.row and is_along:
            if is_mirrored or builder.size_class(windows.changes):
                along.append(Pass((axis,), is_along=True))
        elif builder.size_class(windows.outputs > windows.inputs):
            growing.insert(0, Pass((axis,), grows=True))
        elif builder.size_class(windows.changes):
            shrinking.append(Pass((axis,)))
    if not is_along:
        return [*shrinking, *growing] or [Pass()]
    return [*(shrinking or [Pass()]), *along, *(growing or [Pass()])]
