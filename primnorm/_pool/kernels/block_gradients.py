"""Max pooling's backward pass for small windows, with vectors over the channels.

dx is cut into blocks of one stride along each axis, each at the start of a window. Which taps of
which windows fall on a block's pixels is then the same for all blocks, and is compiled in. So a
block loads each of its windows once, and stores each of its pixels once.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from typing import Any

from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import loop, repeat, when
from primnorm._simd.formats import INT32, INT64, UINT64
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import whole
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, as_bits, clamp, constant, maximum, minimum, where

Offsets = tuple[int, ...]  # along each axis


class BlockAxis(Record):
    taps: int
    stride: int
    dilation: int
    unit: int  # what each tap adds to an argmax
    # The window and the pixel that the tile's first block starts with, and how many there are.
    first_window: Parameter
    windows: Parameter
    first_pixel: Parameter
    pixels: Parameter
    # In bytes.
    dy_pitch: Parameter
    argmax_pitch: Parameter
    dx_pitch: Parameter

    def inner_blocks(self) -> tuple[Vector, Vector]:
        """The range of those that have all of their windows and pixels."""
        earlier = (self.taps - 1) * self.dilation // self.stride
        start = maximum(earlier - self.first_window, (self.first_pixel < 0).astype(INT64))
        whole_blocks = (self.pixels - self.first_pixel) // self.stride
        return start, minimum(self.windows - self.first_window, whole_blocks)


class BlockGradients(InlineKernel):
    """Its levels are (planes, three levels of blocks, channels). Operands are at their planes.

    Unless the channels are compiled in, all operands have room for whole vectors of them.
    """

    levels = 5

    dy: Operand
    argmax: Operand
    dx: Operand
    axes: tuple[BlockAxis, ...]  # of the last spatial levels
    has_dense_rows: bool  # in all three operands
    # If LLVM knows a tap to be small, it compares bytes, and then has to widen every mask.
    zero: Parameter = 0

    def pitch(self, name: str, number: int) -> Any:
        if self.has_dense_rows and number == len(self.axes) - 1:
            return getattr(self, name).stored.size * self.spec.row.length
        return getattr(self.axes[number], f"{name}_pitch")

    def moved(self, name: str, places: list[Vector]) -> Any:
        """The operand of that name, at these windows or pixels."""
        offsets = (place * self.pitch(name, number) for number, place in enumerate(places))
        return getattr(self, name) + sum(offsets)

    @property
    def blocks(self) -> list[tuple[BlockAxis, Vector]]:
        return list(zip(self.axes, self.indices[4 - len(self.axes) :], strict=False))

    def run(self) -> None:
        planes, depth, height, _, _ = self.sizes
        with loop(planes) as plane, loop(depth) as d, loop(height) as h:
            _fill_row(self[plane, d, h])


def _fill_row(p: BlockGradients) -> None:
    """Blocks at an edge take a path that asks whether each window and each pixel exists."""
    length, (start, stop) = p.sizes[3], p.axes[-1].inner_blocks()
    for axis, block in p.blocks:
        low, high = axis.inner_blocks()
        stop = where((low <= block) & (block < high), stop, 0)
    start = minimum(start, length)
    count = clamp(stop - start, 0, length - start)
    repeat(start, start + count, 1, lambda w: _fill_block(p[*p.indices, w], is_inner=True))

    def at_edge(number: Vector) -> None:
        w = where(number < start, number, number + count)
        _fill_block(p[*p.indices, w], is_inner=False)

    repeat(0, length - count, 1, at_edge)


def _offers(axes: tuple[BlockAxis, ...]) -> dict[Offsets, list[tuple[Offsets, int]]]:
    """For each pixel of a block: how many blocks back its windows start, and its tap in each."""
    offers: dict[Offsets, list[tuple[Offsets, int]]] = {
        pixel: [] for pixel in itertools.product(*(range(axis.stride) for axis in axes))
    }
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        own = list(zip(axes, tap, strict=True))
        back, pixel = zip(*(divmod(k * a.dilation, a.stride) for a, k in own), strict=True)
        offers[pixel].append((back, sum(k * a.unit for a, k in own)))
    return offers


def _fill_block(p: BlockGradients, is_inner: bool) -> None:
    offers, width, channels = _offers(p.axes), p.spec.row.width, p.spec.row.length
    windows = {back: _window(p, back, is_inner) for own in offers.values() for back, _ in own}
    pixels = {pixel: _pixel(p, pixel) for pixel in offers}

    def step(start: Vector) -> None:
        at = whole(
            minimum(start, channels - width) if channels and channels % width else start, width
        )
        loaded = {back: (dy[at], argmax[at] | ones) for back, (dy, argmax, ones) in windows.items()}
        for pixel, (dx, exists) in pixels.items():
            terms = [
                where(loaded[back][1] == p.zero + tap, loaded[back][0], 0)
                for back, tap in offers[pixel]
            ]
            with contextlib.nullcontext() if is_inner else when(exists):
                dx[at] = tree(operator.add, terms or [constant(0, p.dy.loaded)])

    repeat(0, p.sizes[-1], width, step)


def _window(p: BlockGradients, back: Offsets, is_inner: bool) -> tuple[Any, Any, Any]:
    """Its dy, its argmax, and 0. If there is no such window: those of another, and all ones."""
    own = [axis.first_window + block for axis, block in p.blocks]
    if is_inner:  # the windows of a row share an address, at fixed distances
        row = [*map(operator.sub, own[:-1], back), own[-1]]
        dy, argmax = (
            p.moved(name, row) + -back[-1] * p.pitch(name, len(own) - 1)
            for name in ("dy", "argmax")
        )
        return dy, argmax, 0
    places = list(map(operator.sub, own, back))
    nearest = [clamp(at, 0, a.windows - 1) for a, at in zip(p.axes, places, strict=True)]
    is_missing = tree(operator.or_, list(map(operator.ne, nearest, places)))
    return p.moved("dy", nearest), p.moved("argmax", nearest), as_bits(is_missing, INT32)


def _pixel(p: BlockGradients, pixel: Offsets) -> tuple[Any, Vector]:
    """Its place in dx, and whether it has one."""
    own = zip(p.blocks, pixel, strict=True)
    places = [axis.first_pixel + block * axis.stride + k for (axis, block), k in own]
    exists = [
        at.astype(UINT64) < a.pixels.astype(UINT64) for a, at in zip(p.axes, places, strict=True)
    ]
    return p.moved("dx", places), tree(operator.and_, exists)
