"""The kernel of a reorder's runs: copy, cast, quantize, accumulate.

So that no shape needs a kernel of its own, it looks at its args to choose a loop. Beyond the cache
it prefetches the next tile while it writes, which keeps memory busy both ways.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from primnorm._family.reordering.kernels.next_tile import NextTile, Place
from primnorm._fusion import exact
from primnorm._fusion.epilogue import Epilogue, Source, real_value
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, repeat, when
from primnorm._simd.convert import decode
from primnorm._simd.spans import Span, overlapping, span, unrolled_part, whole
from primnorm._simd.spec import (
    EXACT,
    IF_OUT_OF_PLACE,
    KernelSpec,
    Operand,
    Parameter,
)
from primnorm._simd.vector import Vector, index, minimum, where

_LONG_ROW = 32  # vectors
_FEWEST_HALVED_LANES = 16  # so that a block of eight channels needs no mask


class Convert(InlineKernel):
    """Its levels are (volumes, planes, rows, length)."""

    levels = 4

    source: Source
    epilogue: Epilogue
    beta: Operand | None = None  # times the old result, which is added
    is_beta_exact: bool = False  # for a result of 64-bit integers
    may_repeat: Parameter = IF_OUT_OF_PLACE  # whether a row's last vector may overlap another
    lookahead: NextTile | None = None
    by_registers: bool = False  # or LLVM would join narrow registers into the CPU's widest

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # each product and sum is rounded as ONNX's formulas round it

    def run(self) -> None:
        with loop(self.sizes[0]) as volume:
            _convert_volume(self[volume])

    def convert(self, at: Span) -> None:
        value: Any = self.source.load(at)
        result = self.epilogue
        if self.beta is not None and self.is_beta_exact:
            old = exact.pair_of(decode(result.y.load_raw(at), result.y.stored))
            value = exact.add(
                exact.pair_of(value), exact.multiply(exact.pair_of(self.beta[at]), old)
            )
        elif self.beta is not None:
            value += self.beta[at] * real_value(result.y, at, result.scale, result.zero_point)
        result.finish(at, value)

    def convert_unrolled(self, start: Vector | int, width: int) -> None:
        step = self.spec.row.width if self.by_registers else width
        for offset in range(0, width, step):
            self.convert(whole(start + offset, step))


def _convert_volume(p: Convert) -> None:
    """The first of its loops that suits the rows."""
    assert p.lookahead
    length, width, is_open = p.sizes[-1], p.spec.row.width, index(0) == 0
    in_cache = p.lookahead.row_bytes == 0
    may_overlap, cached = in_cache & (p.may_repeat != 0), _dense(p, streams=False)
    loops: list[tuple[Any, Convert, Callable[[Convert], None]]] = [
        (~(p.source.x.is_dense & p.epilogue.y.is_dense), p, _strided_row),
        # Blocks of channels.
        (in_cache & (length == width), cached, lambda row: row.convert(whole(0, width))),
        (in_cache & (length == 2 * width), cached, lambda row: row.convert_unrolled(0, 2 * width)),
        (may_overlap & (length >= width), cached, _overlapping_row),
    ]
    if width >= _FEWEST_HALVED_LANES:
        loops.append((may_overlap & (length >= width // 2), cached, _short_row))
    for suits, args, convert_row in loops:
        with when(is_open & suits):
            _each_row(args, (), lambda row, _: convert_row(row) or ())  # noqa: B023 - it runs now
        is_open &= ~suits
    with when(is_open):
        _each_row(_dense(p, streams=True), (index(0), index(0)), functools.partial(_any_row, p))


def _each_row(p: Convert, state: State, body: Callable[[Convert, Any], State]) -> None:
    (_, planes, rows, _), (volume,) = p.sizes, p.indices

    def plane_by_rows(plane: Vector, state: State) -> State:
        return carry(
            0, rows, 1, state, lambda row, state: body(p[volume, plane, row].settled(), state)
        )

    carry(0, planes, 1, state, plane_by_rows)


def _strided_row(p: Convert) -> None:
    length, width = p.sizes[-1], p.spec.row.width
    repeat(0, length, width, lambda i: p.convert(span(i, length, width)))


def _short_row(p: Convert) -> None:
    length, half = p.sizes[-1], p.spec.row.width // 2
    p.convert(whole(0, half))
    with when(length > half):
        p.convert(whole(length - half, half))


def _overlapping_row(p: Convert) -> None:
    length, shape = p.sizes[-1], p.spec.row
    start, width = index(0), shape.width
    if p.epilogue.y.pixel > p.source.x.pixel:  # then stores set the pace, so they start at a line
        start = where(length >= _LONG_ROW * width, p.epilogue.y.pixels_to_line, 0)
        repeat(0, start, width, lambda i: p.convert(whole(i, width)))
    unrolled = start + unrolled_part(shape, length - start)
    repeat(
        start, unrolled, shape.unrolled_width, lambda i: p.convert_unrolled(i, shape.unrolled_width)
    )
    repeat(unrolled, length, width, lambda i: p.convert(whole(minimum(i, length - width), width)))


def _any_row(first: Convert, p: Convert, place: Place) -> State:
    """It prefetches from a `place` beyond the `first` row, and returns the next."""
    length, shape = p.sizes[-1], p.spec.row
    unrolled, in_vectors = unrolled_part(shape, length), length // shape.width * shape.width

    def step(width: int, start: Vector, place: Any) -> State:
        assert first.lookahead
        place = first.lookahead.fetch_piece(place, width * p.source.x.stored.size)
        p.convert(whole(start, width))
        return place  # type: ignore[no-any-return]

    state: State = place
    for start, stop, width in (
        (0, unrolled, shape.unrolled_width),
        (unrolled, in_vectors, shape.width),
    ):
        state = carry(start, stop, width, state, functools.partial(step, width))
    with when(in_vectors < length):
        p.convert(overlapping(in_vectors, length, shape.width, p.may_repeat))
    return state


def _dense(p: Any, streams: bool) -> Convert:
    """The same args, read with the knowledge that `x` and `y` are dense."""
    source, epilogue = p.spec.kernel.source, p.spec.kernel.epilogue
    x = source.x._replace(access="dense")
    y = epilogue.y._replace(access="dense", stream_mask=epilogue.y.stream_mask if streams else None)
    kernel = replace(p.spec.kernel, source=replace(source, x=x), epilogue=replace(epilogue, y=y))
    return replace(p, spec=KernelSpec(kernel, p.spec.row))  # type: ignore[no-any-return]
