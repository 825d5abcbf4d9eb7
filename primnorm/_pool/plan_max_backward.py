"""Plans max pooling's backward pass.

Each thread owns a tile of dx, so there are no atomics. With small windows, each block of dx gathers
the gradients of its windows, in vectors over channels, over small planes, or along a row. Otherwise
the tile is zeroed, in scratch unless dx itself will do, and gradients are added lane by lane.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._family.geometry import taps_format
from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.stages import convert_stage, index_table
from primnorm._family.windowed import WindowedCall
from primnorm._family.windows import Anywhere, Sliding, Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.sizes import is_fixed, maximum, minimum, round_up, same
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.tiles import Loops, cut, settled
from primnorm._plan.views import View, innermost, merged, views_in, volume
from primnorm._pool.axes import Axes
from primnorm._pool.in_lanes import fit_in_lanes, tile_in_lanes, transposing
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kernels.block_gradients import BlockAxis, BlockGradients
from primnorm._pool.kernels.check_argmax import CheckArgmax
from primnorm._pool.kernels.scatter import ScatterAxis, ScatterGradients, Zero
from primnorm._pool.kinds.picking import Pick
from primnorm._pool.plan import plan_pool
from primnorm._pool.plan_planar_gradients import (
    TileGradients,
    can_go_by_rows,
    plan_by_rows,
    to_scratch,
)
from primnorm._pool.problem import PoolProblem
from primnorm._pool.stages.tile import pool_tile
from primnorm._pool.tiling import PoolTile, shared_evenly, tile_sizes
from primnorm._simd.formats import FLOAT32, FLOAT64, INT32, INT64, UINT8, unsigned
from primnorm._simd.spec import RowShape

_EXACT_IN_FLOAT32 = 1 << 20  # coordinates, with bits to spare for their division
_ANYWHERE_TILE_ELEMENTS = 1 << 22  # each tile then reads all of its plane's dy


class MaxGradients(NamedTuple):
    dy: View
    dx: Epilogue
    argmax: View | None  # if it is given
    x: View | None  # or else


def plan_max_backward(
    call: WindowedCall, pick: Pick, gradients: MaxGradients, anywhere: bool, has_out: bool
) -> None:
    """With `anywhere`, an index may point outside its own window.

    The kernels' tally tells of an argmax that is out of range.
    """
    planner = _MaxBackward(call, pick, gradients)
    has_blocks, has_lanes = planner.can_go_by_blocks(), planner.can_go_in_lanes()
    has_rows = not has_lanes and planner.can_go_by_rows()
    # The scatter finds such an argmax too, but only after it has written.
    if gradients.argmax and (has_blocks or has_lanes or has_rows or has_out):
        planner.check(gradients.argmax)
    argmax = gradients.argmax or planner.argmax_in_advance()
    if has_blocks:
        planner.by_blocks(argmax)
    elif has_lanes and argmax:
        planner.in_lanes(argmax)
    elif has_rows:
        planner.by_rows(argmax)
    else:
        planner.scatter(argmax, anywhere)


class _MaxBackward:
    def __init__(self, call: WindowedCall, pick: Pick, gradients: MaxGradients) -> None:
        assert pick.position_format and pick.position_units
        self.builder, self.target, self.pick = call.builder, call.builder.target, pick
        self.dy, self.x, self.arithmetic = gradients.dy, gradients.x, call.arithmetic
        self.dx, self.is_real = gradients.dx.y, gradients.dx.is_real
        self.axes = Axes.arrange(call.nest, call.windows, tuple(gradients))
        self.units = {axis: pick.position_units[axis] for axis in call.windows}
        self.has_indices = pick.argmax == "indices"
        self.moved = self.axes.volume * (self.dx.stored.size + 2)
        self.streams = tuning.is_beyond_cache(self.target, self.moved)
        self.argmax_format = pick.position_format
        if gradients.argmax:
            self.argmax_format = gradients.argmax.stored
        elif not self.has_indices and taps_format(pick.positions) == UINT8:
            self.argmax_format = UINT8

    def _finding(self, argmax: View) -> PoolProblem:
        """The forward pass, of which only the argmax is stored."""
        delivery = Delivery(epilogue=None, others=(argmax,))
        source = Source(x=self.x)
        return PoolProblem(
            axes=self.axes, arithmetic=self.arithmetic, source=source, delivery=delivery
        )

    def argmax_in_advance(self) -> View | None:
        """Find the maxima in a phase of their own, if there is room to keep them all."""
        assert self.x
        axes, stored = self.axes, self.argmax_format
        room = tuning.most_argmax_bytes(axes.volume * self.x.stored.size)
        if self.builder.size_class(volume(axes.outputs) * stored.size > room):
            return None
        table = self.builder.table(axes.outputs, stored)
        plan_pool(self.builder, self.pick, self._finding(table))
        return table

    def _argmax_for(self, tile: PoolTile, argmax: View | None) -> tuple[list[Stage], View]:
        """That of the windows which touch a tile of dx, and any stages that find it."""
        if argmax:
            return [], tile.inputs.of(argmax)
        forward = PoolTile(self.builder, self.axes, tile.inputs)
        argmax = forward.scratch(self.axes.windows, self.argmax_format)
        pick, problem = self.pick.with_arithmetic(self.builder, self._finding(argmax))
        return pool_tile(forward, pick, problem, pick.passes(self.builder, problem)), argmax

    def check(self, argmax: View) -> None:
        nest, tiles, stored = self.axes.outputs, Loops.over_tiles(), argmax.stored
        kernel = CheckArgmax(
            argmax=argmax.but(loaded=unsigned(stored.bits)),
            is_real=self.is_real,
            last=minimum(self.pick.positions - 1, min(stored.limits[1], INT64.limits[1])),
        )
        stage = elementwise_stage(
            self.target, kernel, nest, stored.size, tiles=tiles, is_general=True
        )
        self.builder.add_phase([stage], volume(nest) * stored.size, tiles.total)

    @property
    def _has_plain_taps(self) -> bool:
        return not (self.has_indices or self.is_real) and self.argmax_format == UINT8

    def can_go_by_rows(self) -> bool:
        return self._has_plain_taps and can_go_by_rows(self.builder, self.axes)

    def by_rows(self, argmax: View | None) -> None:
        def gradients_for(tile: PoolTile) -> TileGradients:
            copy, dy = to_scratch(tile, tile.inputs.of(self.dy), self.arithmetic)
            stages, own = self._argmax_for(tile, argmax)
            if not own.is_scratch:
                stage, own = to_scratch(tile, own, UINT8)
                stages.append(stage)
            return TileGradients([copy, *stages], dy, own)

        plan_by_rows(self.builder, self.axes, self.dx, gradients_for, self.units)

    @property
    def _has_small_blocks(self) -> bool:
        """Whether windows and blocks can be unrolled."""
        axes = self.axes
        if not (
            self._has_plain_taps and all(isinstance(w, Sliding) for w in axes.windows.values())
        ):
            return False
        return bool(max(axes.advance, self.pick.positions) <= tuning.MOST_BLOCK_TAPS)

    def can_go_by_blocks(self) -> bool:
        """A pixel has to fill a small vector."""
        if not (self._has_small_blocks and is_fixed(self.axes.channels)):
            return False
        is_volume = len(self.axes.windows) > 2  # most of whose blocks lie at an edge
        return bool(self.axes.channels >= tuning.FEWEST_BLOCK_CHANNELS << is_volume)

    def can_go_in_lanes(self) -> bool:
        """Where windows are sparser or larger, the scatter is quicker than the transpositions."""
        axes = self.axes
        if not self._has_small_blocks or axes.channel or not axes.planes:
            return False
        is_dense = all(axes.has_dense_rows(view) for view in (self.dy, self.dx))
        suits = (
            axes.advance <= tuning.SPARSEST_GRADIENTS_IN_LANES
            and axes.taps <= tuning.MOST_UNROLLED_TAPS
        )
        return is_dense and suits and self.builder.size_class(fit_in_lanes(axes))

    @property
    def _blocks(self) -> Axes:
        windows: Any = self.axes.windows
        return replace(self.axes, windows={axis: each.blocks() for axis, each in windows.items()})

    def by_blocks(self, argmax: View | None) -> None:
        axes, pixels = self._blocks, self.axes.advance
        elements = tuning.direct_tile_bytes(self.target, 4 * self.axes.volume) // (4 * pixels)
        sizes, tiles = tile_sizes(self.target, axes, elements) | axes.channel, Loops.over_tiles()
        sizes = shared_evenly(self.target, axes, sizes, self.moved)
        tile = PoolTile(self.builder, axes, cut(axes.outputs, sizes, tiles))
        stages, argmax = self._argmax_for(tile, argmax)
        dx = self.dx.at({a: n for a, n in tile.outputs.starts.items() if a not in axes.windows})
        # Streaming to several pixels in turn leaves lines half written: 5× slower on a Zen 3.
        dx = dx.but(streams=self.streams if pixels == 1 else None)
        width = min(1 << axes.channels.bit_length() - 1, tuning.lanes(self.target, 4))
        row = RowShape(width, width, length=axes.channels)
        stages.append(self._blocks_stage(tile, tile.inputs.of(self.dy), argmax, dx, row))
        self.builder.add_phase(stages, self.moved, tiles.total)

    def in_lanes(self, argmax: View) -> None:
        """Small planes are transposed, so that they go by blocks as channels do."""
        builder, tiles, lanes = self.builder, Loops.over_tiles(), tuning.lanes(self.target, 4)
        tile = tile_in_lanes(builder, self._blocks, 4 * self.axes.advance, tiles)
        (plane,) = tile.axes.channel
        pixels = {axis: each.inputs for axis, each in self.axes.windows.items()}
        room = {plane: round_up(tile.outputs.largest[plane], lanes)}
        windows = {axis: each.outputs for axis, each in self.axes.windows.items()}
        dy, taps = (builder.scratch(windows | room, each.stored) for each in (self.dy, argmax))
        dx = builder.scratch(pixels | room, self.dx.stored)
        of_dx = replace(
            tile.outputs, sizes=tile.outputs.sizes | pixels, largest=tile.outputs.largest | pixels
        )
        stages = [
            *transposing(builder, self.dy, dy, tile.inputs),
            *transposing(builder, argmax, taps, tile.inputs),
            self._blocks_stage(tile, dy, taps, dx, RowShape(lanes, lanes)),
            *transposing(builder, dx, self.dx, of_dx),
        ]
        builder.add_phase(stages, self.moved * tuning.IN_LANES_WORK, tiles.total)

    def _blocks_stage(
        self, tile: PoolTile, dy: View, argmax: View, dx: View, row: RowShape
    ) -> Stage:
        windows: Any = self.axes.windows

        def block_axis(axis: str, each: Sliding) -> BlockAxis:
            first = tile.outputs.start(axis) + each.before // each.stride
            return BlockAxis(
                taps=each.taps,
                stride=each.stride,
                dilation=each.dilation,
                unit=self.units[axis],
                first_window=first - tile.inputs.start(axis),
                windows=tile.inputs.sizes[axis],
                first_pixel=first * each.stride - each.before,
                pixels=each.inputs,
                dy_pitch=dy.stride(axis),
                argmax_pitch=argmax.stride(axis),
                dx_pitch=dx.stride(axis),
            )

        def unpooled(view: View) -> View:
            return view.but(strides={a: n for a, n in view.strides.items() if a not in windows})

        kernel = BlockGradients(
            dy=unpooled(dy).but(loaded=self.arithmetic),
            argmax=unpooled(argmax).but(loaded=INT32),
            axes=tuple(block_axis(*each) for each in windows.items()),
            dx=unpooled(dx),
            has_dense_rows=bool(row.length)
            and all(map(tile.axes.has_dense_rows, (dy, argmax, dx))),
        )
        nest = tile.outputs.sizes
        return make_stage(
            kernel, nest, [*tile.levels(nest, list(windows), 3), *tile.axes.channel], row
        )

    def scatter(self, argmax: View | None, anywhere: bool) -> None:
        builder, tiles = self.builder, Loops.over_tiles()
        covers: dict[str, Windows] = {
            axis: Anywhere(each.outputs, each.inputs, each.outputs, 1)
            if anywhere
            else each.transposed()
            for axis, each in self.axes.windows.items()
        }
        is_deep = math.prod(each.taps for each in covers.values()) > tuning.FLOAT32_DEPTH
        wide = FLOAT64 if anywhere or builder.size_class(is_deep) else self.arithmetic
        work = self.moved + tuning.SCATTER_WORK * volume(self.axes.outputs)
        elements = tuning.scatter_tile_elements(self.target, self.axes.volume)
        axes = replace(self.axes, windows=covers)
        sizes = tile_sizes(self.target, axes, _ANYWHERE_TILE_ELEMENTS if anywhere else elements)
        tile = PoolTile(builder, axes, cut(axes.outputs, settled(axes.outputs, sizes), tiles))
        stages, argmax = self._argmax_for(tile, argmax)
        nest, dx, scratch = tile.outputs.sizes, tile.outputs.of(self.dx), tile.scratch(covers, wide)
        copying = Convert(source=Source(x=scratch), epilogue=Epilogue(y=dx))
        copy = convert_stage(builder, copying, nest, streams=self.streams)
        is_like_dx = dx.stored == wide and all(
            same(n, 1) or dx.stride(a) == scratch.stride(a) for a, n in nest.items()
        )
        is_direct = is_like_dx and not self.streams
        sums = scratch.but(address=dx.address) if is_direct else scratch
        zero = Zero(y=sums.but(slack="none", access="dense"))
        stages.append(elementwise_stage(self.target, zero, nest, wide.size, is_general=True))
        stages += self._scattering(tile, argmax, sums, anywhere)
        (builder.plan.companions if is_direct else stages).append(copy)
        builder.add_phase(stages, work, tiles.total)

    def _scattering(self, tile: PoolTile, argmax: View, sums: View, anywhere: bool) -> list[Stage]:
        """Tables say where each gradient's window is, so the loops over dy can all merge."""
        builder, windows, positions = self.builder, self.axes.windows, self.pick.positions
        farthest = maximum(positions, *(w.inputs + w.taps * w.dilation for w in windows.values()))
        is_far = maximum(farthest, volume(tile.outputs.largest) // 8) >= _EXACT_IN_FLOAT32
        exact = FLOAT64 if builder.size_class(is_far) else FLOAT32
        strides = {axis: stride // sums.stored.size for axis, stride in sums.strides.items()}
        unpooled = {axis: stride for axis, stride in strides.items() if axis not in windows}
        tabled = {
            a: n
            for a, n in tile.inputs.largest.items()
            if not same(n, 1) and not (anywhere and a in windows)
        }
        places, fill_places = index_table(builder, tabled, unpooled, exact)
        stages, axes = [fill_places], []
        for axis in self.units:
            each, starts, offset = windows[axis], None, -tile.outputs.start(axis)
            if not self.has_indices:
                rate, before = each.bounds.rate, each.bounds.start
                starts, fill_starts = index_table(builder, tabled, {axis: rate}, exact)
                starts = starts.but(strides=places.strides, access="dense")
                offset = offset + tile.inputs.start(axis) * rate + before
                stages.append(fill_starts)
            axes.append(
                ScatterAxis(
                    unit=None if axis == list(self.units)[-1] else self.units[axis],
                    dilation=1 if self.has_indices else each.dilation,
                    starts=starts,
                    offset=offset,
                    size=tile.outputs.sizes[axis],
                    stride=strides[axis],
                )
            )
        kernel = ScatterGradients(
            dy=tile.inputs.of(self.dy).but(loaded=sums.stored),
            argmax=argmax.but(loaded=exact),
            is_real=tile.inputs.of(self.is_real),
            positions=positions,
            axes=tuple(axes),
            places=places.but(access="any" if anywhere else "dense"),
            sums=sums.but(strides={}),
            counts_hits=self.has_indices,
        )
        nest = merged(tile.inputs.sizes, list(views_in(kernel)))
        row = tuning.row_shape(self.target, 4, unroll=1)
        return [*stages, make_stage(kernel, nest, innermost(list(nest), kernel.levels), row)]
