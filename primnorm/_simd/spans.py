"""Which lanes of a row a load or store takes, and the loops that cover a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primnorm._simd.control import State, carry, choose, update_if
from primnorm._simd.memory import first_lanes
from primnorm._simd.spec import RowShape
from primnorm._simd.vector import Traced, Vector, any_true, index, minimum, where


@dataclass
class Span(Traced):
    """`width` consecutive pixels of a row, of which only `left` may exist."""

    start: Vector
    left: Any  # a scalar; or None, if all of them do
    width: int

    @property
    def count(self) -> Vector:
        return index(self.width) if self.left is None else minimum(self.left, self.width)

    def branch(self, if_whole: Callable[[], Any], if_partial: Callable[[], Any]) -> Any:
        if self.left is None:
            return if_whole()
        return choose(self.left >= self.width, if_whole, if_partial)

    def keep(self, value: Vector, otherwise: Any = 0) -> Vector:
        """`value`, with `otherwise` in the lanes that do not exist."""

        def masked() -> Vector:
            exists = first_lanes(value.lanes, self.left * (value.lanes // self.width))
            return where(exists, value, otherwise)

        return self.branch(lambda: value, masked)  # type: ignore[no-any-return]

    def any(self, mask: Vector) -> Vector:
        """Whether it holds in a lane that exists."""
        if self.left is not None:
            mask &= first_lanes(mask.lanes, self.count * (mask.lanes // self.width))
        return any_true(mask)

    def scaled(self, factor: int) -> Span:
        """The same place in a row that is `factor` times as long."""
        left = None if self.left is None else self.left * factor
        return Span(self.start * factor, left, self.width * factor)


Body = Callable[[Span, State], State]


def span(start: Any, stop: Any, width: int) -> Span:
    return Span(index(start), index(stop) - start, width)


def whole(start: Any, width: int) -> Span:
    return Span(index(start), None, width)


def overlapping(start: Any, stop: Any, width: int, may_repeat: Any = None) -> Span:
    """Like `span`, but a row's last vector moves back to be whole, and so repeats some pixels.

    With `may_repeat`, only if that is not 0.
    """
    fits = index(stop) >= width
    last = where(fits if may_repeat is None else fits & (may_repeat != 0), stop - width, stop)
    return span(minimum(index(start), last), stop, width)


def unrolled_part(row: RowShape, length: Vector) -> Vector:
    """How much of a row the unrolled loop takes. One of known length is all tail."""
    if row.length is not None:
        return index(0)
    return length // row.unrolled_width * row.unrolled_width


def over_tail(
    row: RowShape, length: Vector, state: State, body: Body, widens: bool = False
) -> State:
    """Run `body` on the vectors after a row's unrolled part; if they are known, without a loop.

    It `widens` them for a body that takes any width, since narrowing packs several at once.
    """
    start, width = unrolled_part(row, length), row.width
    if (tail := row.length or row.tail) is not None:
        offset = 0
        while offset < tail:
            taken = max(row.unrolled_width, 2 * width) if widens else width
            while taken > width and offset + taken > tail:
                taken = taken // (2 * width) * width
            is_whole = offset + taken <= tail
            state = body(
                whole(start + offset, taken) if is_whole else span(offset, tail, width), state
            )
            offset += taken
        return state

    # The partial vector stays out of the loop, so that its mask is the same for all rows.
    stop = length // width * width
    if row.unrolled_width > width:
        state = carry(start, stop, width, state, lambda i, state: body(whole(i, width), state))
    last = Span(stop, length - stop, width)
    return update_if(stop < length, state, lambda state: body(last, state))


def over_unrolled(row: RowShape, start: Any, stop: Vector, state: State, body: Body) -> State:
    """Run `body` on the unrolled vectors of a range."""
    if row.length is not None:
        return state
    width = row.unrolled_width
    return carry(start, stop, width, state, lambda i, state: body(whole(i, width), state))


def over_row(row: RowShape, length: Vector, state: State, body: Body, may_repeat: Any) -> State:
    """Run `body` on every vector of a row. If `may_repeat` is not 0, the last may overlap."""
    width, unrolled, may_repeat = row.width, row.unrolled_width, index(may_repeat)
    if row.length is not None or row.tail is not None:
        state = over_unrolled(row, 0, unrolled_part(row, length), state, body)
        return over_tail(row, length, state, body, widens=True)
    # One more unrolled vector is quicker than several narrow ones.
    stop = unrolled_part(row, length)
    most_left = width if unrolled > width else 0
    stop = where((may_repeat != 0) & (stop > 0) & (length - stop > most_left), length, stop)

    def unrolled_step(i: Vector, state: State) -> State:
        return body(whole(minimum(i, length - unrolled), unrolled), state)

    def narrow_step(i: Vector, state: State) -> State:
        return body(whole(minimum(i, length - width), width), state)

    state = carry(0, stop, unrolled, state, unrolled_step)
    whole_part = length // width * width
    end = where((may_repeat != 0) & (length >= width), length, whole_part)
    if unrolled > width:
        state = carry(stop, end, width, state, narrow_step)
    last = Span(whole_part, length - whole_part, width)
    return update_if(end < length, state, lambda state: body(last, state))


def each_vector(
    row: RowShape, length: Vector, action: Callable[[Span], Any], may_repeat: Any
) -> None:
    """`over_row`, without a state."""

    def stateless(at: Span, _: State) -> State:
        action(at)
        return ()

    over_row(row, length, (), stateless, may_repeat)
