"""A post-op, as a value."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from primnorm._core.coerce import Array
from primnorm._core.display import html_table, summary

MOST_STEPS = 32


class StepKind(NamedTuple):
    """What a plan may know of a step. Its constants go into the plan, never into a kernel."""

    formula: str
    constants: tuple[float, ...]
    operands: int
    signs: tuple[float, ...]  # of the constants, since -0.0 equals 0.0

    @property
    def name(self) -> str:
        return self.formula.partition(" ")[0]


class Step:
    """One post-op. The functions of `primnorm.post` make them."""

    __module__ = "primnorm.post"
    __slots__ = "_arguments", "_kind", "_name", "_operands"

    def __init__(
        self,
        name: str,
        arguments: dict[str, Any],
        formula: str | None = None,
        constants: tuple[float, ...] | None = None,
        operands: tuple[Array, ...] = (),
    ) -> None:
        self._name, self._arguments, self._operands = name, arguments, operands
        if constants is None:
            constants = () if operands else tuple(arguments.values())
        signs = tuple(math.copysign(1, constant) for constant in constants)
        self._kind = StepKind(formula or name, constants, len(operands), signs)

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self._kind
        return Step, (self._name, self._arguments, kind.formula, kind.constants, self._operands)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value}' for name, value in self._shown())})"

    def _repr_html_(self) -> str:
        return html_table(f"post.{self._name}", self._shown())

    def _shown(self) -> list[tuple[str, str]]:
        return [
            (name, summary(value) if isinstance(value, np.ndarray) else repr(value))
            for name, value in self._arguments.items()
        ]


# The post-ops that need no arguments, and so may be given by name. `primnorm.post` fills it.
BY_NAME: dict[str, Step] = {}
