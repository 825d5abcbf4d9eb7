"""The kernel of a reorder's runs: copy, cast, quantize, accumulate.

So that no shape needs a kernel of its own, it looks at its args to choose a loop. Beyond the cache
it prefetches the next tile while it writes, which keeps memory busy both ways.
"""

from __future__ import annotations

from dataclasses import replace

from primnorm._fusion.epilogue import Epilogue, Source, real_value
from primnorm._reorder.kernels.lookahead import Lookahead, Place
from primnorm._simd.bridge import inline, opener
from primnorm._simd.spans import Span, overlapping, span, whole
from primnorm._simd.spec import EXACT, Function, Kernel, KernelSpec, Operand, Parameter
from primnorm._simd.vector import Vector, index, minimum

_FEWEST_HALVED_LANES = 16  # so that a block of eight channels needs no mask


class Convert(Kernel):
    """Its levels are (planes, rows, length)."""

    levels = 3

    source: Source
    epilogue: Epilogue
    beta: Operand | None = None  # times the old result, which is added
    may_repeat: Parameter = 0  # whether a row's last vector may overlap the one before
    lookahead: Lookahead | None = None

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # each product and sum is rounded as ONNX's formulas round it

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        width, pair, unrolled_width = spec.row.width, 2 * spec.row.width, spec.row.unrolled_width
        half, has_halves = width // 2, width >= _FEWEST_HALVED_LANES
        open_args, open_cached = opener(spec), opener(_dense(spec, streams=False))
        open_streaming = opener(_dense(spec, streams=True))

        def kernel(address: int) -> int:
            args, cached, streaming = open_args(), open_cached(), open_streaming()
            planes, rows, length = args.sizes
            unrolled, is_far = length - length % unrolled_width, _is_far(args)
            if not _is_dense(args):
                for plane in range(planes):
                    for row in range(rows):
                        for i in range(0, length, width):
                            _convert(args[plane, row], span(i, length, width))
            elif length == width and not is_far:  # blocks of channels
                for plane in range(planes):
                    for row in range(rows):
                        _convert(cached[plane, row], whole(0, width))
            elif length == pair and not is_far:
                for plane in range(planes):
                    for row in range(rows):
                        _convert(cached[plane, row], whole(0, pair))
            elif has_halves and half <= length < width and _may_repeat(args) and not is_far:
                for plane in range(planes):
                    for row in range(rows):
                        _convert(cached[plane, row], whole(0, half))
                        if length > half:
                            _convert(cached[plane, row], whole(length - half, half))
            elif length >= width and _may_repeat(args) and not is_far:
                for plane in range(planes):
                    for row in range(rows):
                        p = cached[plane, row]
                        for i in range(0, unrolled, unrolled_width):
                            _convert(p, whole(i, unrolled_width))
                        for i in range(unrolled, length, width):
                            _convert(p, whole(minimum(i, length - width), width))
            else:
                place, in_vectors = _first_place(), length - length % width
                for plane in range(planes):
                    for row in range(rows):
                        q = streaming[plane, row]
                        for i in range(0, unrolled, unrolled_width):
                            if is_far:
                                place = _prefetch(args, place, unrolled_width)
                            _convert(q, whole(i, unrolled_width))
                        for i in range(unrolled, in_vectors, width):
                            if is_far:
                                place = _prefetch(args, place, width)
                            _convert(q, whole(i, width))
                        if in_vectors < length:
                            _convert(q, overlapping(in_vectors, length, width, args.may_repeat))
            return 0

        return kernel


@inline
def _convert(p: Convert, at: Span) -> None:
    value, result = p.source.load(at), p.epilogue
    if p.beta is not None:
        value += p.beta[at] * real_value(result.y, at, result.scale, result.zero_point)
    result.finish(at, value)


def _dense(spec: KernelSpec, streams: bool) -> KernelSpec:
    """The same args, read with the knowledge that `x` and `y` are dense."""
    source, epilogue = spec.kernel.source, spec.kernel.epilogue
    x = source.x._replace(access="dense")
    y = epilogue.y._replace(access="dense", stream_mask=epilogue.y.stream_mask if streams else None)
    kernel = replace(spec.kernel, source=replace(source, x=x), epilogue=replace(epilogue, y=y))
    return KernelSpec(kernel, spec.row)


@inline
def _is_dense(p: Convert) -> Vector:
    return p.source.x.is_dense & p.epilogue.y.is_dense


@inline
def _is_far(p: Convert) -> Vector:
    assert p.lookahead
    return p.lookahead.row_bytes > 0


@inline
def _may_repeat(p: Convert) -> Vector:
    return p.may_repeat != 0  # type: ignore[no-any-return]


@inline
def _first_place() -> Place:
    return index(0), index(0)


@inline
def _prefetch(p: Convert, place: Place, width: int) -> Place:
    assert p.lookahead
    return p.lookahead.prefetch(place, width * p.source.x.stored.size)
