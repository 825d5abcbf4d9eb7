"""A checked call of a norm, as the planners get it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from primnorm._family.calibration.kernels import ScaleRule
from primnorm._fusion.epilogue import Epilogue, PostOp, Source
from primnorm._norm.kernels.values import Affine
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest, View, views_in
from primnorm._simd.formats import Format


class Residual(NamedTuple):
    addend: View
    total: View


class Gradients(NamedTuple):
    """What a backward pass has besides. Its epilogue's `y` is dx."""

    dy: View
    addend: View | None
    dweight: View | None  # both or neither
    dbias: View | None
    are_statistics_fixed: bool


class Planar(NamedTuple):
    """Says that a group norm's input is (N, C, plane), contiguous in that order."""

    plane: Nest
    x: ArrayInfo
    weight: ArrayInfo | None
    bias: ArrayInfo | None


@dataclass(frozen=True, kw_only=True)
class NormProblem:
    nest: Nest  # the data's axes, in memory order
    kept: Nest  # the axes of the statistics
    members: Nest  # reduced axes along which a per-channel weight varies
    # For groups in a blocked layout: the data's block axes, which `group` and `member` count anew.
    channel_blocks: tuple[str, ...]
    count: Size  # elements behind a statistic
    longest_count: int  # that this plan may meet
    is_per_channel: bool
    is_centered: bool
    arithmetic: Format
    source: Source
    affine: Affine
    given_mean: View | None
    given_var: View | None
    eps: float = 0.0
    mean: View | None = None  # where to store them
    var: View | None = None
    epilogue: Epilogue | None = None
    residual: Residual | None = None
    gradients: Gradients | None = None
    planar: Planar | None = None
    has_positive_scale: bool = True  # of the source, if it has one
    scale_rule: ScaleRule | None = None  # by which to find the epilogue's scales

    @property
    def post_ops(self) -> tuple[PostOp, ...]:
        return self.epilogue.post_ops if self.epilogue else ()

    @property
    def inputs(self) -> list[View]:
        """The large arrays that are read more than once, or ahead of such."""
        if self.gradients:
            return [self.source.x, self.gradients.dy]
        return [self.source.x, self.residual.addend] if self.residual else [self.source.x]

    @property
    def views(self) -> list[View]:
        small = self.given_mean, self.given_var, self.mean, self.var
        more = *(self.residual or ()), *(self.gradients or ())
        return list(views_in((self.source, self.affine, self.epilogue, small, more)))

    @property
    def scale_is_per_statistic(self) -> bool:
        scale = self.source.scale
        return (
            scale is not None
            and self.has_positive_scale
            and not any(scale.varies_along(a) for a in self.nest if a not in self.kept)
        )
