"""Which lanes of a row a load or store takes, and the steps that finish a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primnorm._runtime.frame import KernelSpec
from primnorm._simd.control import State, carry, choose
from primnorm._simd.memory import first_lanes
from primnorm._simd.vector import Vector, index, maximum, minimum, where


@dataclass
class Span:
    """`steps` consecutive steps of the innermost loop, of which only `left` may exist."""

    start: Vector
    left: Any  # None if all of them do; an int if it is known to be fewer; else a scalar
    steps: int

    @property
    def count(self) -> Vector:
        return index(self.steps) if self.left is None else minimum(index(self.left), self.steps)

    def branch(self, if_whole: Callable[[], Any], if_partial: Callable[[], Any]) -> Any:
        if isinstance(self.left, Vector):
            return choose(self.left >= self.steps, if_whole, if_partial)
        return if_whole() if self.left is None else if_partial()

    def keep(self, value: Vector, otherwise: Any = 0) -> Vector:
        """`value`, with `otherwise` in the lanes that do not exist."""

        def masked() -> Vector:
            exists = first_lanes(value.lanes, index(self.left * (value.lanes // self.steps)))
            return where(exists, value, otherwise)

        return self.branch(lambda: value, masked)  # type: ignore[no-any-return]


def span(start: Any, stop: Any, steps: int) -> Span:
    return Span(index(start), index(stop) - start, steps)


def whole(start: Any, steps: int) -> Span:
    return Span(index(start), None, steps)


def known(start: Any, left: int, steps: int) -> Span:
    return Span(index(start), left if left < steps else None, steps)


def overlapping(start: Any, stop: Any, steps: int, may_repeat: Any = None) -> Span:
    """Like `span`, but a row's last vector moves back to be whole, and so repeats some steps.

    With `may_repeat`, only if that holds.
    """
    moved = maximum(minimum(index(start), stop - steps), 0)
    return span(moved if may_repeat is None else where(may_repeat, moved, start), stop, steps)


def over_tail(
    spec: KernelSpec,
    start: Vector,
    stop: Vector,
    state: State,
    body: Callable[[Span, State], State],
    may_repeat: Vector | None = None,
) -> State:
    """Run `body` on the narrow steps after a row's last wide one; if known, without a loop.

    `may_repeat` is for a body that takes any steps, and says if it may take some twice.
    """
    narrow = spec.narrow
    if spec.tail is not None:
        pairs = 0 if may_repeat is None or spec.wide % (2 * narrow) else spec.tail // (2 * narrow)
        for offset in range(0, 2 * narrow * pairs, 2 * narrow):  # narrowing packs two at once
            state = body(whole(start + offset, 2 * narrow), state)
        for offset in range(2 * narrow * pairs, spec.tail, narrow):
            state = body(known(start + offset, spec.tail - offset, narrow), state)
        return state

    def step(i: Vector, state: State) -> State:
        repeats = may_repeat is not None
        return body(
            overlapping(i, stop, narrow, may_repeat) if repeats else span(i, stop, narrow), state
        )

    return carry(start, stop, narrow, state, step)
