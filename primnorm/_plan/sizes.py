"""Integers that remember how they were computed, so that one plan serves many sizes.

A planner is ordinary Python, but an input's sizes reach it as `Expression`s. Arithmetic on them is
recorded, and native code repeats it for each later call. An `if` on one records a *guard*: the plan
then serves only calls that would take the same branch. `&`, `|`, `minimum`, `maximum` and `where`
decide without a guard, and `int(size)` limits the plan to that very size.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
from collections.abc import Iterator
from typing import Any

Size = Any  # an int or an `Expression`. A condition is 0 or 1


class Level(enum.IntEnum):
    """When a value is known."""

    INPUTS = 0
    ALLOCATION = 1
    TILE = 2
    INVOCATION = 3


_MEANINGS: dict[str, Any] = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "<": lambda a, b: int(a < b),
    "==": lambda a, b: int(a == b),
}


class Expression:
    """A symbol, or an operator on two sizes. Equal formulas within a trace are one object."""

    __slots__ = (
        "coefficient",
        "factors",
        "is_positive",
        "key",
        "level",
        "operands",
        "operator",
        "product",
        "value",
    )
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # NumPy's integers then leave their arithmetic to us

    def __init__(
        self, value: int, level: Level, operator: str = "", operands: tuple[Size, ...] = ()
    ) -> None:
        self.value = value  # in the call that is being planned, at its first tile
        self.level, self.operator, self.operands = level, operator, operands
        self.key = object()
        self.is_positive = False  # known to be, as an array's sizes are
        # It is `coefficient * product`. Equal products are found whatever their factors' order.
        self.coefficient = 1
        self.factors: tuple[int, ...] = (id(self.key),)
        self.product: Expression | None = None  # if that is not the expression itself

    def __add__(self, other: Size) -> Size:
        return self if same(other, 0) else _apply("+", self, other)

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return self if same(other, 0) else 0 if other is self else _apply("-", self, other)

    def __rsub__(self, other: Size) -> Size:
        return _apply("-", other, self)

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        if self._product.is_positive:
            return self if self.coefficient > 0 else -self
        return maximum(self, -self)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Expression):
            return _multiple(self._product, self.coefficient * int(other))
        factors, nodes = tuple(sorted(self.factors + other.factors)), _trace.get().nodes
        if factors not in nodes:
            nodes[factors] = _apply("*", self._product, other._product)
            nodes[factors].factors = factors
            nodes[factors].is_positive = self._product.is_positive and other._product.is_positive
        return _multiple(nodes[factors], self.coefficient * other.coefficient)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        if not isinstance(other, Expression) and self.coefficient % other == 0:
            return _multiple(self._product, self.coefficient // other)
        return _apply("//", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _apply("//", other, self)

    def __mod__(self, other: Size) -> Size:
        is_multiple = not isinstance(other, Expression) and self.coefficient % other == 0
        return 0 if is_multiple else _apply("%", self, other)

    def __rmod__(self, other: Size) -> Size:
        return _apply("%", other, self)

    def __lt__(self, other: Size) -> Size:
        return other is not self and _apply("<", self, other)

    def __gt__(self, other: Size) -> Size:
        return other is not self and _apply("<", other, self)

    def __le__(self, other: Size) -> Size:
        return 1 - (self > other) if isinstance(other, Expression) else self < other + 1

    def __ge__(self, other: Size) -> Size:
        return 1 - (self < other) if isinstance(other, Expression) else self > other - 1

    def __eq__(self, other: Size) -> Size:
        return other is self or _apply("==", self, other)

    def __ne__(self, other: Size) -> Size:
        return 1 - (self == other)

    def __and__(self, other: Size) -> Size:
        return minimum(self, other) if isinstance(other, Expression) else self if other else False

    def __or__(self, other: Size) -> Size:
        return maximum(self, other) if isinstance(other, Expression) else True if other else self

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        """The answer for the call that is being planned. Later calls must give the same."""
        if self.operator == "-" and same(self.operands[0], 1) and self.operands[1].operator == "==":
            return not self.operands[1]  # this is how `!=` is recorded
        if self.operator not in ("==", "<"):  # any other number is true unless it is 0
            return not _apply("==", self, 0)
        if self.operator == "==" and self.value:
            _require(*self.operands)  # in this form, linking can see that it fixes a size
        else:
            _require(self, self.value)
        return bool(self.value)

    def __index__(self) -> int:
        _require(self, self.value)
        return self.value

    def define(self, size: Size) -> None:
        """Give a symbol its meaning, after it has been used."""
        self.operator, self.operands = "+", (size, 0)

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def _product(self) -> Expression:
        return self if self.product is None else self.product


class Trace:
    """The formulas and guards of one plan."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Expression] = {}
        self.guards: dict[Any, tuple[Size, Size]] = {}  # pairs that must be equal, in order


_trace = contextvars.ContextVar[Trace]("trace")

# What the executor sets.
WORKSPACE, ZEROED_WORKSPACE = Expression(0, Level.ALLOCATION), Expression(0, Level.ALLOCATION)
SCRATCH, CHUNK, TILE = (Expression(0, Level.TILE) for _ in range(3))
INVOCATION = Expression(0, Level.INVOCATION)


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    token = _trace.set(trace := Trace())
    try:
        yield trace
    finally:
        _trace.reset(token)


def key_of(size: Size) -> Any:
    """Hashable, and equal for sizes that are `same`."""
    return size.key if isinstance(size, Expression) else size


def value_of(size: Size) -> int:
    """Without a guard, so only to show it."""
    return size.value if isinstance(size, Expression) else int(size)


def is_fixed(size: Size) -> bool:
    return not isinstance(size, Expression)


def same(left: Size, right: Size) -> bool:
    """Whether two sizes are equal in every call. It needs no guard."""
    if isinstance(left, Expression) or isinstance(right, Expression):
        return left is right
    return bool(left == right)


def _apply(operator: str, left: Size, right: Size) -> Any:
    nodes = _trace.get().nodes
    key = operator, key_of(left), key_of(right)
    if (node := nodes.get(key)) is None:
        level = max(getattr(left, "level", Level.INPUTS), getattr(right, "level", Level.INPUTS))
        value = _MEANINGS[operator](value_of(left), value_of(right))
        node = nodes[key] = Expression(value, level, operator, (left, right))
    return node


def _multiple(product: Expression, coefficient: int) -> Size:
    if coefficient in (0, 1):
        return product if coefficient else 0
    node = _apply("*", product, coefficient)
    node.coefficient, node.factors, node.product = coefficient, product.factors, product
    return node


def _require(left: Size, right: Size) -> None:
    if any(getattr(side, "level", Level.INPUTS) != Level.INPUTS for side in (left, right)):
        raise TypeError("a plan cannot branch on what differs from tile to tile; use `where`")
    _trace.get().guards.setdefault((key_of(left), key_of(right)), (left, right))


def _extreme(operator: str, left: Size, right: Size) -> Size:
    if is_fixed(left) and is_fixed(right):
        return _MEANINGS[operator](left, right)
    return left if left is right else _apply(operator, left, right)


def minimum(*sizes: Size) -> Size:
    return functools.reduce(functools.partial(_extreme, "min"), sizes)


def maximum(*sizes: Size) -> Size:
    return functools.reduce(functools.partial(_extreme, "max"), sizes)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def where(condition: Size, chosen: Size, otherwise: Size) -> Size:
    if is_fixed(condition):
        return chosen if condition else otherwise
    return condition * (chosen - otherwise) + otherwise


def ceil_div(size: Size, divisor: Size) -> Size:
    if is_fixed(divisor) and same(size % divisor, 0):
        return size // divisor
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


def even_tile(size: Size, about: Size) -> Size:
    """A tile of at most `about` that leaves no small remainder."""
    return ceil_div(size, ceil_div(size, maximum(1, about)))
