"""The operations behind `apply` and `apply_backward`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from primnorm._apply.kernels import ApplyGradient, OperandGradient
from primnorm._apply.same_shape import SameShape
from primnorm._args import scales
from primnorm._args.coerce import as_stored
from primnorm._call.operation import Operation, shared
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator, StoreResult
from primnorm._family.reduction.schedule import Schedule
from primnorm._fusion.arguments import Fusion, check_differentiable, source_of, with_gradients
from primnorm._fusion.elementwise import Apply, Elementwise, NextTile
from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.stage import elementwise_stage
from primnorm._plan.tiles import Loops
from primnorm._plan.views import volume
from primnorm._simd.formats import FLOAT64


def _add_pass(builder: Builder, call: SameShape, kernel: Elementwise, epilogue: Epilogue) -> None:
    target, size = builder.target, call.arithmetic.size
    work = call.moved + volume(call.nest) * tuning.EXP_WORK * long_formulas(epilogue.post_ops)
    tiles = Loops.over_tiles()
    own_tiles = None if tuning.is_tiny(target, work) else tiles
    stage = elementwise_stage(target, kernel, call.nest, size, call.unroll(epilogue), own_tiles)
    builder.add_phase([stage], work, tiles.total)


def _fix_few_channels(builder: Builder, fusion: Fusion) -> None:
    """An operand with a value for each colour says that the last axis is not an input's size."""
    x = builder.arrays.get("x")
    if x is None or len(x.shape) < 2 or x.is_empty:
        return
    last = x.order[-1] - len(x.shape)
    shapes = [builder.arrays[name].shape for name in fusion.operand_names]
    has_channels = any(kind and kind.axis is not None for kind in (fusion.src, fusion.dst)) or any(
        len(shape) >= -last and all(n == 1 for n in (*shape[:last], *shape[last:][1:]))
        for shape in shapes
    )
    if has_channels and (x.shape[last] > 1) & (x.shape[last] <= tuning.MOST_COLOURS):
        shape = list(x.shape)
        shape[last] = int(shape[last])
        builder.arrays["x"] = x.shaped(shape)


@dataclass(eq=False)
class _Forward(Operation):
    fusion: Fusion
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "x", "out", *scales.NAMES

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_stored(value, name) if name == "x" else super().convert(name, value, arrays)

    def build(self, builder: Builder) -> None:
        _fix_few_channels(builder, self.fusion)
        call = SameShape(builder, ["x"], self.fusion, self.dtype)
        source = source_of(call.axes, builder.arrays["x"], call.arithmetic, call.axes.true_size)
        epilogue = call.epilogue(source.x.stored)
        if not call.is_empty:
            kernel = Apply(
                source=replace(source, x=call.data("x")),
                epilogue=epilogue,
                may_repeat=builder.is_out_of_place,
            )
            _add_pass(builder, call, kernel, epilogue)
        builder.finish(call.finish())


@dataclass(eq=False)
class _Backward(Operation):
    fusion: Fusion
    operand_grads: bool
    dtype: Any

    names: ClassVar[tuple[str, ...]] = "dy", "x", "out", *scales.NAMES

    def build(self, builder: Builder) -> None:
        check_differentiable(self.fusion)
        _fix_few_channels(builder, self.fusion)
        call = SameShape(builder, ["x", "dy"], self.fusion, self.dtype, is_backward=True)
        epilogue, gradients, stored = call.epilogue(builder.arrays["x"].format), [], {}
        for name in self.fusion.operand_names if self.operand_grads else ():
            if builder.arrays[name].shape == call.axes.shape:
                gradients.append(builder.allocate(call.axes.shape, call.dtype, call.order))
                stored[name] = gradients[-1].view(call.axes.names)
            else:  # first, since dx may overwrite an input
                gradients.append(self._summed_gradient(builder, call, epilogue, name))
        if not call.is_empty:
            kernel = ApplyGradient(
                dy=call.data("dy"),
                x=call.data("x"),
                post_ops=with_gradients(epilogue, self.fusion, stored).post_ops,
                y=epilogue.y,
                may_repeat=builder.is_out_of_place,
            )
            _add_pass(builder, call, kernel, epilogue)
        builder.finish(call.finish(), *gradients)

    def _summed_gradient(
        self, builder: Builder, call: SameShape, epilogue: Epilogue, name: str
    ) -> ArrayInfo:
        """Over the axes along which the operand is broadcast."""
        shape, names = builder.arrays[name].shape, call.axes.names
        first = len(names) - len(shape)
        order = [axis - first for axis in call.order if axis >= first]
        gradient = builder.allocate(shape, call.dtype, order)
        if call.is_empty:  # a plan without kernels gives zeros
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
        unroll = min(call.unroll(epilogue), tuning.GRADIENT_UNROLL)
        add_fold(schedule, fold, x, cells, lambda f: StoreResult(folded=f, y=y), NextTile(), unroll)
        schedule.close()
        return gradient

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        dx, *gradients = outputs[: 1 + len(self.fusion.operand_names)]
        return (dx, gradients) if self.operand_grads else dx


forward, backward = shared(_Forward), shared(_Backward)
