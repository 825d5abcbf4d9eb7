"""A checked call of a resize, as the planner gets it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest, volume
from primnorm._resize.windows import Resampling
from primnorm._simd.formats import Format


@dataclass(frozen=True, kw_only=True)
class ResizeProblem:
    """For a backward pass, the source is dy, and the windows are transposed."""

    inputs: Nest  # in the source's memory order
    windows: Mapping[str, Resampling]
    source: Source
    epilogue: Epilogue
    working: Format  # of the values between the passes
    picks: bool  # each result is one input, without a weight
    is_backward: bool
    crossing: str | None  # the result's innermost axis, if it lies across the source's order
    reads_result: bool = False  # so that no element may be computed twice

    @property
    def outputs(self) -> Nest:
        return {
            a: self.windows[a].outputs if a in self.windows else n for a, n in self.inputs.items()
        }

    @property
    def row(self) -> str:
        """The innermost of the axes to resize."""
        return max(self.windows, key=list(self.inputs).index)

    @property
    def outer_axes(self) -> list[str]:
        return (order := list(self.inputs))[: order.index(self.row)]

    @property
    def channel_axes(self) -> list[str]:
        return (order := list(self.inputs))[order.index(self.row) + 1 :]

    @property
    def moved(self) -> Size:
        """Bytes."""
        x, y = self.source.x.stored, self.epilogue.y.stored
        return volume(self.inputs) * x.size + volume(self.outputs) * y.size

    @property
    def work(self) -> Size:
        """The bytes that would be moved in the working type."""
        return (volume(self.inputs) + volume(self.outputs)) * self.working.size

    @property
    def empty_sum(self) -> float:
        """A forward pass keeps a -0.0, and has no empty window."""
        return 0.0 if self.is_backward else -0.0
