"""Links a stage's kernel into a user's function, which then calls it without the executor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from primnorm._call.linking import compile_kernel
from primnorm._plan import sizes
from primnorm._plan.sizes import Expression, Level, Size
from primnorm._plan.stage import Stage
from primnorm._plan.views import View
from primnorm._runtime.float_modes import reset_modes, restore_modes
from primnorm._simd import memory
from primnorm._simd.formats import FLOAT64, FORMATS, INT64
from primnorm._simd.vector import (
    Vector,
    builder,
    building,
    from_lanes,
    index,
    maximum,
    minimum,
    where,
)

_OPERATORS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "<": lambda left, right: where(left < right, index(1), 0),
    "min": minimum,
    "max": maximum,
}


def caller_of(plan: Callable[..., Stage]) -> Any:
    """A function for `@njit` code, which takes a tuple and runs the stage that `plan` makes of it.

    `plan` gets each array and float as a view without strides, and each integer as a size.
    """

    @intrinsic
    def call(_: Any, kinds: Any) -> Any:
        def emit(context: Any, target: Any, signature: Any, values: Any) -> Any:
            symbols = [Expression(1, Level.INPUTS) for _ in kinds]
            with sizes.tracing():
                stage = plan(*map(_planned, kinds, symbols))
            with building(target):
                items = zip(symbols, kinds, cgutils.unpack_tuple(target, values[0]), strict=True)
                words = {s.key: _word(context, k, v) for s, k, v in items if k != types.none}
                args = memory.spill(from_lanes([_evaluated(arg, words) for arg in stage.args]))
                _call_kernel(context, stage, memory.as_number(args))
            return context.get_dummy_value()

        return types.none(kinds), emit

    return call


def _planned(kind: Any, symbol: Expression) -> View | Expression | None:
    if isinstance(kind, types.Array):
        return View(symbol, FORMATS[as_dtype(kind.dtype).name], {})
    if isinstance(kind, types.Float):
        return View(symbol, FLOAT64, {})
    return None if kind == types.none else symbol


def _word(context: Any, kind: Any, value: Any) -> Vector:
    if isinstance(kind, types.Array):
        return memory.as_number(context.make_array(kind)(context, builder(), value).data)
    if isinstance(kind, types.Float):
        number = context.cast(builder(), value, kind, types.float64)
        return memory.as_number(cgutils.alloca_once_value(builder(), number))
    return Vector(context.cast(builder(), value, kind, types.int64), INT64)


def _evaluated(size: Size, words: dict[Any, Vector]) -> Vector:
    if sizes.is_fixed(size):
        return index(size)
    if not size.operator:
        return words[size.key]
    return _OPERATORS[size.operator](*(_evaluated(each, words) for each in size.operands))  # type: ignore[no-any-return]


def _call_kernel(context: Any, stage: Stage, args: Vector) -> None:
    """By its symbol, not its address, so that Numba can cache the user's function."""
    kernel, convention = compile_kernel(stage.spec), context.call_conv
    context.active_code_library.add_linking_library(kernel.library)
    kind = convention.get_function_type(types.intp, [types.intp])
    function = cgutils.get_or_insert_function(builder().module, kind, kernel.symbols["kernel"])
    # Inlined, its loads of args that "never change" could move before the stores of those.
    hosts_modes = reset_modes.emit(builder())
    convention.call_function(
        builder(), function, types.intp, [types.intp], [args.value], attrs=("noinline",)
    )
    restore_modes.emit(builder(), hosts_modes)
