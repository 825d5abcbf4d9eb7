"""The loop of every kernel that handles each element on its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from primnorm import dispatch
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import choose, loop, repeat
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spans import Span, each_vector, whole
from primnorm._simd.spec import (
    CACHE_LINE,
    EXACT,
    IF_OUT_OF_PLACE,
    Parameter,
    RowShape,
)
from primnorm._simd.vector import where

_SHORT_ROW = 16  # steps
_CHEAP_UNROLL = 4  # a kernel that is unrolled less has long formulas, which hide a row's start


class Elementwise(InlineKernel):
    """Its levels are (planes, rows, length). A subclass says what to do with one vector."""

    levels = 3
    has_inner_loop: ClassVar[bool] = False  # which makes narrow steps too slow for a quick copy

    may_repeat: Parameter = IF_OUT_OF_PLACE  # whether a row's last vector may overlap another
    lookahead: Lookahead = Lookahead()

    def compute(self, at: Span) -> None:
        raise NotImplementedError

    def run(self) -> None:
        _over_planes(self)


def _over_planes(p: Elementwise) -> None:
    (planes, rows, length), shape = p.sizes, p.spec.row

    def each_row(p: Elementwise, compute_row: Callable[[Any], None]) -> None:
        with loop(planes) as plane, loop(rows) as row:
            compute_row(p[plane, row].settled())

    if p.has_inner_loop or shape.unrolled_width < _CHEAP_UNROLL * shape.width:
        each_row(p, _compute_row)
        return
    is_quick, quick_row = p.may_be_quick, _compute_row
    if shape.length is None and shape.tail is None:
        is_quick &= (length >= _short_step(shape)) & (p.may_repeat != 0)
        quick_row = _compute_quick_row
    choose(
        is_quick,
        lambda: each_row(p.quick(), quick_row),
        lambda: each_row(p, _compute_row),
        likely=False,
    )


def _short_step(row: RowShape) -> int:
    """Two registers, unless one fills a cache line."""
    return row.width * min(2, CACHE_LINE // dispatch.target().register)


def _compute_quick_row(p: Elementwise) -> None:
    """Choosing among the loops of `_compute_row` would take as long as a short row's work."""
    width, unrolled, length = _short_step(p.spec.row), p.spec.row.unrolled_width, p.sizes[-1]
    done = where(length > _SHORT_ROW * width, (length - 1) // unrolled * unrolled, 0)
    repeat(0, done, unrolled, lambda i: p.compute(whole(i, unrolled)))
    repeat(done, length - width, width, lambda i: p.compute(whole(i, width)))
    p.compute(whole(length - width, width))


def _compute_row(p: Elementwise) -> None:
    prefetch = p.lookahead.along_row()

    def step(at: Span) -> None:
        if at.left is None:
            prefetch(at)
        p.compute(at)

    each_vector(p.spec.row, p.sizes[-1], step, p.may_repeat)


class Apply(Elementwise):
    """Nothing but the two ends: dequantize, apply the post-ops, quantize."""

    source: Source
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # as in a reorder

    def compute(self, at: Span) -> None:
        self.epilogue.finish(at, self.source.load(at))
