"""Formulas from users' functions: the operations that they consist of, and their derivatives.

A custom formula is a list of nodes, each an operation on earlier ones; the last is the result. Its
text is its name in kernel specs and in pickles, so no operation may be renamed.
"""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._fusion.formulas import FORMULAS, ROUNDINGS, WEAK, Formula
from primnorm._simd import functions as fn
from primnorm._simd.convert import rint
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.shuffles import tree
from primnorm._simd.vector import Vector, constant, copysign, sqrt, where

# An operation's name, and the places of its arguments in the list. There are two kinds of leaf:
# ("input", n) is `t`, a constant or an operand, in that order; and ("literal", x) is an exponent.
# (WEAK, number, leaf) is a Python number that is compared with the values of that leaf.
Node = tuple[Any, ...]
Tangent = Vector | None  # a derivative, or None if that is always 0

_PREFIX = "custom "
_LONGEST_PRODUCT = 8  # factors of a whole power that is multiplied out
_MOST_NODES_IF_SHORT = 24


class Primitive(NamedTuple):
    value: Callable[..., Vector]
    # From the arguments' tangents, the result and the arguments. Without it the result has none.
    tangent: Callable[..., Tangent] | None = None
    is_long: bool = False


def _chained(tangent: Vector, slope: Any) -> Vector:
    """What does not change stays so, even where the slope is infinite."""
    return where(tangent == 0, 0, tangent * slope)


def _with_slopes(*slopes: Callable[..., Any]) -> Callable[..., Tangent]:
    """The chain rule. Each slope takes the result and the arguments."""

    def tangent(tangents: Sequence[Tangent], *values: Vector) -> Tangent:
        pairs = zip(tangents, slopes, strict=True)
        terms = [_chained(own, slope(*values)) for own, slope in pairs if own is not None]
        return tree(operator.add, terms)

    return tangent


def _picked(mask: Vector, chosen: Tangent, otherwise: Tangent) -> Tangent:
    if chosen is None and otherwise is None:
        return None
    return where(mask, 0 if chosen is None else chosen, 0 if otherwise is None else otherwise)


def _quotient_tangent(tangents: Sequence[Tangent], y: Vector, _: Vector, b: Vector) -> Tangent:
    """A sigmoid that is spelt out has a slope of 0 even where its `exp` overflows."""
    da, db = tangents
    change = da if db is None else (0 if da is None else da) - _chained(y, db)
    assert change is not None
    return _chained(change, 1 / b)


def _share(wins: Vector, a: Vector, b: Vector) -> Vector:
    """Of the gradient of a maximum or minimum. A tie splits it, as in PyTorch."""
    return where(a == b, 0.5, _as_number(wins, a))


def _as_number(mask: Vector, like: Vector) -> Vector:
    return where(mask, constant(1, like.element, like.lanes), 0)


def is_quick_exponent(exponent: float) -> bool:
    """Whether products or a square root give such a power, and so repay a kernel of its own."""
    return abs(exponent) == 0.5 or (abs(exponent) <= _LONGEST_PRODUCT and exponent % 1 == 0)


def _power(base: Vector, exponent: Any) -> Vector:
    """`exponent` is a vector, perhaps of float64, or a literal."""
    if not isinstance(exponent, Vector):
        if exponent == 0:
            return constant(1, base.element, base.lanes)
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else 1 / sqrt(base)
        if is_quick_exponent(exponent):
            return tree(operator.mul, [base if exponent > 0 else 1 / base] * int(abs(exponent)))
        exponent = constant(exponent, FLOAT64, base.lanes)
    is_even = rint(exponent * 0.5) * 2 == exponent
    of_minus_one = where(rint(exponent) == exponent, 2 * _as_number(is_even, base) - 1, math.nan)
    is_one = (exponent == 0) | (base == 1) | ((base == -1) & (abs(exponent) == math.inf))
    return where(is_one, 1, fn.power(base, exponent, of_minus_one))


def _slope_in_base(_: Vector, base: Vector, exponent: Any) -> Any:
    if isinstance(exponent, Vector):
        return _chained(exponent.astype(base.element), _power(base, exponent - 1))
    return exponent and exponent * _power(base, exponent - 1)


def _logarithm(base: int) -> Primitive:
    slope = _with_slopes(lambda y, a: 1 / math.log(base) / a)
    return Primitive(lambda a: fn.log(a, base), slope, is_long=True)


_maximum, _minimum = FORMULAS["maximum"].value, FORMULAS["minimum"].value

PRIMITIVES = {
    "add": Primitive(operator.add, _with_slopes(lambda *_: 1, lambda *_: 1)),
    "subtract": Primitive(operator.sub, _with_slopes(lambda *_: 1, lambda *_: -1)),
    "multiply": Primitive(operator.mul, _with_slopes(lambda y, a, b: b, lambda y, a, b: a)),
    "divide": Primitive(operator.truediv, _quotient_tangent),
    "negative": Primitive(operator.neg, _with_slopes(lambda *_: -1)),
    "power": Primitive(
        _power, _with_slopes(_slope_in_base, lambda y, a, b: _chained(y, fn.log(a))), is_long=True
    ),
    "square": Primitive(lambda a: a * a, _with_slopes(lambda y, a: 2 * a)),
    "sqrt": Primitive(sqrt, _with_slopes(lambda y, a: 0.5 / y)),
    "absolute": Primitive(
        abs, _with_slopes(lambda y, a: _as_number(a > 0, a) - _as_number(a < 0, a))
    ),
    "exp": Primitive(fn.exp, _with_slopes(lambda y, a: y), is_long=True),
    "log": Primitive(fn.log, _with_slopes(lambda y, a: 1 / a), is_long=True),
    "expm1": Primitive(fn.expm1_anywhere, _with_slopes(lambda y, a: fn.exp(a)), is_long=True),
    "log1p": Primitive(fn.log1p, _with_slopes(lambda y, a: 1 / (1 + a)), is_long=True),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "floor": Primitive(lambda a: where(rint(a) > a, rint(a) - 1, rint(a))),
    "ceil": Primitive(lambda a: copysign(where(rint(a) < a, rint(a) + 1, rint(a)), a)),
    "rint": Primitive(rint),
    "sign": Primitive(lambda a: where(a > 0, 1, where(a < 0, -1, abs(a)))),
    "tanh": Primitive(
        fn.tanh,
        _with_slopes(lambda y, a: 4 * fn.sigmoid(2 * a) * fn.sigmoid(-2 * a)),
        is_long=True,
    ),
    "maximum": Primitive(
        _maximum,
        _with_slopes(lambda y, a, b: _share(a > b, a, b), lambda y, a, b: _share(b > a, a, b)),
    ),
    "minimum": Primitive(
        _minimum,
        _with_slopes(lambda y, a, b: _share(a < b, a, b), lambda y, a, b: _share(b < a, a, b)),
    ),
    "clip": Primitive(
        lambda a, low, high: _minimum(_maximum(a, low), high),
        lambda d, y, a, low, high: _picked(y == a, d[0], _picked(y == high, d[2], d[1])),
    ),
    "where": Primitive(where, lambda d, y, mask, a, b: _picked(mask, d[1], d[2])),
    "less": Primitive(operator.lt),
    "less_equal": Primitive(operator.le),
    "greater": Primitive(operator.gt),
    "greater_equal": Primitive(operator.ge),
    "equal": Primitive(operator.eq),
    "not_equal": Primitive(operator.ne),
    "isnan": Primitive(lambda a: a != a),
    "isinf": Primitive(lambda a: abs(a) == math.inf),
    "isfinite": Primitive(lambda a: abs(a) < math.inf),
    "bitwise_and": Primitive(operator.and_),
    "bitwise_or": Primitive(operator.or_),
    "invert": Primitive(operator.invert),
    "as_mask": Primitive(lambda a: a != 0),
    "as_number": Primitive(_as_number),
    **{name: Primitive(rounding) for name, rounding in ROUNDINGS.items()},
}


def text_of(nodes: Sequence[Node], constants: int, operands: int) -> str:
    return _PREFIX + json.dumps([constants, operands, nodes], separators=(",", ":"))


def _values(nodes: Sequence[Node], inputs: Sequence[Vector]) -> list[Any]:
    values: list[Any] = []
    for name, *arguments in nodes:
        if name in PRIMITIVES:
            values.append(PRIMITIVES[name].value(*(values[i] for i in arguments)))
        else:
            values.append(inputs[arguments[0]] if name == "input" else arguments[0])
    return values


def _gradient(nodes: Sequence[Node], varied: int, g: Vector, *inputs: Vector) -> Vector:
    """In forward mode, so that a NaN on the side that `where` drops stays there."""
    values, tangents = _values(nodes, inputs), list[Tangent]()
    for (name, *arguments), value in zip(nodes, values, strict=True):
        tangent = None
        if name == "input" and arguments == [varied]:
            tangent = constant(1, g.element, g.lanes)
        elif name in PRIMITIVES and (rule := PRIMITIVES[name].tangent):
            own = [tangents[i] for i in arguments]
            if any(each is not None for each in own):
                tangent = rule(own, value, *(values[i] for i in arguments))
        tangents.append(tangent)
    if (slope := tangents[-1]) is None:
        return constant(0, g.element, g.lanes)
    return _chained(slope, g)


def formula_of(name: str) -> Formula:
    """A built-in formula by its name, or a custom one by its text."""
    return _parsed(name) if name.startswith(_PREFIX) else FORMULAS[name]


def for_types(formula: str, types: Sequence[Format | None]) -> str:
    """The formula that rounds its weak numbers to these types of `t` and of its operands.

    None stands for values that have been computed, and so never were of a narrower type.
    """
    names = [each.name if each and each.name in ROUNDINGS else WEAK for each in types]
    if WEAK not in formula or not formula.startswith(_PREFIX):
        return formula.replace(WEAK, names[0])
    constants, operands, nodes = json.loads(formula.removeprefix(_PREFIX))
    for node in nodes:
        if node[0] == WEAK and (name := names[max(0, nodes[node[2]][1] - constants)]) != WEAK:
            node[:] = name, node[1]
    return text_of(nodes, constants, operands)


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Formula:
    constants, operands, nodes = json.loads(text.removeprefix(_PREFIX))
    exponents = (nodes[arguments[1]] for name, *arguments in nodes if name == "power")
    exact = {leaf[1] - 1 for leaf in exponents if leaf[0] == "input" and 0 < leaf[1] <= constants}
    has_long_parts = any(name in PRIMITIVES and PRIMITIVES[name].is_long for name, *_ in nodes)
    return Formula(
        lambda *inputs: _values(nodes, inputs)[-1],
        functools.partial(_gradient, nodes, 0),
        tuple(functools.partial(_gradient, nodes, 1 + constants + i) for i in range(operands)),
        is_long=has_long_parts or len(nodes) > _MOST_NODES_IF_SHORT,
        own_types=tuple(exact),  # a float32 exponent would be too coarse for a large base
    )
