"""The tracer: it records NumPy's elementwise functions as they are applied to proxies.

A *tape* is a list of nodes. Each is an `Op`, and the places of its arguments in the list. Equal ops
are one object, so a tape is quick to hash. The values of numbers are kept beside it.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._fusion.array_types import (
    WEAK_FLOAT,
    WEAK_INT,
    ArrayType,
    broadcast_type,
    dense_type,
)
from primnorm._fusion.primitives import COMPARISONS, PRIMITIVES, TYPES, is_quick_exponent
from primnorm._fusion.promotion import BOOL, Dtype, is_float, is_supported, loop_types, type_name
from primnorm._plan import tuning

# Gets the tracer and a call's arguments. If it raises one of `REFUSALS`, it has changed nothing.
Handler = Callable[..., Any]


class Unfused(Exception):
    """Says what cannot be recorded."""


REFUSALS = Unfused, TypeError, ValueError, IndexError, OverflowError


class Role(enum.Enum):
    INPUT = enum.auto()
    NUMBER = enum.auto()
    ELEMENTWISE = enum.auto()
    # The rest is only for `fuse`.
    POSITION = enum.auto()  # each element's, which its type's strides count
    VIEW = enum.auto()
    FOLD = enum.auto()
    CONCATENATE = enum.auto()
    ROWS = enum.auto()  # a norm or softmax over the last axis
    CALL = enum.auto()  # on whole arrays
    STORE = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    role: Role
    name: str
    type: ArrayType  # of its result
    detail: Any = None  # for a power, an exponent that is compiled in
    # For each Python int among its arguments: its number, and the range that it must be in.
    limits: tuple[tuple[int, int, int], ...] = ()


def remembered(make: Callable[..., Op]) -> Callable[..., Op]:
    return functools.lru_cache(maxsize=tuning.MOST_TRACED_TYPES)(make)


@remembered
def elementwise_op(name: str, exponent: float | None, *types: ArrayType) -> Op:
    if unfit := [each for each in types if not each.is_fusable]:
        raise Unfused(f"an array of {unfit[0].dtype} and shape {unfit[0].shape}")
    kinds = [each.kind for each in types]
    inputs, dtype = loop_types(name, *kinds, *[int] * (exponent is not None))
    if name == "power" and exponent is None and not is_float(dtype):
        raise Unfused("a power of integers, unless it is to a small constant")
    limits = [
        (number, *TYPES[type_name(own.type)].limits)
        for number, (kind, own) in enumerate(zip(kinds, inputs, strict=False))
        if kind is int and own.kind in "iu"
    ]
    return Op(Role.ELEMENTWISE, name, broadcast_type(dtype, types), exponent, tuple(limits))


@remembered
def conversion_op(result: ArrayType) -> Op:
    """To its dtype; and its argument is broadcast to its shape."""
    return Op(Role.ELEMENTWISE, f"as {type_name(result.dtype.type)}", result)


@remembered
def input_op(kind: ArrayType) -> Op:
    return Op(Role.INPUT, "input", kind)


_FLOAT, _INT = Op(Role.NUMBER, "float", WEAK_FLOAT), Op(Role.NUMBER, "int", WEAK_INT)


@remembered
def _scalar_op(dtype: Dtype) -> Op:
    return Op(Role.NUMBER, type_name(dtype.type), dense_type(dtype, ()))


class Tracer:
    """A subclass says what becomes of arrays, of writes, and of calls that cannot be recorded."""

    def __init__(self) -> None:
        self.tape: list[tuple[Any, ...]] = []
        self.numbers: list[float] = []

    def call(self, handler: Handler, plain: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """`plain` is what NumPy would have called."""
        raise NotImplementedError

    def proxy(self, place: int, kind: ArrayType) -> Any:
        raise NotImplementedError

    def place_of_array(self, value: Any) -> int:
        """Of anything but a number, or a proxy that knows its place."""
        raise NotImplementedError

    def write(self, target: Any, value: Any) -> None:
        raise NotImplementedError

    def add(self, *node: Any) -> int:
        self.tape.append(node)
        return len(self.tape) - 1

    def record(self, op: Op, *arguments: Any) -> Any:
        return self.proxy(self.add(op, *map(self.place, arguments)), op.type)

    def type_at(self, place: int) -> ArrayType:
        return self.tape[place][0].type  # type: ignore[no-any-return]

    def place(self, value: Any) -> int:
        kind = type(value)
        if kind is float or (kind is int and -(1 << 63) <= value < 1 << 63):
            self.numbers.append(value)
            self.tape.append((_FLOAT if kind is float else _INT,))
            return len(self.tape) - 1
        if issubclass(kind, Proxy):
            if value._tracer is self and value._place is not None:
                return value._place  # type: ignore[no-any-return]
        elif kind is bool or (isinstance(value, np.generic) and is_supported(value.dtype)):
            self.numbers.append(value if kind is bool else value.item())
            return self.add(_scalar_op(BOOL if kind is bool else value.dtype))
        return self.place_of_array(value)

    def apply(self, name: str, *arguments: Any, exponent: float | None = None) -> Any:
        """A primitive."""
        tape, places, types = self.tape, [], []
        for each in arguments:
            places.append(place := self.place(each))
            types.append(tape[place][0].type)
        op = elementwise_op(name, exponent, *types)
        for number, low, high in op.limits:
            if type(value := arguments[number]) is int and not low <= value <= high:
                if name not in COMPARISONS:
                    raise Unfused(f"{value}, which {op.type.dtype} cannot hold")
                return self.apply(name, *(np.int64(a) if a is value else a for a in arguments))
        tape.append((op, *places))
        return self.proxy(len(tape) - 1, op.type)

    def astype(self, value: Any, dtype: Any) -> Any:
        if not is_supported(dtype := np.dtype(dtype)):
            raise Unfused(f"a cast to {dtype}")
        return self.apply(f"as {type_name(dtype.type)}", value)


def _power(tracer: Tracer, base: Any, exponent: Any) -> Any:
    if not isinstance(base, Proxy) or type(exponent) not in (int, float):
        return tracer.apply("power", base, exponent)
    dtype = base._type.dtype
    if dtype == BOOL or not is_supported(dtype):
        raise Unfused(f"a power of {dtype}")
    if not is_float(dtype) and type(exponent) is float:
        base = tracer.astype(base, dtype := np.dtype(np.float64))
    if not is_quick_exponent(exponent) or (exponent < 0 and not is_float(dtype)):
        return tracer.apply("power", base, exponent)
    return tracer.apply("power", base, exponent=exponent)


@functools.cache
def _handler_of(name: str) -> Handler:
    return _power if name == "power" else lambda tracer, *inputs: tracer.apply(name, *inputs)


def _ufunc(tracer: Tracer, ufunc: Any, *inputs: Any, out: Any = None, dtype: Any = None) -> Any:
    name = ufunc.__name__
    home = sys.modules.get("scipy.special") if name in ("erf", "expit") else np
    if name not in PRIMITIVES or getattr(home, name, None) is not ufunc:
        raise Unfused
    result = _handler_of(name)(tracer, *inputs)
    if home is not np and inputs[0]._type.dtype.char not in "fd":
        raise Unfused(f"{name} of {inputs[0]._type.dtype}")
    if dtype is not None and result._type.dtype != np.dtype(dtype):
        raise Unfused("dtype=")
    return result if out is None else written(tracer, out[0], result)


def written(tracer: Tracer, out: Any, result: Any) -> Any:
    """As `out=` takes a result."""
    if out is None:
        return result
    target = out._type if isinstance(out, Proxy) else out
    dtype = result._type.dtype
    if dtype is not target.dtype and not np.can_cast(dtype, target.dtype, "same_kind"):
        raise Unfused("a cast that is not of the same kind")
    if len(result._type.shape) > len(target.shape):
        raise Unfused("too few axes in out")
    tracer.write(out, result)
    return out


def _where(tracer: Tracer, condition: Any, chosen: Any, otherwise: Any, /) -> Any:
    result = tracer.apply("where", condition, chosen, otherwise)
    result._is_scalar = False
    return result


def clip(
    tracer: Tracer,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = (min, max) if a_min is None and a_max is None else (a_min, a_max)
    if low is None and high is None:
        return written(tracer, out, tracer.apply("positive", a))
    if isinstance(a, Proxy) and a._type.dtype.kind == "f":  # whose gradient is that of a clip
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    if low is None or high is None:
        name, bound = ("minimum", high) if low is None else ("maximum", low)
        return written(tracer, out, tracer.apply(name, a, bound))
    return written(tracer, out, tracer.apply("clip", a, low, high))


def round_(tracer: Tracer, a: Any, decimals: int = 0, out: Any = None) -> Any:
    dtype, factor = a._type.dtype, 10.0 ** abs(operator.index(decimals))
    if dtype.kind != "f" or abs(decimals) > 22:  # NumPy's larger factors are rounded otherwise
        raise Unfused(f"rounding {dtype} to {decimals} decimals")
    if not decimals:
        return written(tracer, out, tracer.apply("rint", a))
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    whole = tracer.apply("rint", tracer.apply(there, a, factor))
    return written(tracer, out, tracer.apply(back, whole, factor))


def _nan_to_num(
    tracer: Tracer,
    x: Any,
    copy: bool = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Any:
    if (dtype := x._type.dtype).kind != "f":
        raise Unfused(f"nan_to_num of {dtype}")
    largest, result = float(np.finfo(dtype).max), x
    for is_replaced, value in (
        (tracer.apply("isnan", x), nan),
        (tracer.apply("equal", x, math.inf), largest if posinf is None else posinf),
        (tracer.apply("equal", x, -math.inf), -largest if neginf is None else neginf),
    ):
        result = tracer.apply("where", is_replaced, float(value), result)
    if copy is not True and not x._type.shape:
        raise Unfused("nan_to_num of a scalar in place")
    return result if copy is True else written(tracer, x, result)


def refusing(tracer: Tracer, *_: Any, **__: Any) -> Any:
    raise Unfused


FUNCTIONS: dict[Any, Handler] = {
    np.where: _where,
    np.clip: clip,
    np.round: round_,
    np.around: round_,
    np.nan_to_num: _nan_to_num,
}


def method(handler: Handler, plain: Any) -> Any:
    """A proxy's method. `plain` does the same for an array."""
    return lambda self, *args, **kwargs: self._tracer.call(handler, plain, (self, *args), kwargs)


def unfused(plain: Any) -> Any:
    return method(refusing, plain)


def _times(tracer: Tracer, left: Any, right: Any) -> Any:
    if type(left) in (list, tuple) or type(right) in (list, tuple):
        other = right if isinstance(right, Proxy) else left
        if other._is_scalar:
            raise Unfused("a repeated sequence")
    return tracer.apply("multiply", left, right)


def _operators(name: str | None, plain_name: str) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its form that works in place."""
    handler = refusing if name is None else _times if name == "multiply" else _handler_of(name)
    plain, plain_in_place = (getattr(operator, f"__{i}{plain_name}__") for i in ("", "i"))

    def in_place(tracer: Tracer, left: Any, right: Any) -> Any:
        result = handler(tracer, left, right)
        return result if left._is_scalar else written(tracer, left, result)

    return (
        lambda left, right: left._tracer.call(handler, plain, (left, right), {}),
        lambda right, left: right._tracer.call(handler, plain, (left, right), {}),
        method(in_place, plain_in_place),
    )


def _operator(name: str, plain: Any) -> Any:
    return method(_handler_of(name), plain)


class Proxy:
    """Stands for an array, or for a NumPy scalar, while a function is traced."""

    __slots__ = "__weakref__", "_is_scalar", "_place", "_tracer", "_type"

    _tracer: Any
    _place: int | None  # on the tape
    _type: ArrayType
    _is_scalar: bool
    _functions = FUNCTIONS

    __add__, __radd__, __iadd__ = _operators("add", "add")
    __sub__, __rsub__, __isub__ = _operators("subtract", "sub")
    __mul__, __rmul__, __imul__ = _operators("multiply", "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide", "truediv")
    __pow__, __rpow__, __ipow__ = _operators("power", "pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and", "and")
    __or__, __ror__, __ior__ = _operators("bitwise_or", "or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor", "xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift", "lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift", "rshift")
    __mod__, __rmod__, __imod__ = _operators(None, "mod")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(None, "floordiv")
    __matmul__, __rmatmul__, __imatmul__ = _operators(None, "matmul")
    __neg__, __pos__ = _operator("negative", operator.neg), _operator("positive", operator.pos)
    __abs__, __invert__ = _operator("absolute", abs), _operator("invert", operator.invert)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _operator(name, getattr(operator, plain))
        for name, plain in zip(COMPARISONS, ("lt", "le", "gt", "ge", "eq", "ne"), strict=True)
    )

    def __array_ufunc__(self, ufunc: Any, kind: str, *inputs: Any, **options: Any) -> Any:
        plain = ufunc if kind == "__call__" else getattr(ufunc, kind)
        handler = self._functions.get(plain) or (
            _ufunc_handler(ufunc) if plain is ufunc else refusing
        )
        return self._tracer.call(handler, plain, inputs, options)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self._tracer.call(self._functions.get(function, refusing), function, args, kwargs)


def _ufunc_handler(ufunc: Any) -> Handler:
    return lambda tracer, *inputs, **options: _ufunc(tracer, ufunc, *inputs, **options)
