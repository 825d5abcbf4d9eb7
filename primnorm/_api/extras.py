"""`post_ops`, `src_quant`, `dst_quant` and `dtype`: from arguments to a key, and to operands."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from primnorm import post
from primnorm._api.results import in_order
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.elementwise import Epilogue
from primnorm._planning.nest import View
from primnorm._planning.plan import Builder
from primnorm._runtime.dtypes import FLOAT64, INT32, Format
from primnorm._values.coerce import as_axes, as_dtype, brief
from primnorm._values.layout import TrueSizes
from primnorm._values.quant import Quant, QuantKind, unpack
from primnorm._values.steps import MOST_STEPS, Step, StepKind

PostOps = str | Step | Sequence[str | Step]

NAMES = "src_scale", "src_zero", "dst_scale", "dst_zero"  # the operands of post-ops follow


class Extras(NamedTuple):
    steps: tuple[StepKind, ...] = ()
    src: QuantKind | None = None
    dst: QuantKind | None = None
    dtype: np.dtype[Any] | None = None


NO_EXTRAS = Extras()


def gather(
    post_ops: PostOps | None, src_quant: Quant | None, dst_quant: Quant | None, dtype: Any
) -> tuple[Extras, tuple[Any, ...]]:
    """The part that plans depend on, and the arrays."""
    kinds: tuple[StepKind, ...] = ()
    arrays: tuple[Any, ...] = ()
    if post_ops is not None:
        for step in as_steps(post_ops):
            kinds += (step._kind,)
            arrays += step._operands
    src = dst = None
    if arrays or src_quant is not None or dst_quant is not None:
        (src, first), (dst, second) = unpack(src_quant, "src_quant"), unpack(dst_quant, "dst_quant")
        arrays = first + second + arrays
    return _new(Extras, (kinds, src, dst, None if dtype is None else as_dtype(dtype))), arrays


_new: Any = tuple.__new__  # twice as fast as a named tuple's own constructor


def as_steps(post_ops: Any) -> Sequence[Step]:
    if not isinstance(post_ops, tuple | list):
        return (_as_step(post_ops),)
    if len(post_ops) > MOST_STEPS:
        raise ValueError(f"post_ops has {len(post_ops)} steps; at most {MOST_STEPS} fit")
    return [_as_step(step) for step in post_ops]


def _as_step(step: Any) -> Step:
    if isinstance(step, str):
        return _named_step(step)
    if not isinstance(step, Step):
        raise TypeError(
            f"post_ops must be steps from primnorm.post or their names; got {brief(step)}"
        )
    return step


@functools.cache
def _named_step(name: str) -> Step:
    def needs_nothing(function: Any) -> bool:
        parameters = inspect.signature(function).parameters.values()
        return all(parameter.default is not parameter.empty for parameter in parameters)

    known = [each for each in post.__all__ if needs_nothing(getattr(post, each))]
    if name not in known:
        raise ValueError(
            f"post_ops has the name {name!r}; those without arguments are {', '.join(known)}"
        )
    return getattr(post, name)()  # type: ignore[no-any-return]


def step_views(
    builder: Builder,
    steps: Sequence[StepKind],
    result: ArrayInfo,
    axes: Sequence[str],
    arithmetic: Format,
) -> dict[str, View]:
    views, used = {}, 0
    for number, (formula, constants, operands, _) in enumerate(steps):
        for position, value in enumerate(constants):
            # A float32 exponent would be too coarse for a large base.
            stored = FLOAT64 if (formula, position) == ("pow", 1) else arithmetic
            views[f"step{number}_{position}"] = builder.constant(value, stored)
        for position in range(operands):
            operand = builder.arrays[name := f"operand{used + position}"]
            pairs = zip(operand.shape[::-1], result.shape[::-1], strict=False)
            if len(operand.shape) > len(result.shape) or any(a not in (1, b) for a, b in pairs):
                raise ValueError(
                    f"post_ops step {number}, {formula}, has an operand of shape {operand.shape},"
                    f" which does not broadcast to the result's {result.shape}"
                )
            is_condition = (formula, position) == ("where", 0)
            loaded = operand.format.in_registers if is_condition else arithmetic
            views[f"step{number}_{position}"] = in_order(builder, name, result.order).view(
                axes, loaded
            )
        used += operands
    return views


class Quantization:
    """One side's `Quant`, checked against the call's dimensions."""

    def __init__(
        self,
        builder: Builder,
        side: str,
        kind: QuantKind | None,
        dimensions: Sequence[str],
        is_blocked: bool = False,
        has_letters: bool = True,
        is_spelled_out: bool = False,
    ) -> None:
        """`dimensions` are the input's. `is_spelled_out` says that the caller passed no `Quant`."""
        self._builder, self._side, self.kind = builder, side, kind
        self._owner = "" if is_spelled_out else f" of {side}_quant"
        axis = kind and kind.axis
        self.dimensions: tuple[str, ...] = ()
        if isinstance(axis, str):
            self.dimensions = tuple(axis)
            if not has_letters or len(set(axis)) < len(axis) or not set(axis) <= set(dimensions):
                known = (
                    f"different letters of {''.join(dimensions)!r}"
                    if has_letters
                    else "numbers here"
                )
                raise ValueError(f"the axis{self._owner} must be {known}; got {axis!r}")
        elif axis is not None:
            if is_blocked:
                raise ValueError(
                    f"the axis{self._owner} must be letters in a blocked layout; got {axis}"
                )
            numbers = as_axes(axis, len(dimensions), f"axis{self._owner}")
            self.dimensions = tuple(dimensions[number] for number in numbers)

    def state_sizes(self, sizes: TrueSizes, ignored: Sequence[str] = ()) -> None:
        for part, label in (("scale", "scale"), ("zero", "zero_point")):
            array = self._builder.arrays.get(f"{self._side}_{part}")
            if array and array.shape:
                source = f"the {label}{self._owner}, of shape {array.shape},"
                if len(array.shape) != len(self.dimensions):
                    raise ValueError(f"{source} must have {len(self.dimensions)} axes")
                for dimension, size in zip(self.dimensions, array.shape, strict=True):
                    if dimension not in ignored:
                        sizes.state(dimension, size, source)

    def views(
        self,
        stored: Format,
        arithmetic: Format,
        place: Callable[[ArrayInfo, Sequence[str], str], View],
        reciprocal: bool = False,
    ) -> dict[str, View]:
        """`place` gives the view of an array over dimensions, for an operand of this name."""
        if self.kind is None:
            return {}
        builder, side, views = self._builder, self._side, {}
        if arithmetic != FLOAT64 and not self.kind.fits_float32:
            raise ValueError(f"the scale{self._owner} is 0 or infinite in float32")
        if reciprocal and not self.kind.has_reciprocal:
            arithmetic, reciprocal = FLOAT64, False
        scale, name = (
            builder.arrays[f"{side}_scale"],
            f"{side}_{'reciprocal' if reciprocal else 'scale'}",
        )
        if reciprocal or (self.dimensions and arithmetic != FLOAT64):
            function = np.reciprocal if reciprocal else np.asarray
            scale = builder.derive(
                scale, function, scale.shape, arithmetic.dtype, f"{name} as {arithmetic}"
            )
        views[name] = place(scale, self.dimensions[: len(scale.shape)], name).but(loaded=arithmetic)
        if self.kind.has_zero_point:
            if stored.name not in self.kind.zero_point_fits:
                room = (
                    "0"
                    if stored.kind in ("float", "bool")
                    else "from {} to {}".format(*stored.limits)
                )
                raise ValueError(f"for {stored.name}, the zero_point{self._owner} must be {room}")
            zero, name = builder.arrays[f"{side}_zero"], f"{side}_zero"
            loaded = INT32 if stored.bits < 32 else stored.native
            views[name] = place(zero, self.dimensions[: len(zero.shape)], name).but(loaded=loaded)
        return views


def epilogue_of(extras: Extras, views: dict[str, View], result: Format) -> Epilogue:
    saturates = extras.dst is not None and result.is_float
    return Epilogue(tuple(step.formula for step in extras.steps), views, saturates)
