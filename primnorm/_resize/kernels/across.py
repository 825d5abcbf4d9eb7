"""Resizes an axis with vectors across it: each row of the result is a weighted sum of rows."""

from __future__ import annotations

from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, Source, fastmath_with
from primnorm._simd.control import State, carry, repeat, update_if, when
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, fma


class Taps(Record):
    count: Operand
    weights: Operand
    pitch: Parameter  # bytes from one tap's weight to the next
    empty_sum: float  # -0.0 changes no term, not even -0.0


class Lookahead(Record):
    """The rows that a later window is the first to need."""

    distance: Parameter  # in rows, from this window's first
    rows: Parameter


class ResizeAcross(Elementwise):
    """Its tables vary along the resized axis, and its source does not."""

    has_inner_loop = True

    source: Source
    stride: Parameter  # of the source, along that axis
    first: Operand
    taps: Taps | None  # without, it takes the first row as it is
    lookahead: Lookahead | None = None
    gain: Operand | None = None
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.epilogue.post_ops)

    def compute(self, at: Span) -> None:
        if (ahead := self.lookahead) is not None and at.left is None:
            x, row = self.source.x, self.first.scalar + ahead.distance
            with when(x.is_prefetched):
                repeat(row, row + ahead.rows, 1, lambda i: x.prefetch(at, i * self.stride))
        start = self.first.scalar * self.stride
        value = self.source.load(at, start) if self.taps is None else self._sum(at, start)
        self.epilogue.finish(at, value if self.gain is None else value * self.gain[at])

    def _sum(self, at: Span, start: Vector) -> Vector:
        source, taps = self.source, self.taps
        assert taps is not None

        def add(tap: Vector, state: State) -> State:
            weight = (taps.weights + tap * taps.pitch).scalar

            def added(state: State) -> State:
                return (fma(source.load(at, start + tap * self.stride), weight, state[0]),)

            may_be_nan = source.x.stored.is_float
            return (
                update_if((weight < 0) | (weight > 0), state, added) if may_be_nan else added(state)
            )

        nothing = constant(taps.empty_sum, source.x.loaded, at.width * self.spec.row.channels)
        return carry(0, taps.count.scalar, 1, (nothing,), add)[0]
