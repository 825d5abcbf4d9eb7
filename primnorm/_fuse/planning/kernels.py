"""The kernels of fused formulas. Their loops are the shared elementwise ones and folds."""

from __future__ import annotations

from primnorm._family.reduction.kernels.folds import Fold
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.typed import parsed
from primnorm._simd.control import State
from primnorm._simd.formats import INT32
from primnorm._simd.spans import Span
from primnorm._simd.spec import EXACT, Operand, Record


class Evaluation(Record):
    formula: str
    operands: tuple[Operand, ...]
    positions: tuple[int, ...]  # those of the operands whose addresses are their values

    def results(self, at: Span) -> State:
        inputs = [
            each.addresses(at, INT32) if number in self.positions else each[at]
            for number, each in enumerate(self.operands)
        ]
        return tuple(parsed(self.formula).evaluate(inputs))


class Evaluate(Elementwise):
    """It loads all before it stores any, so a result may take the place of an operand."""

    evaluation: Evaluation
    targets: tuple[Operand, ...]

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # NumPy's bits

    def compute(self, at: Span) -> None:
        for target, result in zip(self.targets, self.evaluation.results(at), strict=True):
            target[at] = result


class FoldedFormulas(Fold):
    evaluation: Evaluation

    def terms(self, at: Span) -> State:
        return self.evaluation.results(at)  # type: ignore[no-any-return]
