"""The operations behind `apply` and `apply_backward`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from primnorm._apply.kernels import ApplyGradient, OperandGradient
from primnorm._args import scales
from primnorm._args.coerce import as_stored
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator, StoreResult
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.arguments import Fusion, check_differentiable, with_gradients
from primnorm._fusion.elementwise import Apply, NextTile
from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._simd.formats import FLOAT64


@dataclass(eq=False)
class _Forward(Operation):
    fusion: Fusion
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "x", "out", *scales.NAMES

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_stored(value, name) if name == "x" else super().convert(name, value, arrays)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["x"], self.fusion)
        call.fix_colours()
        call.make_result(self.dtype, in_place=True)
        source, epilogue = replace(call.source(), x=call.data("x")), call.epilogue(picks=True)
        if not call.y.is_empty:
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
        epilogue, gradients, stored = call.epilogue(picks=True), [], {}
        for name in self.fusion.operand_names if self.operand_grads else ():
            if builder.arrays[name].shape == call.axes.shape:
                gradients.append(builder.allocate(call.axes.shape, call.dtype, call.order))
                stored[name] = gradients[-1].view(call.axes.names)
            else:  # first, since dx may overwrite an input
                gradients.append(self._summed_gradient(builder, call, epilogue, name))
        if not call.y.is_empty:
            kernel = ApplyGradient(
                dy=call.data("dy"),
                x=call.data("x"),
                post_ops=with_gradients(epilogue, self.fusion, stored).post_ops,
                y=epilogue.y,
            )
            call.add_pass(kernel, epilogue)
        call.finish(*gradients)

    def _summed_gradient(
        self, builder: Builder, call: CheckedCall, epilogue: Epilogue, name: str
    ) -> ArrayInfo:
        """Over the axes along which the operand is broadcast."""
        shape, names = builder.arrays[name].shape, call.axes.names
        first = len(names) - len(shape)
        order = [axis - first for axis in call.order if axis >= first]
        gradient = builder.allocate(shape, call.dtype, order)
        if call.y.is_empty:  # a plan without kernels gives zeros
            return gradient
        y, x, (step, place) = gradient.view(names), call.data("x"), self.fusion.operand_places[name]
        cells = {axis: size for axis, size in call.nest.items() if y.varies_along(axis)}
        fold = OperandGradient(
            accumulators=(Accumulator("sum", FLOAT64),),
            dy=call.data("dy"),
            x=x,
            post_ops=epilogue.post_ops,
            step=step,
            place=place,
        )
        builder.reuse_scratch()
        schedule = Schedule(builder, call.nest, cells, 2 * x.stored.size)
        unroll = tuning.unroll_with(builder.target, long_formulas(epilogue.post_ops))
        unroll = min(unroll, tuning.GRADIENT_UNROLL)
        add_fold(schedule, fold, x, cells, lambda f: StoreResult(folded=f, y=y), NextTile(), unroll)
        schedule.close()
        return gradient

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, *gradients = outputs[: 1 + len(self.fusion.operand_names)]
        return (dx, gradients) if self.operand_grads else dx


forward, backward = shared(_Forward), shared(_Backward)
