"""`post_ops`, `src_quant` and `dst_quant`: from arguments to options, and to operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._args.coerce import brief
from primnorm._args.quant import Quant, QuantKind, unpack
from primnorm._call.operation import operand_name
from primnorm._fusion import exact
from primnorm._fusion.custom import PREFIX, custom_of
from primnorm._fusion.custom_tracing import UntraceableError, traced_step
from primnorm._fusion.epilogue import Epilogue, PostOp
from primnorm._fusion.formulas import FORMULAS, ROUNDINGS, WEAK
from primnorm._fusion.steps import BY_NAME, MOST_STEPS, Step, StepKind
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm._simd.formats import FLOAT64, FORMATS, INT64, UINT64, Format

_AnyStep = str | Step | Callable[[Any], Any]
PostOps = _AnyStep | Sequence[_AnyStep]


class Before(NamedTuple):
    """A formula that gives the input's values. The array in its place only has its shape."""

    step: StepKind
    order: tuple[int, ...]  # of the axes in memory


class Fusion(NamedTuple):
    """What a plan may know of a call's post-ops and quantization.

    A call's last arrays are the operands of all `steps`, and then their `numbers`.
    """

    post_ops: tuple[StepKind, ...] = ()
    src: QuantKind | None = None
    dst: QuantKind | None = None
    before: Before | None = None

    @property
    def steps(self) -> tuple[StepKind, ...]:
        return (*self.post_ops, self.before.step) if self.before else self.post_ops

    @property
    def operand_names(self) -> list[str]:
        return [operand_name(i) for i in range(sum(each.operands for each in self.post_ops))]

    @property
    def operand_places(self) -> dict[str, tuple[int, int]]:
        """For each operand's name, the number of its step, and its place among that step's."""
        places = [(n, i) for n, kind in enumerate(self.post_ops) for i in range(kind.operands)]
        return dict(zip(self.operand_names, places, strict=True))

    @property
    def differentiated(self) -> list[str]:
        """The names of the operands that have gradients: all but captured ones."""
        return [
            name
            for name, (step, place) in self.operand_places.items()
            if not (kind := self.post_ops[step]).is_traced or place < custom_of(kind.formula).given
        ]

    def arrays_of(self, step: int) -> tuple[list[str], str]:
        """The names of one step's operands, and of its numbers."""
        steps = self.steps
        first = sum(each.operands for each in steps[:step])
        numbers = sum(each.operands for each in steps) + sum(bool(e.numbers) for e in steps[:step])
        return [operand_name(first + i) for i in range(steps[step].operands)], operand_name(numbers)


NO_FUSION = Fusion()


def needs_float64(builder: Builder, fusion: Fusion) -> bool:
    """Whether float32 would turn a scale into 0 or infinity, or round an operand's integers."""
    if any(kind and not kind.fits_float32 for kind in (fusion.src, fusion.dst)):
        return True
    return any(each.is_integer and each.is_wide for each in _operand_formats(builder, fusion))


def _operand_formats(builder: Builder, fusion: Fusion) -> Iterator[Format]:
    """Of the operands that are converted to the arithmetic's type."""
    for name, (step, place) in fusion.operand_places.items():
        kind = fusion.post_ops[step]
        if not (kind.is_traced or len(kind.constants) + place in FORMULAS[kind.formula].own_types):
            yield builder.arrays[name].format


def gather(
    post_ops: Any, src_quant: Quant | None, dst_quant: Quant | None
) -> tuple[Fusion, tuple[Any, ...]]:
    """The options; and any arrays: those of `scales.NAMES`, then the post-ops'."""
    steps = as_steps(post_ops)
    operands = tuple(operand for step in steps for operand in step._operands)
    operands += tuple(numbers for step in steps for numbers in step._numbers)
    (src, first), (dst, second) = unpack(src_quant, "src_quant"), unpack(dst_quant, "dst_quant")
    fusion = Fusion(tuple(step._kind for step in steps), src, dst)
    return fusion, first + second + operands if src or dst or operands else ()


def as_steps(post_ops: Any) -> Sequence[Step]:
    if post_ops is None:
        return ()
    if not isinstance(post_ops, (tuple, list)):  # Dynamo of PyTorch 2.7 cannot trace a union
        return (_as_step(post_ops),)
    if len(post_ops) > MOST_STEPS:
        raise ValueError(f"post_ops has {len(post_ops)} steps; at most {MOST_STEPS} fit")
    return [_as_step(step) for step in post_ops]


def _as_step(step: Any) -> Step:
    if isinstance(step, Step):
        return step
    if callable(step) and getattr(step, "__module__", None) == "primnorm.post":
        raise TypeError(f"post_ops must be steps; call post.{step.__name__}() to make one")
    if callable(step):
        try:
            return traced_step(step, ())
        except UntraceableError as error:
            raise TypeError(f"post_ops has the function {brief(step)}: {error}") from error
    if not isinstance(step, str):
        raise TypeError(
            "post_ops must be steps from primnorm.post, their names, or functions of `t`;"
            f" got {brief(step)}"
        )
    if step not in BY_NAME:
        known = ", ".join(BY_NAME)
        raise ValueError(
            f"post_ops has the name {brief(step)}; those without arguments are {known}"
        )
    return BY_NAME[step]


def broadcast(
    builder: Builder, name: str, shape: Sequence[Size], what: str, full: int | None = None
) -> ArrayInfo:
    """Check an array's shape. From then on the plan knows each size as 1 or as that of `shape`.

    If both are 1 it counts as broadcast, except along the axis `full`.
    """
    array = builder.arrays[name]
    axes = range(len(shape) - 1, -1, -1)
    known = [
        1 if (own != shape[axis] if axis == full else own == 1) else shape[axis]
        for own, axis in zip(array.shape[::-1], axes, strict=False)
    ][::-1]
    if not builder.is_exploring and array.shape != tuple(known):
        raise ValueError(
            f"{what} of shape {array.shape}, which does not broadcast to the result's {shape}"
        )
    builder.arrays[name] = array.shaped(known)
    return builder.arrays[name]


def broadcast_operands(builder: Builder, fusion: Fusion, result: ArrayInfo) -> None:
    for name, (step, _) in fusion.operand_places.items():
        what = f"post_ops step {step}, {fusion.post_ops[step].name}, has an operand"
        broadcast(builder, name, result.shape, what)


def broadcast_view(array: ArrayInfo, axes: Sequence[str]) -> View:
    """Whether a size of 1 is a broadcast must not decide if the kernel reads strides."""
    view = array.view(axes)
    return view.but(strides=dict.fromkeys(axes, 0) | dict(view.strides)) if array.shape else view


def check_differentiable(fusion: Fusion) -> None:
    for kind in fusion.post_ops:
        if kind.operands and not (kind.is_traced or FORMULAS[kind.formula].operand_gradients):
            known = ", ".join(key for key, each in FORMULAS.items() if each.operand_gradients)
            raise ValueError(
                f"post_ops has {kind.name}, but a backward pass differentiates only the"
                f" unary steps, {known} and custom"
            )


def with_gradients(epilogue: Epilogue, fusion: Fusion, gradients: Mapping[str, View]) -> Epilogue:
    """So that a backward pass stores the gradients of these operands, by name."""
    names = iter(fusion.operand_names)
    post_ops = tuple(
        replace(post_op, gradients=tuple(gradients.get(next(names)) for _ in range(kind.operands)))
        for post_op, kind in zip(epilogue.post_ops, fusion.post_ops, strict=True)
    )
    return replace(epilogue, post_ops=post_ops)


def post_op_records(
    builder: Builder,
    fusion: Fusion,
    arithmetic: Format,
    view_of: Callable[[ArrayInfo, Format], View],
    picked_from: Format | None,
    result: Format,
) -> tuple[PostOp, ...]:
    """`view_of` gets an operand, and the type to load it as.

    `picked_from` is the type of the input, if its very values reach the first step.
    """
    records: list[PostOp] = []
    picked_from = None if fusion.src else picked_from
    ends = picked_from, result, *_operand_formats(builder, fusion)
    has_long_integers = any(each and each.is_long_integer for each in ends)
    is_exact = has_long_integers and picked_from is not None and not picked_from.is_float
    for number, kind in enumerate(fusion.post_ops):
        is_exact = is_exact and kind.name in exact.FORMULAS
        stored = None if records else picked_from  # a later step gets computed values
        if kind.is_traced:
            records.append(traced_record(builder, fusion, number, view_of, arithmetic, stored))
            continue
        own_types = FORMULAS[kind.formula].own_types
        views = [
            builder.constant(value, _exact_format(value))
            if is_exact or place in own_types
            else builder.constant(value, arithmetic)
            for place, value in enumerate(kind.constants)
        ]
        for place, name in enumerate(fusion.arrays_of(number)[0], len(views)):
            operand, is_as_stored = builder.arrays[name], is_exact or place in own_types
            views.append(
                view_of(operand, operand.format.in_registers if is_as_stored else arithmetic)
            )
        formula = kind.name if is_exact else kind.formula
        if stored and stored.name in ROUNDINGS and stored.bits < arithmetic.bits:
            formula = formula.replace(WEAK, stored.name)
        records.append(PostOp(formula=formula, operands=tuple(views), is_exact=is_exact))
    return tuple(records)


def traced_record(
    builder: Builder,
    fusion: Fusion,
    step: int,
    view_of: Callable[[ArrayInfo, Format], View],
    arithmetic: Format,
    stored: Format | None = None,
) -> PostOp:
    """Of a custom step, or of a formula from `fuse`, which has its types already."""
    kind, (names, numbers) = fusion.steps[step], fusion.arrays_of(step)
    operands, formula = [builder.arrays[name] for name in names], kind.formula
    if formula.startswith(PREFIX):
        formula = custom_of(formula).typed(arithmetic, stored, [each.format for each in operands])
    views = [number_view(builder.arrays[numbers], *each) for each in kind.numbers]
    views += [view_of(each, each.format.in_registers) for each in operands]
    return PostOp(formula=formula, operands=tuple(views))


def number_view(numbers: ArrayInfo, index: int, storage: str) -> View:
    return View(numbers.address + 8 * index, FORMATS[storage], {})


def _exact_format(constant: float) -> Format:
    if isinstance(constant, float):
        return FLOAT64
    return INT64 if constant <= INT64.limits[1] else UINT64
