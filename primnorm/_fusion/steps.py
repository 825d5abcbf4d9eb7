"""A post-op, as a value."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from primnorm._args.coerce import Array, as_real
from primnorm._args.display import html_table, summary
from primnorm._args.keys import keyed
from primnorm._call.execution import RECORDS_CALLS
from primnorm._fusion.custom import PREFIX, custom_of, number_storage, packed_numbers
from primnorm._fusion.formulas import FORMULAS

MOST_STEPS = 32
_FLOAT32 = np.dtype(np.float32)


class StepKind(NamedTuple):
    """What a plan may know of a step. Its constants go into the plan, never into a kernel."""

    formula: str
    constants: tuple[float, ...]
    operands: int
    signs: tuple[float, ...] = ()  # of the constants, since -0.0 equals 0.0
    # A traced formula's constants come in an array instead: the index and the type of each.
    numbers: tuple[tuple[int, str], ...] = ()

    @property
    def name(self) -> str:
        return self.formula.partition(" ")[0]

    @property
    def is_traced(self) -> bool:
        """Then its operands keep their own types."""
        return self.formula not in FORMULAS


@functools.lru_cache(maxsize=256)
def _custom_kind(formula: str) -> tuple[StepKind, tuple[str, ...]]:
    custom = custom_of(formula)
    storages = tuple(map(number_storage, custom.constants))
    return StepKind(formula, (), len(custom.operands), (), tuple(enumerate(storages))), storages


@keyed
class Step:
    """One post-op. The functions of `primnorm.post` make them."""

    __module__ = "primnorm.post"
    __slots__ = "_arguments", "_constants", "_key_parts", "_kind", "_name", "_numbers", "_operands"

    def __init__(
        self,
        name: str,
        arguments: dict[str, Any],
        formula: str | None = None,
        constants: tuple[float, ...] | None = None,
        operands: tuple[Array | None, ...] = (),
    ) -> None:
        self._name, self._arguments = name, arguments
        self._operands: tuple[Any, ...] = operands
        if constants is None:
            constants = () if operands else tuple(arguments.values())
        self._constants = constants
        self._numbers: tuple[Array, ...] = ()
        if formula and formula.startswith(PREFIX):
            self._kind, storages = _custom_kind(formula)
            self._numbers = (packed_numbers(storages, constants),) if constants else ()
        else:
            signs = tuple(math.copysign(1, constant) for constant in constants)
            self._kind = StepKind(formula or name, constants, len(operands), signs)
        self._key_parts = self._kind.formula, *self._kind.constants, *self._numbers, *operands

    def _with(self, operands: tuple[Any, ...]) -> Step:
        """The same step on other operands. Models make these in every layer, so it is quick."""
        for operand in operands:
            if type(operand) is not np.ndarray or operand.dtype is not _FLOAT32:
                names = [f"{key} of post_ops {self._name}" for key in self._operand_keys]
                operands = tuple(map(as_operand, operands, names))
                break
        return self._holding(operands)

    def _holding(self, operands: tuple[Any, ...]) -> Step:
        step = object.__new__(Step)
        step._name, step._arguments, step._kind = self._name, self._arguments, self._kind
        step._constants, step._numbers, step._operands = self._constants, self._numbers, operands
        step._key_parts = self._key_parts[: len(self._key_parts) - len(operands)] + operands
        return step

    @property
    def _operand_keys(self) -> list[str]:
        """They are the last of its arguments."""
        return list(self._arguments)[len(self._arguments) - self._kind.operands :]

    @property
    def _all_arguments(self) -> dict[str, Any]:
        return self._arguments | dict(zip(self._operand_keys, self._operands, strict=False))

    def __reduce__(self) -> tuple[Any, ...]:
        formula = self._kind.formula
        return Step, (self._name, self._all_arguments, formula, self._constants, self._operands)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value}' for name, value in self._shown())})"

    def _repr_html_(self) -> str:
        return html_table(f"post.{self._name}", self._shown())

    def _shown(self) -> list[tuple[str, str]]:
        return [
            (name, summary(value) if isinstance(value, np.ndarray) else repr(value))
            for name, value in self._all_arguments.items()
        ]


def as_operand(value: Any, name: str) -> Any:
    """An integer that float32 holds becomes a float, since an int64 would need float64.

    A Dask array stays lazy: `primnorm.dask` cuts it up, and any other call computes it.
    So does a value within `fuse`.
    """
    if hasattr(type(value), RECORDS_CALLS):
        return value
    if hasattr(value, "__dask_graph__") and isinstance(getattr(value, "chunks", None), tuple):
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        whole = int(value)
        if whole.bit_length() <= 64 and float(np.float32(whole)) == whole:
            value = float(whole)
    return as_real(value, name)


# The post-ops that need no arguments, and so may be given by name. `primnorm.post` fills it.
BY_NAME: dict[str, Step] = {}
