"""The gradients of post-ops on their own. The forward kernel is `Apply`, which others use too."""

from __future__ import annotations

from primnorm._family.reduction.kernels.folds import Fold
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import PostOp, gradient_before, operand_gradient, store
from primnorm._simd.control import State
from primnorm._simd.spans import Span
from primnorm._simd.spec import EXACT, Operand


class ApplyGradient(Elementwise):
    """It also stores the gradients of the operands that are not broadcast."""

    dy: Operand
    x: Operand
    post_ops: tuple[PostOp, ...]
    y: Operand

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # it must cut where `Apply` did

    def compute(self, at: Span) -> None:
        dx = gradient_before(self.post_ops, at, self.dy[at], self.x[at], stores_operands=True)
        store(self.y, at, dx)


class OperandGradient(Fold):
    """The terms of a broadcast operand's gradient."""

    dy: Operand
    x: Operand
    post_ops: tuple[PostOp, ...]
    step: int
    place: int  # among that step's operands

    def terms(self, at: Span) -> State:
        g, t = self.dy[at], self.x[at]
        return (operand_gradient(self.post_ops, at, g, t, self.step, self.place),)
