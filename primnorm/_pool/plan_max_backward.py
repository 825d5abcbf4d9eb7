"""Plans for max pooling's backward pass.

Each thread owns a tile of dx, so there are no atomics. With several channels, each element of dx
gathers the gradients of its windows: block by block if they are small, or else by tables. Otherwise
the tile is zeroed, in scratch unless dx itself will do, and gradients are added lane by lane.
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
from primnorm._pool.kernels.block_gradients import BlockAxis, BlockGradients
from primnorm._pool.kernels.check_argmax import CheckArgmax
from primnorm._pool.kernels.scatter import ScatterAxis, ScatterGradients, Zero
from primnorm._pool.method import Ending, Method, Partials
from primnorm._pool.passes import Pass, choose_passes
from primnorm._pool.plan import plan_forward
from primnorm._pool.problem import Numbering, PoolProblem
from primnorm._pool.reducers import MEAN
from primnorm._pool.stages import TileStages
from primnorm._reorder.kernels.convert import Convert
from primnorm._reorder.stages import convert_stage, index_table
from primnorm._simd.formats import FLOAT32, FLOAT64, INT32, INT64, UINT8, Format, unsigned
from primnorm._simd.spec import RowShape

_EXACT_IN_FLOAT32 = 1 << 20  # coordinates, with bits to spare for their division
_ANYWHERE_TILE_ELEMENTS = 1 << 22  # each tile then reads all of its plane's dy


def plan_max_backward(builder: Builder, problem: PoolProblem, anywhere: bool) -> None:
    """With `anywhere`, an index may point outside its own window.

    The kernels' tally tells of an argmax that is out of range.
    """
    planner = _MaxBackward(builder, problem)
    argmax = problem.argmax or planner.argmax_in_advance()
    if planner.can_go_by_blocks(argmax):
        planner.check_given_argmax()
        planner.by_blocks(argmax)
    elif argmax and planner.can_gather(argmax):
        planner.check_given_argmax()
        planner.gather(argmax)
    else:
        if "out" in builder.arrays:  # otherwise it is soon enough that the scatter finds it
            planner.check_given_argmax()
        planner.scatter(argmax, anywhere)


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

    def check_given_argmax(self) -> None:
        if (argmax := self.problem.argmax) is None:
            return
        nest, tiles, stored = self.axes.outputs, Loops.over_tiles(), argmax.stored
        kernel = CheckArgmax(
            argmax=argmax.but(loaded=unsigned(stored.bits)),
            is_real=self.is_real,
            last=minimum(self.numbering.positions - 1, min(stored.limits[1], INT64.limits[1])),
        )
        stage = elementwise_stage(
            self.target, kernel, nest, stored.size, tiles=tiles, is_general=True
        )
        self.builder.add_phase([stage], volume(nest) * stored.size, tiles.total)

    def _has_byte_taps(self, argmax: View | None) -> bool:
        """For sliding windows, and channels that a model fixes."""
        stored, windows = argmax.stored if argmax else self._argmax_format, self.axes.windows
        if self.numbering.is_in_input or stored != UINT8 or self.is_real:
            return False
        is_sliding = all(isinstance(each, Sliding) for each in windows.values())
        return is_sliding and is_fixed(self.axes.channels)

    def can_gather(self, argmax: View) -> bool:
        """Whether vectors of channels do better to ask their windows for gradients."""
        if not self._has_byte_taps(argmax):
            return False
        asked = math.prod(each.taps / each.advance for each in self.axes.windows.values())
        has_many = self.axes.channels > tuning.lanes(self.target, 4)
        return bool(has_many and asked <= tuning.MOST_GATHERED_WINDOWS)

    def can_go_by_blocks(self, argmax: View | None) -> bool:
        """Whether a pixel fills a small vector, and windows and blocks can be unrolled."""
        if not self._has_byte_taps(argmax) or self.axes.channels < tuning.FEWEST_BLOCK_CHANNELS:
            return False
        pixels = math.prod(each.advance for each in self.axes.windows.values())
        return bool(max(pixels, self.numbering.positions) <= tuning.MOST_BLOCK_TAPS)

    def by_blocks(self, argmax: View | None) -> None:
        windows: Any = self.axes.windows
        axes = replace(self.axes, windows={axis: each.blocks() for axis, each in windows.items()})
        pixels = math.prod(each.stride for each in windows.values())
        elements = tuning.direct_tile_bytes(self.target, 4 * self.axes.volume) // (4 * pixels)
        sizes, tiles = axes.tile_sizes(self.target, elements) | axes.channel, Loops.over_tiles()
        sizes = axes.balanced(self.target, sizes, self.moved)
        self.builder.reuse_scratch()
        grid, stages = Grid.of(self.builder, axes, sizes, tiles), list[Stage]()
        dy = grid.inputs.of(self.dy).but(loaded=self.problem.arithmetic)
        argmax = grid.inputs.of(argmax) if argmax else self._find_argmax(grid, stages)
        dx = self.dx.at({a: start for a, start in grid.outputs.starts.items() if a not in windows})

        def block_axis(axis: str, each: Sliding) -> BlockAxis:
            first = grid.outputs.starts.get(axis, 0) + each.before // each.stride
            return BlockAxis(
                taps=each.taps,
                stride=each.stride,
                dilation=each.dilation,
                unit=self.numbering.units.get(axis, 0),
                first_window=first - grid.inputs.starts.get(axis, 0),
                windows=grid.inputs.sizes[axis],
                first_pixel=first * each.stride - each.before,
                pixels=each.inputs,
                dy_pitch=dy.stride(axis),
                argmax_pitch=argmax.stride(axis),
                dx_pitch=dx.stride(axis),
            )

        def unpooled(view: View) -> View:
            return view.but(strides={a: n for a, n in view.strides.items() if a not in windows})

        kernel = BlockGradients(
            dy=unpooled(dy),
            argmax=unpooled(argmax).but(loaded=INT32),
            axes=tuple(block_axis(*each) for each in windows.items()),
            # Streaming to several pixels in turn leaves lines half written: 5× slower on a Zen 3.
            dx=unpooled(dx).but(streams=self.streams if pixels == 1 else None),
            has_dense_rows=all(map(axes.has_dense_rows, (dy, argmax, dx))),
        )
        nest = grid.outputs.sizes
        width = min(1 << axes.channels.bit_length() - 1, tuning.lanes(self.target, 4))
        row = RowShape(width, width, length=axes.channels)
        levels = [*grid.levels(nest, list(windows), 3), *axes.channel]
        stages.append(make_stage(kernel, nest, levels, row))
        self.builder.add_phase(stages, self.moved, tiles.total)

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
        work = self.moved + tuning.SCATTER_WORK * volume(self.axes.outputs)
        elements = tuning.scatter_tile_elements(self.target, self.axes.volume)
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
        stages += self._scattering(grid, argmax, sums, anywhere)
        (builder.plan.companions if is_direct else stages).append(copy)
        builder.add_phase(stages, work, tiles.total)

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
