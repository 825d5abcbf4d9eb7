"""The operations behind `apply` and `apply_backward`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from primnorm._apply.kernels import ApplyGradient, OperandGradient, StepGradients
from primnorm._args import scales
from primnorm._args.coerce import as_stored
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator, StoreResults
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.arguments import Fusion, check_differentiable, with_gradients
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import long_formulas
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.views import View
from primnorm._simd.formats import FLOAT64
from primnorm._simd.prefetch import Lookahead


@dataclass(eq=False)
class ApplyForward(Operation):
    fusion: Fusion
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "x", "out", *scales.NAMES

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_stored(value, name) if name == "x" else super().convert(name, value, arrays)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["x"], self.fusion)
        call.fix_colours()
        call.make_result(self.dtype, in_place=True)
        source = replace(call.source(), x=call.data("x")).unrounded()
        epilogue = call.epilogue(picks=True)
        if call.needs_kernels:
            call.add_pass(Apply(source=source, epilogue=epilogue), epilogue)
        call.finish()


@dataclass(eq=False)
class _Backward(Operation):
    fusion: Fusion
    operand_grads: bool
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "dy", "x", "out", *scales.NAMES

    def build(self, builder: Builder) -> None:
        check_differentiable(self.fusion)
        call = CheckedCall(builder, ["x", "dy"], self.fusion)
        call.fix_colours()
        call.make_gradient(self.dtype)
        names = self.fusion.differentiated if self.operand_grads else ()
        results = {name: self._new_gradient(call, name) for name in names}
        if call.needs_kernels:  # a plan without kernels gives zeros
            views = {name: array.view(call.axes.names) for name, array in results.items()}
            self._add_passes(call, views)
        call.finish(*results.values())

    def _new_gradient(self, call: CheckedCall, name: str) -> ArrayInfo:
        shape = call.builder.arrays[name].shape
        first = len(call.axes.names) - len(shape)
        order = [axis - first for axis in call.order if axis >= first]
        return call.builder.allocate(shape, call.dtype, order)

    def _add_passes(self, call: CheckedCall, targets: dict[str, View]) -> None:
        """One for each broadcast operand. Only the last stores dx, which may overwrite an input."""
        epilogue, arrays = call.epilogue(picks=True), call.builder.arrays
        stored = {name: y for name, y in targets.items() if arrays[name].shape == call.axes.shape}
        summed = [name for name in targets if name not in stored]
        reading = StepGradients(
            dy=call.data("dy"), x=call.data("x"), post_ops=epilogue.post_ops, y=None
        )
        post_ops = with_gradients(epilogue, self.fusion, stored).post_ops
        storing = replace(reading, post_ops=post_ops, y=epilogue.y)
        if not summed:
            call.add_pass(ApplyGradient(gradients=storing), epilogue)
        for name in summed:
            self._add_sum(call, storing if name == summed[-1] else reading, name, targets[name])

    def _add_sum(self, call: CheckedCall, gradients: StepGradients, name: str, y: View) -> None:
        """Over the axes along which the operand is broadcast."""
        builder, x, (step, place) = call.builder, gradients.x, self.fusion.operand_places[name]
        cells = {axis: size for axis, size in call.nest.items() if y.varies_along(axis)}
        fold = OperandGradient(
            accumulators=(Accumulator("sum", FLOAT64),), gradients=gradients, step=step, place=place
        )
        schedule = Schedule(builder, call.nest, cells, 2 * x.stored.size)
        unroll = tuning.unroll_with(builder.target, long_formulas(gradients.post_ops))
        unroll = min(unroll, tuning.GRADIENT_UNROLL)
        add_fold(
            schedule, fold, x, cells, partial(StoreResults, results_to=(y,)), Lookahead(), unroll
        )
        schedule.close()

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, *gradients = outputs[: 1 + len(self.fusion.differentiated)]
        return (dx, gradients) if self.operand_grads else dx


forward, backward = shared(ApplyForward), shared(_Backward)
