"""What all pooling kernels share: taking a partial, delivering one, and the loop over a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

from primnorm._fusion.epilogue import Epilogue, fastmath_with, store
from primnorm._pool.kernels.reducer import Load, Partial, Reducer
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, when
from primnorm._simd.formats import INT32, INT64
from primnorm._simd.memory import opaque
from primnorm._simd.pointer import Pointer
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.shuffles import split
from primnorm._simd.spans import Body, Span, over_row, overlapping, span, whole
from primnorm._simd.spec import CACHE_LINE, Operand, Record
from primnorm._simd.vector import Vector, any_true, constant, iota, minimum, where


class Delivery(Record):
    """Where a pass stores: the parts of its partials for the next, or the call's results."""

    epilogue: Epilogue | None  # for the first of them. A backward pass needs only the argmax
    others: tuple[Operand, ...] = ()
    is_real: Operand | None = None  # as in `Epilogue`, for the others

    @property
    def targets(self) -> tuple[Operand, ...]:
        return self.others if self.epilogue is None else (self.epilogue.y, *self.others)


class PoolKernel(InlineKernel):
    # Whether its positions count from the very start of a window, or from its first real element.
    counts_padding: ClassVar[bool] = False
    pads_every_axis: ClassVar[bool] = False  # of the scratch that it reads

    reducer: Reducer
    x: Operand  # the elements; or the first part of an earlier pass's partials
    x_others: tuple[Operand, ...] = ()  # and their further parts
    delivery: Delivery
    lookahead: Lookahead = Lookahead()

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.delivery.epilogue.post_ops if self.delivery.epilogue else ())

    @property
    def sources(self) -> tuple[Pointer, ...]:
        return self.x, *self.x_others

    def identity(self, width: int) -> Partial:
        parts = zip(self.reducer.identity, self.reducer.formats, strict=True)
        return tuple(constant(*part, width * self.spec.row.channels) for part in parts)

    def take(self, load: Load, position: Vector | int) -> Partial:
        """The partial of one tap, at this position within the pass's window."""
        if self.reducer.is_first:
            return self.reducer.shifted(self.reducer.of_element(self.x, load), position)
        return self.reducer.shifted(tuple(map(load, self.sources)), position)

    def combine(self, *partials: Partial) -> Partial:
        return self.reducer.combine_all(partials)

    def deliver(self, at: Span, partial: Partial) -> None:
        reducer, delivery = self.reducer, self.delivery
        is_unsound = None if reducer.retry is None else self._is_unsound(at, partial)
        value, *others = (reducer.finish if reducer.is_last else reducer.hand_on)(at, partial)
        for target, other in zip(delivery.others, others, strict=False):
            store(target, at, other, delivery.is_real)
        if delivery.epilogue is not None:
            delivery.epilogue.finish(at, value)
        if is_unsound is not None:
            with when(is_unsound, likely=False), when(reducer.confirms_retry()):
                reducer.retry[whole(0, 1)] = constant(1, INT64)  # type: ignore[index]

    def _is_unsound(self, at: Span, partial: Partial) -> Vector:
        """Register by register and before the store, so that no odd vector crosses a branch."""
        evidence = self.reducer.evidence(at, partial)
        lanes = math.gcd(evidence.lanes, CACHE_LINE // evidence.element.size)
        parts = split(evidence, lanes)
        if at.left is not None:
            real = (at.count * (evidence.lanes // at.width)).astype(INT32)
            numbers = iota(INT32, lanes)
            parts = [where(numbers < real - n * lanes, each, 0) for n, each in enumerate(parts)]
        is_unsound = any_true(self.reducer.is_unsound(parts))
        return opaque(is_unsound.astype(INT64), is_pinned=True) != 0  # type: ignore[no-any-return]

    def over_row(self, state: State, body: Body) -> State:
        """Run `body` on each vector of a row. The last overlaps: storing twice is harmless."""
        row, length = self.spec.row, self.sizes[-1]
        width, unrolled = row.width, row.unrolled_width
        if row.length is not None:
            for start in range(0, row.length, unrolled):
                taken = min(unrolled, math.ceil((row.length - start) / width) * width)
                state = body(whole(min(start, row.length - taken), taken), state)
            return state
        if row.is_long:
            return carry(
                0,
                length,
                unrolled,
                state,
                lambda i, s: body(whole(minimum(i, length - unrolled), unrolled), s),
            )
        if unrolled > width:
            return over_row(row, length, state, body, may_repeat=1)
        if state:
            return carry(
                0, length, width, state, lambda i, s: body(overlapping(i, length, width), s)
            )
        with when(length >= width):
            carry(
                0,
                length,
                width,
                (),
                lambda i, _: body(whole(minimum(i, length - width), width), ()),
            )
        with when(length < width):
            body(span(0, length, width), ())
        return ()

    def deliver_row(self, partial_at: Callable[[Span], Partial]) -> None:
        def step(at: Span, _: State) -> State:
            self.deliver(at, partial_at(at))
            return ()

        self.over_row((), step)
