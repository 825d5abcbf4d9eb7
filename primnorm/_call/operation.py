"""An operation: one function with its options, but not its arrays. It checks and plans calls."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from primnorm import dispatch
from primnorm._args.coerce import as_out, as_real
from primnorm._plan import tuning
from primnorm._plan.arrays import Input
from primnorm._plan.builder import Arrays, Builder, Output, Plan
from primnorm._plan.sizes import tracing
from primnorm._runtime.default_arithmetic import DefaultArithmetic

T = TypeVar("T")


class Operation:
    """A subclass is a dataclass of the options. Equal options share one object: see `shared`."""

    names: ClassVar[tuple[str, ...]]  # of the arrays. Any more are operands of post-ops
    written: ClassVar[tuple[str, ...]] = ("out",)

    def __post_init__(self) -> None:
        self.programs: tuple[Any, ...] = ()  # the newest first
        self.is_careful = False
        self._careful: Operation | None = None

    def on(self, *arrays: Any) -> Any:
        """The `Call` that a public function returns. Its caller gets the result instead."""
        return self, arrays

    def careful(self) -> Operation:
        """Its twin for extreme data, whose plans are slower and never ask for a retry."""
        if self._careful is None:
            twin = copy.copy(self)
            twin.programs, twin.is_careful = (), True
            self._careful = twin
        return self._careful

    @property
    def retries_ordinary_data(self) -> bool:
        """Whether data as plain as a constant needs the careful twin, so `prepare` compiles it."""
        return False

    @property
    def careful_programs(self) -> tuple[Any, ...]:
        """For native code."""
        return self.careful().programs

    def build(self, builder: Builder) -> None:
        """Check the call, and plan it."""
        raise NotImplementedError

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        """The function's result, from the plan's outputs. A lone array needs no finishing."""
        return outputs[0]

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        """An argument as a plain array that kernels can read or write."""
        return as_out(value, name) if name in self.written else as_real(value, name)

    def names_of(self, arrays: Arrays) -> list[str]:
        operands = (operand_name(i) for i in range(len(arrays) - len(self.names)))
        return [*self.names[: len(arrays)], *operands]

    def usable(self, arrays: Arrays) -> Arrays:
        with DefaultArithmetic():
            return tuple(
                None if value is None else self.convert(name, value, arrays)
                for name, value in zip(self.names_of(arrays), arrays, strict=True)
            )

    def plan(self, arrays: Arrays) -> Plan:
        """For usable arrays. Nothing is compiled, and nothing runs."""
        return self._built(arrays, None).plan

    def outputs(self, arrays: Arrays) -> list[Output]:
        """Quicker than a `plan`. Only the arrays' shapes and dtypes matter."""
        return self._built(arrays, None, only_checks=True).plan.outputs

    def plans_for_any_size(self, arrays: Arrays) -> Iterator[Plan]:
        """One for each combination of size classes. They serve only to list their kernels."""
        script: list[bool] = []
        while True:
            yield (builder := self._built(arrays, script)).plan
            script = builder.size_classes
            while script and script[-1]:
                script.pop()
            if not script:
                return
            script[-1] = True

    def _built(
        self, arrays: Arrays, script: Sequence[bool] | None, only_checks: bool = False
    ) -> Builder:
        names = self.names_of(arrays)
        inputs = [
            None if array is None else Input(array, name in self.written)
            for name, array in zip(names, arrays, strict=True)
        ]
        with tracing() as trace, DefaultArithmetic():
            builder = Builder(Plan(dispatch.target(), inputs), names, arrays, script)
            builder.only_checks = only_checks
            self.build(builder)
            builder.check_overlaps(self.written)
        builder.plan.guards = list(trace.guards.values())
        return builder


def operand_name(number: int) -> str:
    return f"operand{number}"


def shared(kind: Callable[..., T]) -> Callable[..., T]:
    """The constructor, but for equal options it returns the same operation, with its programs."""
    return functools.lru_cache(maxsize=tuning.MOST_OPERATIONS)(kind)


Call = tuple[Operation, Arrays]
