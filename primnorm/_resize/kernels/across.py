"""Resizes an axis with vectors across it: each row of the result is a weighted sum of rows."""

from __future__ import annotations

import operator

from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, Source, fastmath_with
from primnorm._simd.control import State, carry, repeat, update_if, when
from primnorm._simd.convert import regained
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, fma


class Start(Record):
    """Where the windows start along one axis. `first` varies along it, and the source does not."""

    first: Operand
    stride: Parameter  # of the source

    @property
    def offset(self) -> Vector:
        return self.first.scalar * self.stride  # type: ignore[no-any-return]


class Taps(Record):
    count: Operand
    weights: Operand
    pitch: Parameter  # bytes from one tap's weight to the next
    empty_sum: float  # -0.0 changes no term, not even -0.0


class ResizeAcross(Elementwise):
    """With `taps` it resizes one axis. Without, it picks one row, along any number of axes."""

    has_inner_loop = True
    spreads = False

    source: Source
    starts: tuple[Start, ...]
    taps: Taps | None
    later_rows: Lookahead | None = None  # at the first row that a later window needs anew
    new_rows: Parameter = None  # from there
    gain: Operand | None = None
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.epilogue.post_ops)

    def compute(self, at: Span) -> None:
        start, stride = tree(operator.add, [s.offset for s in self.starts]), self.starts[0].stride
        if (later := self.later_rows) is not None and at.left is None:
            with when(later.is_on):
                repeat(0, self.new_rows, 1, lambda row: later.fetch(at, start + row * stride))
        value = self.source.load(at, start) if self.taps is None else self._sum(at, start, stride)
        self.epilogue.finish(at, value if self.gain is None else regained(value, self.gain[at]))

    def _sum(self, at: Span, start: Vector, stride: Vector) -> Vector:
        source, taps = self.source, self.taps
        assert taps is not None

        def add(tap: Vector, state: State) -> State:
            weight = (taps.weights + tap * taps.pitch).scalar

            def added(state: State) -> State:
                return (fma(source.load(at, start + tap * stride), weight, state[0]),)

            may_be_nan = source.x.stored.is_float
            return (
                update_if((weight < 0) | (weight > 0), state, added) if may_be_nan else added(state)
            )

        nothing = constant(taps.empty_sum, source.x.loaded, at.width * self.spec.row.channels)
        return carry(0, taps.count.scalar, 1, (nothing,), add)[0]


class CopySums(Elementwise):
    """Starts the sums over the parts of long windows, or delivers them."""

    source: Source
    gain: Operand | None
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.epilogue.post_ops)

    def compute(self, at: Span) -> None:
        value = self.source.load(at)
        self.epilogue.finish(at, value if self.gain is None else regained(value, self.gain[at]))
