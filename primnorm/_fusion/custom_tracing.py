"""Turns a user's function into a custom step, by calling it on proxies of single elements."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from primnorm._args.coerce import brief
from primnorm._fusion.array_types import WEAK_FLOAT, WEAK_INT, ArrayType, dense_type
from primnorm._fusion.closure import Closure
from primnorm._fusion.custom import ARRAY, Custom
from primnorm._fusion.primitives import LONG, cost_of
from primnorm._fusion.promotion import FLOAT32, Node, is_float
from primnorm._fusion.steps import Step, as_operand
from primnorm._fusion.tracing import (
    REFUSALS,
    Handler,
    Proxy,
    Role,
    Tracer,
    clip,
    input_op,
    method,
    round_,
    unfused,
)
from primnorm._simd.formats import format_of

LARGEST_FORMULA = 512  # in costs, beyond which a kernel takes too long to compile
_MOST_REMEMBERED = 256

_SYMBOLS = {
    operator.mod: "% (mod, remainder)",
    operator.floordiv: "// (floor_divide)",
    operator.matmul: "@ (matmul)",
    operator.getitem: "indexing, iterating or len",
    operator.and_: "& of anything but bools and integers",
    operator.or_: "| of anything but bools and integers",
    bool: "a truth value (if, and, or, not, min, max): use np.where, & | ~",
    float: "float() or a function of the math module",
    int: "int()",
    np.asarray: "a conversion to an array",
}


class UntraceableError(TypeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"post.custom cannot trace {what}. A function may use numbers, arrays, operators and"
            " the elementwise functions that pn.fuse takes"
        )


def is_python_number(value: Any) -> bool:
    return type(value) in (int, float)


class _Element(Proxy):
    """Stands for all elements of `t`, of an operand, or of something computed from them."""

    __slots__ = ()

    astype = method(Tracer.astype, np.ndarray.astype)
    __bool__, __float__, __int__, __round__ = map(unfused, (bool, float, int, round))
    clip, round = method(clip, np.clip), method(round_, np.round)
    __complex__, __index__, __array__ = map(unfused, (float, int, np.asarray))
    __getitem__ = __iter__ = __len__ = unfused(operator.getitem)

    def __repr__(self) -> str:
        return "<a traced value>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # NumPy probes for its protocols
            raise AttributeError(name)
        raise UntraceableError(f"the attribute .{name}")


class _StepTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Any] = []
        self.kinds: list[str] = []
        self._captured: dict[int, int] = {}  # places, by the identity of an operand
        self._cost = 0
        self.t = self.proxy(self.add(input_op(_T)), _T)

    def operand(self, given: Any, name: str) -> _Element:
        self.operands.append(operand := as_operand(given, name))
        if is_python_number(given):
            kind, own = type(given).__name__, WEAK_INT if type(given) is int else WEAK_FLOAT
            if type(given) is int and not -(1 << 63) <= given < 1 << 63:
                kind, own = "float", WEAK_FLOAT
        else:
            # One that the kernels cannot read becomes a float, as do 16-bit floats in registers.
            is_scalar = isinstance(given, np.integer)
            stored = format_of(given.dtype if is_scalar else operand.dtype)
            is_whole = stored and not (stored.is_float or stored.spare_bits)
            own = dense_type(stored.dtype if stored and is_whole else FLOAT32, ())
            kind = own.dtype.name if is_scalar else ARRAY
        self.kinds.append(kind)
        return self.proxy(self.add(input_op(own)), own)

    def call(self, handler: Handler, plain: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        try:
            result = handler(self, *args, **kwargs)
        except UntraceableError:
            raise
        except REFUSALS as error:
            name = _SYMBOLS.get(plain) or _name_of(plain) + "".join(f" with {k}=" for k in kwargs)
            raise UntraceableError(
                f"{name}: {error}" if str(error) and plain not in _SYMBOLS else name
            ) from None
        op = self.tape[-1][0]
        self._cost += LONG if op.name == "power" else cost_of(op.name) // LONG * LONG or 1
        if self._cost > LARGEST_FORMULA:
            raise ValueError(
                f"the function of post.custom is too large: over {LARGEST_FORMULA} operations,"
                f" where one such as exp or ** counts as {LONG}"
            )
        return result

    def proxy(self, place: int, kind: ArrayType) -> _Element:
        element = _Element()
        element._tracer, element._place, element._type = self, place, kind
        element._is_scalar = kind is WEAK_FLOAT or kind is WEAK_INT
        return element

    def place_of_array(self, value: Any) -> int:
        if type(value) is _Element:
            raise UntraceableError("a value that was kept from another function")
        if isinstance(value, numbers.Real):
            return self.place(float(value))
        if type(value) is np.ndarray and not value.ndim:
            return self.place(value[()])
        if isinstance(value, np.generic) or not (
            hasattr(value, "__array__") or type(value) is list
        ):
            raise UntraceableError(f"the {type(value).__name__} {brief(value)}")
        if id(value) not in self._captured:
            place = self.place(self.operand(value, "an array that post.custom's function captures"))
            if self.operands[-1] is not value:  # which may not last, and so may lend its identity
                return place
            self._captured[id(value)] = place
        return self._captured[id(value)]

    def write(self, target: Any, value: Any) -> None:
        is_input = type(target) is _Element and self.tape[self.place(target)][0].role is Role.INPUT
        if type(target) is not _Element or (is_input and target is not self.t):
            raise UntraceableError("a write to an operand, such as `m += g`; use pn.fuse for that")
        dtype = target._type.dtype
        target._place = self.place(value if is_float(dtype) else self.astype(value, dtype))


_T = dense_type(FLOAT32, ())  # its real type is known only in a call


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"np.{owner.__name__}.{function.__name__}"
    return f"np.{function.__name__}" if hasattr(np, function.__name__) else function.__name__


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _formula(
    tape: tuple[Node, ...], result: int, operands: tuple[str, ...], given: int
) -> tuple[str, list[int]]:
    """Its text, with only the nodes that the result needs; and which numbers those are."""
    needed = {result}
    for place in reversed(range(len(tape))):
        needed.update(tape[place][1:] if place in needed else ())
    numbers, inputs = (
        [p for p, (op, *_) in enumerate(tape) if op.role is role]
        for role in (Role.NUMBER, Role.INPUT)
    )
    kept = [place for place in numbers if place in needed]
    leaves, nodes, places = [inputs[0], *kept, *inputs[1:]], list[Node](), dict[int, int]()
    for place in sorted(needed):
        op, *arguments = tape[place]
        node = (
            ("input", leaves.index(place))
            if place in leaves
            else (op.name, *map(places.get, arguments))
        )
        if op.detail is not None:
            nodes.append(("literal", op.detail))
            node = *node, len(nodes) - 1
        places[place] = len(nodes)
        nodes.append(node)
    custom = Custom([tape[place][0].name for place in kept], operands, given, nodes)
    return custom.text, [numbers.index(place) for place in kept]


# By the identity of a function's code, which the entry keeps alive, and the operands' dtypes.
_remembered: dict[tuple[Any, ...], tuple[Step, Closure]] = {}


def traced_step(function: Callable[..., Any], operands: tuple[Any, ...]) -> Step:
    """A plain lambda in a model's loop is traced only once."""
    if (
        type(function) is not FunctionType
        or function.__closure__
        or function.__defaults__
        or function.__kwdefaults__
    ):
        return _traced(function, operands)
    key = (
        id(function.__code__),
        id(function.__globals__),
        *[getattr(v, "dtype", type(v)) for v in operands],
    )
    if (known := _remembered.get(key)) and known[1].holds():
        return known[0]._with(operands) if known[1].is_closed else _traced(function, operands)
    step = _traced(function, operands)
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    are_plain = all(type(each) in (np.ndarray, float) for each in operands)
    if are_plain and len(step._operands) == len(operands):
        _remembered[key] = step._holding((None,) * len(operands)), Closure(function)
    return step


def _traced(function: Callable[..., Any], operands: tuple[Any, ...]) -> Step:
    if not callable(function):
        raise TypeError(f"function must be callable; got {brief(function)}")
    tracer, names = _StepTracer(), [f"operands[{number}]" for number in range(len(operands))]
    given = [
        tracer.operand(v, f"{name} of post_ops custom")
        for v, name in zip(operands, names, strict=True)
    ]
    result = tracer.place(function(tracer.t, *given))
    text, kept = _formula(tuple(tracer.tape), result, tuple(tracer.kinds), len(given))
    names += [f"captured[{number}]" for number in range(len(tracer.operands) - len(given))]
    shown = {"function": getattr(function, "__name__", type(function).__name__)}
    constants = tuple(map(tracer.numbers.__getitem__, kept))
    return Step("custom", shown | dict.fromkeys(names), text, constants, tuple(tracer.operands))
