"""Plans for max pooling's backward pass.

Each thread owns a tile of dx. It zeroes that tile, in scratch unless dx itself will do, and adds
the gradients of all windows that touch it. No two threads write one element, so there are no
atomics. With few channels, a window adds whole vectors to all of its taps; otherwise gradients are
added lane by lane. With many channels and small windows, each element of dx gathers them instead.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from primnorm._family.geometry import taps_format
from primnorm._family.windows import Anywhere, Covers, Sliding, Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, maximum, minimum, same
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.tiles import Loops
from primnorm._plan.views import View, innermost, merged, views_in, volume
from primnorm._pool.grid import Axes, Grid
from primnorm._pool.kernels.across import GatherGradients
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kernels.scatter import ScatterAxis, ScatterGradients, Zero
from primnorm._pool.kernels.spread import SpreadAxis, SpreadGradients
from primnorm._pool.passes import Pass, choose_passes
from primnorm._pool.plan import plan_forward
from primnorm._pool.problem import Numbering, PoolProblem
from primnorm._pool.reducers import MEAN
from primnorm._pool.stages import Ending, Method, Partials, TileStages
from primnorm._reorder.kernels.convert import Convert
from primnorm._reorder.stages import convert_stage, index_table
from primnorm._simd.formats import FLOAT32, FLOAT64, INT32, UINT8, Format
from primnorm._simd.spec import RowShape

_EXACT_IN_FLOAT32 = 1 << 20  # coordinates, with bits to spare for their division
_ANYWHERE_TILE_ELEMENTS = 1 << 22  # each tile then reads all of its plane's dy


def plan_max_backward(builder: Builder, problem: PoolProblem, anywhere: bool) -> bool:
    """With `anywhere`, an index may point outside its own window.

    Returns whether the kernels tally the argmax, which tells of those out of range.
    """
    planner = _MaxBackward(builder, problem)
    argmax = problem.argmax or planner.argmax_in_advance()
    if argmax and not planner.can_spread(argmax) and planner.can_gather(argmax):
        planner.gather(argmax)
        return False
    planner.scatter(argmax, anywhere)
    return not (argmax and planner.can_spread(argmax))


class _GatherStages(TileStages):
    def __init__(self, grid: Grid, accumulator: Format, numbering: Numbering) -> None:
        super().__init__(
            grid, Method(MEAN, accumulator), [Pass(GatherGradients, tuple(grid.axes.windows))]
        )
        self._units = numbering.units
        self._has_few_channels = False  # a gather's vectors are over channels, however few

    def weight(self, axis: str) -> Size:
        """In the next window that holds it, an element is so many taps earlier."""
        covers = self.axes.windows[axis]
        assert isinstance(covers, Covers)
        return -self._units[axis] * covers.of.stride * covers.dilation // covers.of.dilation

    def extra_fields(self) -> dict[str, Any]:
        return {
            "origins": tuple(
                self.tables(a).position(INT32, 0, unit) for a, unit in self._units.items()
            )
        }


class _MaxBackward:
    def __init__(self, builder: Builder, problem: PoolProblem) -> None:
        numbering = problem.numbering(builder)
        assert numbering and problem.epilogue
        self.builder, self.target, self.problem, self.numbering = (
            builder,
            builder.target,
            problem,
            numbering,
        )
        self.dy, self.dx, self.is_real = (
            problem.source.x,
            problem.epilogue.y,
            problem.epilogue.is_real,
        )
        self.axes = Axes.arrange(problem.order, problem.others, problem.windows, problem.views)
        self.moved = self.axes.volume * (self.dx.stored.size + 2)
        self.streams = tuning.is_beyond_cache(self.target, self.moved)

    @property
    def _argmax_format(self) -> Format:
        is_small = not self.numbering.is_in_input and taps_format(self.numbering.positions) == UINT8
        return UINT8 if is_small else self.numbering.format

    def argmax_in_advance(self) -> View | None:
        """Find the maxima in a phase of their own, if there is room to keep them all."""
        axes, x, stored = self.axes, self.problem.forward_input, self._argmax_format
        assert x
        room = tuning.most_argmax_bytes(axes.volume * x.stored.size)
        if self.builder.size_class(volume(axes.outputs) * stored.size > room):
            return None
        table = self.builder.table(axes.outputs, stored)
        forward = replace(
            self.problem,
            others=axes.planes | axes.channel,
            source=Source(x=x),
            epilogue=None,
            argmax=table,
            forward_input=None,
        )
        plan_forward(self.builder, forward)
        return table

    def can_gather(self, argmax: View) -> bool:
        """Whether vectors of channels do better to ask their windows for gradients."""
        windows, channels = self.axes.windows.values(), self.axes.channels
        if self.numbering.is_in_input or argmax.stored != UINT8 or self.is_real:
            return False
        if not (is_fixed(channels) and all(isinstance(each, Sliding) for each in windows)):
            return False
        asked = math.prod(each.taps / each.advance for each in windows)
        has_many = channels > tuning.lanes(self.target, 4)
        return bool(has_many and asked <= tuning.MOST_GATHERED_WINDOWS)

    def can_spread(self, argmax: View) -> bool:
        """Whether a pixel is a few whole vectors, and a window few enough taps to unroll."""
        windows, channels = self.axes.windows.values(), self.axes.channels
        if self.numbering.is_in_input or argmax.stored != UINT8 or self.is_real:
            return False
        if not (is_fixed(channels) and all(isinstance(each, Sliding) for each in windows)):
            return False
        is_small = len(windows) <= 3 and self.numbering.positions <= tuning.MOST_SPREAD_TAPS
        return bool(is_small and channels % 4 == 0 and channels <= tuning.MOST_SPREAD_CHANNELS)

    def gather(self, argmax: View) -> None:
        covers: Any = {axis: each.covers() for axis, each in self.axes.windows.items()}  # type: ignore[attr-defined]
        axes, tiles = replace(self.axes, windows=covers), Loops.over_tiles()
        elements = tuning.tile_bytes(self.target, 4 * axes.volume) // 2
        self.builder.reuse_scratch()
        grid = Grid.of(self.builder, axes, axes.tile_sizes(self.target, elements), tiles)
        source = Partials(*grid.inputs.of((self.dy, argmax.but(loaded=INT32))))
        delivery = Delivery(epilogue=Epilogue(y=grid.outputs.of(self.dx).but(streams=self.streams)))
        stages = _GatherStages(grid, self.problem.arithmetic, self.numbering).stages(
            source, Ending(delivery)
        )
        self.builder.add_phase(stages, self.moved, tiles.total)

    def scatter(self, argmax: View | None, anywhere: bool) -> None:
        builder, tiles = self.builder, Loops.over_tiles()
        covers: dict[str, Windows] = {
            axis: Anywhere(each.outputs, each.inputs, each.outputs, 1)
            if anywhere
            else each.transposed()
            for axis, each in self.axes.windows.items()
        }
        is_deep = math.prod(each.taps for each in covers.values()) > tuning.FLOAT32_DEPTH
        wide = FLOAT64 if anywhere or builder.size_class(is_deep) else self.problem.arithmetic
        elements = minimum(
            tuning.tile_bytes(self.target, self.axes.volume * wide.size) // wide.size,
            tuning.SCATTER_TILE_ELEMENTS,
        )
        axes = replace(self.axes, windows=covers)
        builder.reuse_scratch()
        tile_sizes = axes.tile_sizes(self.target, _ANYWHERE_TILE_ELEMENTS if anywhere else elements)
        grid, stages = Grid.of(builder, axes, tile_sizes, tiles, settles=True), list[Stage]()
        argmax = grid.inputs.of(argmax) if argmax else self._find_argmax(grid, stages)
        nest, dx, scratch = grid.outputs.sizes, grid.outputs.of(self.dx), grid.scratch(covers, wide)
        copying = Convert(source=Source(x=scratch), epilogue=Epilogue(y=dx))
        copy = convert_stage(builder, copying, nest, streams=self.streams)
        is_like_dx = dx.stored == wide and all(
            same(n, 1) or dx.stride(a) == scratch.stride(a) for a, n in nest.items()
        )
        is_direct = is_like_dx and not self.streams
        sums = scratch.but(address=dx.address) if is_direct else scratch
        zero = Zero(y=sums.but(slack="none", access="dense"))
        stages.append(elementwise_stage(self.target, zero, nest, wide.size, is_general=True))
        if self.can_spread(argmax):
            stages.append(self._spreading(grid, argmax, sums))
        else:
            stages += self._scattering(grid, argmax, sums, anywhere)
        (builder.plan.companions if is_direct else stages).append(copy)
        builder.add_phase(stages, self.moved, tiles.total)

    def _find_argmax(self, grid: Grid, stages: list[Stage]) -> View:
        """That of just the windows that touch a tile."""
        forward, x = Grid(self.builder, self.axes, grid.inputs), self.problem.forward_input
        assert x
        method = Method(self.problem.reducer, x.stored.in_registers, self.numbering)
        argmax = forward.scratch(self.axes.windows, self._argmax_format)
        passes = choose_passes(
            self.builder,
            self.axes,
            method.accumulator.size,
            self.axes.has_dense_rows(x),
            has_argmax=True,
        )
        ending = Ending(Delivery(epilogue=None, argmax=argmax))
        stages += TileStages(forward, method, passes).stages(Partials(forward.inputs.of(x)), ending)
        return argmax

    def _spreading(self, grid: Grid, argmax: View, sums: View) -> Stage:
        windows: Any = self.axes.windows
        axes = (
            SpreadAxis(
                taps=each.taps,
                stride=each.stride,
                dilation=each.dilation,
                unit=self.numbering.units.get(axis, 0),
                offset=grid.inputs.starts.get(axis, 0) * each.stride
                - (each.before + grid.outputs.starts.get(axis, 0)),
                size=grid.outputs.sizes[axis],
                pitch=sums.stride(axis),
            )
            for axis, each in windows.items()
        )
        unpooled = {axis: stride for axis, stride in sums.strides.items() if axis not in windows}
        kernel = SpreadGradients(
            dy=grid.inputs.of(self.dy).but(loaded=sums.stored),
            argmax=argmax.but(loaded=INT32),
            axes=tuple(axes),
            sums=sums.but(strides=unpooled, slack="none"),
        )
        nest, channels = grid.inputs.sizes, self.axes.channels
        width = math.gcd(channels, tuning.lanes(self.target, 4))
        levels = [*grid.levels(nest, list(windows), 3), *self.axes.channel]
        return make_stage(kernel, nest, levels, RowShape(width, width, 1, length=channels))

    def _scattering(self, grid: Grid, argmax: View, sums: View, anywhere: bool) -> list[Stage]:
        """Tables say where each gradient's window is, so the loops over dy can all merge."""
        builder, windows, numbering = self.builder, self.axes.windows, self.numbering
        farthest = maximum(
            numbering.positions, *(w.inputs + w.taps * w.dilation for w in windows.values())
        )
        is_far = maximum(farthest, volume(grid.outputs.largest) // 8) >= _EXACT_IN_FLOAT32
        exact = FLOAT64 if builder.size_class(is_far) else FLOAT32
        strides = {axis: stride // sums.stored.size for axis, stride in sums.strides.items()}
        unpooled = {axis: stride for axis, stride in strides.items() if axis not in windows}
        tabled = {
            a: n
            for a, n in grid.inputs.largest.items()
            if not same(n, 1) and not (anywhere and a in windows)
        }
        places, fill_places = index_table(builder, tabled, unpooled, exact)
        stages, axes = [fill_places], []
        for axis in self.problem.windows:
            each, starts, offset = windows[axis], None, -grid.outputs.starts.get(axis, 0)
            if not numbering.is_in_input:
                rate, before = each.bounds.rate, each.bounds.start
                starts, fill_starts = index_table(builder, tabled, {axis: rate}, exact)
                starts, offset = (
                    starts.but(strides=places.strides, access="dense"),
                    offset + grid.inputs.starts.get(axis, 0) * rate + before,
                )
                stages.append(fill_starts)
            axes.append(
                ScatterAxis(
                    unit=None if axis == list(self.problem.windows)[-1] else numbering.units[axis],
                    dilation=1 if numbering.is_in_input else each.dilation,
                    starts=starts,
                    offset=offset,
                    size=grid.outputs.sizes[axis],
                    stride=strides[axis],
                )
            )
        kernel = ScatterGradients(
            dy=grid.inputs.of(self.dy).but(loaded=sums.stored),
            argmax=argmax.but(loaded=exact),
            is_real=grid.inputs.of(self.is_real),
            positions=numbering.positions,
            axes=tuple(axes),
            places=places.but(access="any" if anywhere else "dense"),
            sums=sums.but(strides={}),
            counts_hits=numbering.is_in_input,
        )
        nest = merged(grid.inputs.sizes, list(views_in(kernel)))
        row = tuning.row_shape(self.target, 4, unroll=1)
        return [*stages, make_stage(kernel, nest, innermost(list(nest), kernel.levels), row)]
