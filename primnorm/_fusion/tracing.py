"""Turns a user's function into a custom formula, by calling it on values that record their use."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from primnorm._args.coerce import brief
from primnorm._fusion.custom import PRIMITIVES, Node, is_quick_exponent, text_of
from primnorm._fusion.formulas import WEAK
from primnorm._fusion.steps import Step, as_operand

LARGEST_FORMULA = 512  # operations, beyond which a kernel takes too long to compile
_LONG_PRIMITIVE = 8  # what one such as `exp` counts for
_MOST_REMEMBERED = 256

_TESTS = "isnan", "isinf", "isfinite"
_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "tanh", "abs", "square"),
    *("floor", "ceil", "rint", "sign", "minimum", "maximum", "clip", "where", *_TESTS),
)
_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
_LOGIC = {"bitwise_and": "&", "bitwise_or": "|", "invert": "~"}
# What NumPy's functions do when all their arguments are bools.
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum"), "bitwise_and"),
}


class Traced(NamedTuple):
    formula: str
    constants: tuple[float, ...]  # which are not part of it, so that others share its kernels


def is_weak(value: Any) -> bool:
    return type(value) in (int, float)


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"post.custom cannot trace {what}. A function may use + - * / **, comparisons, & | ~, abs,"
        f" numbers, and NumPy's {', '.join(_FUNCTIONS)}"
    )


class _Trace:
    """The nodes so far, each only once. Its leaves are `t`, constants, operands and literals."""

    def __init__(self) -> None:
        self._places: dict[Node, int] = {}
        self._size = 0
        # For a value that has just the magnitudes that are stored in some array: that one's leaf.
        self._leaves: dict[int, _Value] = {}
        self._weak_operands: set[int] = set()
        self.t = self.node(("t",))
        self._leaves[self.t._place] = self.t

    def operand(self, number: int, given: Any, name: str) -> _Value:
        value = self.node(("operand", number))
        if is_weak(given):
            self._weak_operands.add(value._place)
        else:
            self._leaves[value._place] = value
        return self.mask(value) if as_operand(given, name).dtype == bool else value

    def node(self, node: Node, is_mask: bool = False) -> _Value:
        if node not in self._places:
            is_long = node[0] in PRIMITIVES and PRIMITIVES[node[0]].is_long
            self._size += _LONG_PRIMITIVE if is_long else 1
            if self._size > LARGEST_FORMULA:
                raise ValueError(
                    f"the function of post.custom is too large: over {LARGEST_FORMULA} operations,"
                    f" where exponentials, logarithms, tanh and ** count as {_LONG_PRIMITIVE}"
                )
            self._places[node] = len(self._places)
        return _Value(self, self._places[node], is_mask)

    def record(self, name: str, *arguments: _Value, is_mask: bool = False) -> _Value:
        return self.node((name, *(argument._place for argument in arguments)), is_mask)

    def number(self, value: Any) -> _Value:
        if not isinstance(value, _Value):
            return self.node(("constant", _as_float(value).hex()))  # which tells -0.0 from 0.0
        if value._trace is not self:
            _refuse("a value that was kept from another function")
        return self.record("as_number", value, self.t) if value._is_mask else value

    def mask(self, value: Any) -> _Value:
        if _is_mask(value) and value._trace is self:
            return value  # type: ignore[no-any-return]
        return self.record("as_mask", self.number(value), is_mask=True)

    def apply(self, name: str, *arguments: Any) -> _Value:
        """A NumPy function, by its name."""
        values = arguments[1:] if name == "where" else arguments
        if all(map(_is_bool, values)) and (mask := self._of_bools(name, *arguments)) is not None:
            return mask
        if name in _LOGIC:
            _refuse(f"{_LOGIC[name]} of anything but comparisons and bool operands")
        if name in _COMPARISONS:
            left, right = arguments
            return self.record(
                name, self._beside(left, right), self._beside(right, left), is_mask=True
            )
        if name == "power" and not isinstance(arguments[1], _Value):
            return self._power(self.number(arguments[0]), _as_float(arguments[1]))
        condition = [self.mask(arguments[0])] if name == "where" else []
        result = self.record(name, *condition, *map(self.number, values), is_mask=name in _TESTS)
        if name in ("where", "negative", "absolute"):
            self._inherit_leaf(result, values)
        return result

    def _of_bools(self, name: str, *arguments: Any) -> _Value | None:
        """None if NumPy's result would be a number."""
        name = _ON_BOOLS.get(name, name)
        if name in _LOGIC:
            return self.record(name, *map(self.mask, arguments), is_mask=True)
        if name == "where":
            condition, chosen, otherwise = map(self.mask, arguments)
            return condition & chosen | ~condition & otherwise  # type: ignore[no-any-return]
        return self.mask(arguments[0]) if name == "absolute" else None

    def _power(self, base: _Value, exponent: float) -> _Value:
        if exponent == 2:
            return self.record("square", base)
        # Apart from other constants, since it is read in float64.
        constant = "constant", exponent.hex(), "exponent"
        leaf = ("literal", exponent) if is_quick_exponent(exponent) else constant
        return self.record("power", base, self.node(leaf))

    def _beside(self, value: Any, other: Any) -> _Value:
        """One side of a comparison."""
        number = self.number(value)
        leaf = self._leaves.get(other._place) if isinstance(other, _Value) else None
        if leaf is not None and (is_weak(value) or number._place in self._weak_operands):
            return self.record(WEAK, number, leaf)
        return number

    def _inherit_leaf(self, result: _Value, choices: Sequence[Any]) -> None:
        """If all that it may be is from one array, or is held by any float type."""
        leaves = [
            self._leaves.get(each._place) if isinstance(each, _Value) else None
            for each in choices
            if not (is_weak(each) and (each == 0 or not math.isfinite(each)))
        ]
        if leaves and leaves[0] is not None and all(leaf is leaves[0] for leaf in leaves):
            self._leaves[result._place] = leaves[0]

    def finished(self, result: Any, operands: int) -> Traced:
        """With only the nodes that `result` needs."""
        needed, nodes = {self.number(result)._place}, list(self._places)
        for place, (name, *arguments) in reversed(list(enumerate(nodes))):
            if place in needed and name in PRIMITIVES:
                needed.update(arguments)
        places = {old: new for new, old in enumerate(sorted(needed))}
        kept = [nodes[old] for old in places]
        constants = [node for node in kept if node[0] == "constant"]
        inputs = [("t",), *constants, *(("operand", number) for number in range(operands))]

        def renumbered(node: Node) -> Node:
            if node[0] in PRIMITIVES:
                return node[0], *(places[old] for old in node[1:])
            return node if node[0] == "literal" else ("input", inputs.index(node))

        text = text_of([renumbered(node) for node in kept], len(constants), operands)
        return Traced(text, tuple(float.fromhex(node[1]) for node in constants))


def _is_mask(value: Any) -> bool:
    return isinstance(value, _Value) and value._is_mask


def _is_bool(value: Any) -> bool:
    return _is_mask(value) or isinstance(value, bool | np.bool_)


def _as_float(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        value = value.item()
    if isinstance(value, np.ndarray | list):
        _refuse("an array that is not one of its operands")
    if not isinstance(value, numbers.Real):
        _refuse(f"the {type(value).__name__} {brief(value)}")
    return float(value)


def _operator(name: str) -> Any:
    return lambda value, *others: value._trace.apply(name, value, *others)


def _operators(name: str) -> tuple[Any, Any]:
    return _operator(name), lambda right, left: right._trace.apply(name, left, right)


def _refused(what: str) -> Any:
    return lambda *_, **__: _refuse(what)


class _Value:
    """Stands for all elements of `t`, of an operand, or of something computed from them."""

    __slots__ = "_is_mask", "_place", "_trace"

    def __init__(self, trace: _Trace, place: int, is_mask: bool) -> None:
        self._trace, self._place, self._is_mask = trace, place, is_mask

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __neg__, __abs__, __invert__ = map(_operator, ("negative", "absolute", "invert"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, _COMPARISONS)

    __bool__ = _refused("a truth value (if, and, or, not, min, max): use np.where, & | ~")
    __float__ = __complex__ = _refused("float() or a function of the math module")
    __int__ = __index__ = _refused("int()")
    __mod__ = __rmod__ = _refused("% (mod, remainder)")
    __floordiv__ = __rfloordiv__ = _refused("// (floor_divide)")
    __xor__ = __rxor__ = _refused("^ (xor)")
    __matmul__ = __rmatmul__ = _refused("@ (matmul)")
    __round__ = _refused("round")
    __getitem__ = __iter__ = __len__ = _refused("indexing, iterating or len")
    __array__ = _refused("a conversion to an array")

    def __pos__(self) -> _Value:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # NumPy probes for its protocols
            raise AttributeError(name)
        _refuse(f"the attribute .{name}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> _Value:
        if ufunc.__name__ not in PRIMITIVES or method != "__call__":
            _refuse(f"np.{ufunc.__name__}.{method}".removesuffix(".__call__"))
        if options:
            _refuse(f"np.{ufunc.__name__} with {', '.join(options)}=")
        return self._trace.apply(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> _Value:
        if function is np.where and len(args) == 3:
            return self._trace.apply("where", *args)
        if function is not np.clip:
            _refuse(f"np.{function.__name__}" + " without values" * (function is np.where))
        given = dict(zip(("a", "min", "max", "out"), args, strict=False))
        given |= {name.removeprefix("a_"): value for name, value in kwargs.items()}
        value, low, high = (given.pop(name, None) for name in ("a", "min", "max"))
        if given:
            _refuse(f"np.clip with {', '.join(given)}=")
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        return self._trace.apply("clip", value, *bounds)


# By the identity of a function's code, which the entry keeps alive, and the operands' dtypes.
_remembered: dict[tuple[Any, ...], tuple[Step, CodeType]] = {}


def traced_step(function: Callable[..., Any], operands: tuple[Any, ...]) -> Step:
    """A plain lambda in a model's loop is traced only once."""
    if not _depends_on_its_code_alone(function):
        return _template(function, operands)._with(operands)
    key = id(function.__code__), *[getattr(each, "dtype", type(each)) for each in operands]
    if (known := _remembered.get(key)) is None:
        known = _template(function, operands), function.__code__
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if all(isinstance(each, np.ndarray | numbers.Real) for each in operands):
            _remembered[key] = known
    return known[0]._with(operands)


def _template(function: Callable[..., Any], operands: tuple[Any, ...]) -> Step:
    """The step, without the operands themselves."""
    if not callable(function):
        raise TypeError(f"function must be callable; got {brief(function)}")
    recorder, values = _Trace(), {}
    for number, operand in enumerate(operands):
        name = f"operands[{number}]"
        values[name] = recorder.operand(number, operand, f"{name} of post_ops custom")
    formula, constants = recorder.finished(function(recorder.t, *values.values()), len(values))
    shown = {"function": getattr(function, "__name__", type(function).__name__)}
    return Step("custom", shown | dict.fromkeys(values), formula, constants, (None,) * len(values))


def _depends_on_its_code_alone(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    code, names = function.__code__, function.__globals__
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    for name in code.co_names:
        if not (names[name] is np if name in names else name in _FUNCTIONS):
            return False
    return CodeType not in map(type, code.co_consts)
