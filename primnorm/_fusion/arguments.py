"""`post_ops`, `src_quant` and `dst_quant`: from arguments to options, and to operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._core.arrays import ArrayInfo
from primnorm._core.axes import NamedAxes
from primnorm._core.coerce import brief
from primnorm._core.operation import operand_name
from primnorm._core.plan import Builder
from primnorm._core.quant import Quant, QuantKind, unpack
from primnorm._core.sizes import Size
from primnorm._fusion.epilogue import Epilogue, PostOp, Source
from primnorm._fusion.formulas import FORMULAS
from primnorm._fusion.steps import BY_NAME, MOST_STEPS, Step, StepKind
from primnorm._simd.formats import FLOAT64, Format

PostOps = str | Step | Sequence[str | Step]


class Fusion(NamedTuple):
    """What a plan may know of a call's post-ops and quantization."""

    post_ops: tuple[StepKind, ...] = ()
    src: QuantKind | None = None
    dst: QuantKind | None = None

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would turn a scale into 0 or infinity."""
        return any(kind and not kind.fits_float32 for kind in (self.src, self.dst))

    @property
    def operand_names(self) -> list[str]:
        return [operand_name(i) for i in range(sum(each.operands for each in self.post_ops))]


NO_FUSION = Fusion()
_NOTHING = NO_FUSION, ()
_NO_POST_OPS = ()
_new: Any = tuple.__new__  # twice as fast as a named tuple's own constructor


def gather(
    post_ops: PostOps | None, src_quant: Quant | None, dst_quant: Quant | None
) -> tuple[Fusion, tuple[Any, ...]]:
    """The options; and any arrays: those of `scales.NAMES`, then the post-ops' operands."""
    if post_ops is _NO_POST_OPS and src_quant is dst_quant is None:
        return _NOTHING
    kinds: tuple[StepKind, ...] = ()
    arrays: tuple[Any, ...] = ()
    for step in () if post_ops is None else as_steps(post_ops):
        kinds += (step._kind,)
        arrays += step._operands
    src = dst = None
    if arrays or src_quant is not None or dst_quant is not None:
        (src, first), (dst, second) = unpack(src_quant, "src_quant"), unpack(dst_quant, "dst_quant")
        arrays = first + second + arrays
    return _new(Fusion, (kinds, src, dst)), arrays


def as_steps(post_ops: Any) -> Sequence[Step]:
    if not isinstance(post_ops, tuple | list):
        return (_as_step(post_ops),)
    if len(post_ops) > MOST_STEPS:
        raise ValueError(f"post_ops has {len(post_ops)} steps; at most {MOST_STEPS} fit")
    return [_as_step(step) for step in post_ops]


def _as_step(step: Any) -> Step:
    if isinstance(step, Step):
        return step
    if not isinstance(step, str):
        raise TypeError(
            f"post_ops must be steps from primnorm.post or their names; got {brief(step)}"
        )
    if step not in BY_NAME:
        known = ", ".join(BY_NAME)
        raise ValueError(f"post_ops has the name {step!r}; those without arguments are {known}")
    return BY_NAME[step]


def broadcast_operands(builder: Builder, fusion: Fusion, result: ArrayInfo) -> None:
    """Check the operands' shapes. From then on the plan knows each size as 1 or as the result's."""
    names = iter(fusion.operand_names)
    for number, kind in enumerate(fusion.post_ops):
        for name in (next(names) for _ in range(kind.operands)):
            operand = builder.arrays[name]
            pairs = list(zip(operand.shape[::-1], result.shape[::-1], strict=False))
            shape = [1 if own == 1 else size for own, size in pairs][::-1]
            if len(operand.shape) > len(result.shape) or operand.shape != tuple(shape):
                raise ValueError(
                    f"post_ops step {number}, {kind.formula}, has an operand of shape"
                    f" {operand.shape}, which does not broadcast to the result's {result.shape}"
                )
            builder.arrays[name] = operand.shaped(shape)


def _post_op_records(
    builder: Builder, fusion: Fusion, axes: Sequence[str], arithmetic: Format
) -> tuple[PostOp, ...]:
    records, names = [], iter(fusion.operand_names)
    for kind in fusion.post_ops:
        own_types = FORMULAS[kind.formula].own_types
        views = [
            builder.constant(value, FLOAT64 if place in own_types else arithmetic)
            for place, value in enumerate(kind.constants)
        ]
        for place in range(kind.operands):
            operand = builder.arrays[next(names)]
            view = operand.view(
                axes, operand.format.in_registers if place in own_types else arithmetic
            )
            # Whether a size of 1 is a broadcast must not decide if the kernel reads strides.
            views.append(
                view.but(strides=dict.fromkeys(axes, 0) | dict(view.strides))
                if operand.shape
                else view
            )
        records.append(PostOp(formula=kind.formula, operands=tuple(views)))
    return tuple(records)


def source_of(
    axes: NamedAxes, x: ArrayInfo, arithmetic: Format, size_of: Callable[[str], Size]
) -> Source:
    """For a norm or pool. `size_of` gives a dimension's true size."""
    scales = axes.src.views(x.format, arithmetic, size_of, axes.place)
    return Source(
        x=x.view(axes.names),
        scale=scales.scale,
        zero_point=scales.zero_point,
        has_zero_scale=axes.src.has_zero,
    )


def epilogue_of(
    builder: Builder,
    fusion: Fusion,
    axes: NamedAxes,
    y: ArrayInfo,
    arithmetic: Format,
    size_of: Callable[[str], Size],
) -> Epilogue:
    """For a norm or pool, after `broadcast_operands`."""
    scales = axes.dst.views(y.format, arithmetic, size_of, axes.place, prefers_reciprocal=True)
    return Epilogue(
        y=y.view(axes.names, arithmetic),
        post_ops=_post_op_records(builder, fusion, axes.names, arithmetic),
        scale=scales.scale,
        reciprocal=scales.reciprocal,
        zero_point=scales.zero_point,
        has_zero_scale=axes.dst.has_zero,
        saturate=fusion.dst is not None and y.format.is_float,
        is_real=axes.padding_mask(),
    )
