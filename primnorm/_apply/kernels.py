"""The gradients of post-ops on their own. The forward kernel is `Apply`, which others use too."""

from __future__ import annotations

from primnorm._family.reduction.kernels.folds import Fold
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import PostOp, after, gradient_before, operand_gradient, store
from primnorm._simd.control import State
from primnorm._simd.spans import Span
from primnorm._simd.spec import EXACT, Operand, Record


class StepGradients(Record):
    """dx, and the gradients of the operands that are not broadcast."""

    dy: Operand
    x: Operand
    post_ops: tuple[PostOp, ...]
    y: Operand | None  # None if they are not stored


class ApplyGradient(Elementwise):
    gradients: StepGradients

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # it must cut where `Apply` did

    def compute(self, at: Span) -> None:
        p = self.gradients
        store(p.y, at, gradient_before(p.post_ops, at, p.dy[at], p.x[at], stores_operands=True))


class OperandGradient(Fold):
    """The terms of a broadcast operand's gradient. On the way it can store the other gradients."""

    gradients: StepGradients
    step: int
    place: int  # among that step's operands

    @property
    def rows_at_once(self) -> int:
        """In memory order: hardware loses track of three arrays whose rows take turns."""
        return 1

    def terms(self, at: Span) -> State:
        p, stores = self.gradients, self.gradients.y is not None
        # The later steps are gone through once, for both this gradient and dx.
        t, earlier, later = p.x[at], p.post_ops[: self.step + 1], p.post_ops[self.step + 1 :]
        g = gradient_before(later, at, p.dy[at], after(earlier, at, t), stores)
        term = operand_gradient(earlier, at, g, t, self.step, self.place)
        if stores:
            store(p.y, at, gradient_before(earlier, at, g, t, stores_operands=True))
        return (term,)
