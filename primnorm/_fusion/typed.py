"""Formulas whose casts are all spelt out: their text, and their values and gradients in a kernel.

A formula is a list of nodes. Each is a primitive's name and the places of its arguments in the
list; or ("input", n) for an operand; or ("literal", x) for an exponent. Its text names it in kernel
specs.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from primnorm._fusion.formulas import FORMULAS, Formula
from primnorm._fusion.primitives import LONG, PRIMITIVES, Tangent, chained, cost_of
from primnorm._fusion.promotion import Node
from primnorm._simd.formats import MASK
from primnorm._simd.vector import Vector, constant

_MOST_COST_IF_SHORT = 24


class Typed(NamedTuple):
    nodes: Sequence[Node]
    results: Sequence[int]  # their places
    inputs: int
    numbers: int = 0  # in a post-op: so many inputs after `t` are constants

    def text(self, name: str) -> str:
        """The `name` is what `explain` shows."""
        return f"{name} {json.dumps(self, separators=(',', ':'))}"

    @property
    def costs(self) -> list[int]:
        def cost(name: str, *places: int) -> int:
            last = self.nodes[places[-1]]
            return cost_of(name, last[1] if last[0] == "literal" else None)

        return [cost(*node) for node in self.nodes if node[0] in PRIMITIVES]

    @property
    def long_parts(self) -> int:
        """How many post-ops with long formulas it is like."""
        costs = self.costs
        return max(sum(cost >= LONG for cost in costs), sum(costs) > _MOST_COST_IF_SHORT)

    def values(self, inputs: Sequence[Vector]) -> list[Any]:
        values: list[Any] = []
        for name, *arguments in self.nodes:
            if name in PRIMITIVES:
                values.append(PRIMITIVES[name].value(*(values[i] for i in arguments)))
            else:
                values.append(inputs[arguments[0]] if name == "input" else arguments[0])
        return values

    def evaluate(self, inputs: Sequence[Vector]) -> list[Vector]:
        values = self.values(inputs)
        return [values[place] for place in self.results]

    def gradient(self, varied: int, g: Vector, *inputs: Vector) -> Vector:
        """In forward mode, so that a NaN on the side that `where` drops stays there."""

        def like_g(value: Any) -> Any:
            is_number = isinstance(value, Vector) and value.element != MASK
            return value.astype(g.element) if is_number else value

        values, tangents = self.values(inputs), list[Tangent]()
        for (name, *arguments), value in zip(self.nodes, values, strict=True):
            tangent = None
            if name == "input" and arguments == [varied]:
                tangent = constant(1, g.element, g.lanes)
            elif name in PRIMITIVES and (rule := PRIMITIVES[name].tangent):
                own, operands = [tangents[i] for i in arguments], [values[i] for i in arguments]
                is_rounded = value.element == MASK or (
                    name.startswith("as ") and operands[0].is_float > value.is_float
                )
                if not is_rounded and any(each is not None for each in own):
                    tangent = rule(own, *map(like_g, (value, *operands)))
            tangents.append(tangent)
        if (slope := tangents[self.results[0]]) is None:
            return constant(0, g.element, g.lanes)
        return chained(slope, g)


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Typed:
    return Typed(*json.loads(text.partition(" ")[2]))


def formula_of(name: str) -> Formula:
    """A built-in post-op by its name, or a typed formula by its text."""
    if name in FORMULAS:
        return FORMULAS[name]
    typed = parsed(name)
    gradient, *others = (functools.partial(typed.gradient, i) for i in range(typed.inputs))
    others = others[typed.numbers :]
    return Formula(
        lambda *inputs: typed.evaluate(inputs)[0], gradient, tuple(others), typed.long_parts > 0
    )
