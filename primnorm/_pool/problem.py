"""A checked call of a pool, as the planner gets it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from primnorm._fusion.epilogue import Source
from primnorm._plan.stage import Stage
from primnorm._plan.views import View
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.tiling import PoolTile
from primnorm._simd.formats import Format

# From a tile and the source: the stages that compute the tile's elements, and their scratch.
Prologue = Callable[[PoolTile, Source], tuple[list[Stage], View]]


@dataclass(frozen=True, kw_only=True)
class PoolProblem:
    axes: Axes
    arithmetic: Format
    source: Source
    delivery: Delivery
    source_others: tuple[View, ...] = ()  # if the source is the partials of an earlier phase
    prologue: Prologue | None = None
    has_positive_scale: bool = True  # of the source, if it has one
    is_careful: bool = False  # a plan for ordinary data has asked for a retry

    @property
    def elements(self) -> Format:
        """The type that the first pass reads. Codes with a scale are dequantized before it."""
        return self.arithmetic if self.source.scale else self.source.x.stored

    @property
    def has_dense_rows(self) -> bool:
        return self.prologue is not None or self.axes.has_dense_rows(self.source.x)
