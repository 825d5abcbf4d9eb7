"""Plans for reorders: both layouts are cut into pieces with common loops, and padding is zeroed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from primnorm._planning.nest import Nest, memory_order
from primnorm._planning.pieces import cut, offset_of
from primnorm._planning.plan import Builder
from primnorm._planning.reorder_moves import Mover, Reorder, Views
from primnorm._planning.stage import Stage
from primnorm._planning.transposition import (
    copy_stage,
    transposition_stage,
    zeros_stage,
)

_STAGES_PER_PHASE = 24


def plan_reorder(builder: Builder, reorder: Reorder) -> None:
    _Planner(builder, reorder).plan()


class _Planner:
    def __init__(self, builder: Builder, reorder: Reorder) -> None:
        self.builder, self.reorder, self.mover = builder, reorder, Mover(builder, reorder)
        x, y = (reorder.views[name].stored.size for name in "xy")
        self.moved = math.prod(reorder.padded.values()) * (
            x + y if reorder.is_pure else max(x + y, 8)
        )

    def plan(self) -> None:
        reorder, builder = self.reorder, self.builder
        ranges = {d: (0, size) for d, size in reorder.sizes.items()}
        last_blocks = self._last_blocks(ranges)
        pieces = list(self._pieces(ranges, reorder.views))
        padding = [] if last_blocks else list(self._padding(False))
        if reorder.permutes and "beta" not in reorder.views and any(map(_has_ragged_rows, padding)):
            # Zeroing the last blocks whole, and then filling them, beats many partial stores.
            zeroing = [zeros_stage(builder, v["y"], n, False) for n, v in self._padding(True)]
            builder.add_phase(zeroing, self.moved // 4)
            padding, self.mover.stream = [], False
        # Pieces that share cache lines must not stream.
        self.mover.stream &= len(pieces) + len(padding) == 1
        groups = [self.mover.move(nest, views) for nest, views in pieces]
        groups += [[stage] for stage in last_blocks]
        groups += [[zeros_stage(builder, views["y"], nest, False)] for nest, views in padding]
        for start in range(0, len(groups), _STAGES_PER_PHASE):
            some = groups[start : start + _STAGES_PER_PHASE]
            stages = [stage for group in some for stage in group]
            blocks = max(stage.tasks // stage.grain for stage in stages)
            builder.add_phase(stages, self.moved * len(some) // len(groups), blocks)
        if reorder.permutes:
            moved, point = reorder.views["y" if self.mover.narrows else "x"], Nest({})
            stages = [
                transposition_stage(builder, moved, moved, point),
                self.mover.convert(reorder.views, point),
            ]
            for view in (moved, reorder.views["y"]):
                stages.append(copy_stage(builder.target, view, view, point, True))
            builder.companions += [stage.spec for stage in stages]

    def _last_blocks(self, ranges: dict[str, tuple[int, int]]) -> list[Stage]:
        """Transpose the blocks with padding whole, if they can be, and cut them off `ranges`."""
        reorder, stages = self.reorder, []
        padded = [d for d, size in reorder.sizes.items() if size < reorder.padded[d]]
        if len(padded) != 1 or not reorder.is_pure:
            return []
        (d,) = padded
        sides = [reorder.digits[name][d] for name in "xy"]
        if list(map(len, sides)) != [1, 2]:  # only the result has blocks, of one level
            return []
        start = reorder.padded[d] - (block := sides[1][0][0])
        for nest, views in self._pieces({**ranges, d: (start, reorder.padded[d])}, reorder.views):
            real = f"{d}0", reorder.sizes[d] - start
            stage = (
                self.mover.move_padded(nest, views, real)
                if nest.sizes.get(real[0]) == block
                else None
            )
            if stage is None:
                return []
            stages.append(stage)
        ranges[d] = 0, start
        return stages

    def _pieces(
        self, ranges: dict[str, tuple[int, int]], views: Views
    ) -> Iterator[tuple[Nest, Views]]:
        digits = {name: self.reorder.digits.get(name, {}) for name in views}
        cuts = [
            cut(*ranges[d], [sides[d] for sides in digits.values() if d in sides]) for d in ranges
        ]
        for combination in itertools.product(*cuts):
            loops = {
                f"{d}{number}": (d, piece.start, count, step)
                for d, piece in zip(ranges, combination, strict=True)
                for number, (count, step) in enumerate(piece.loops)
            }
            placed = {}
            for name, view in views.items():
                own = digits[name]
                starts = zip(ranges, combination, strict=True)
                offset = sum(offset_of(piece.start, own[d]) for d, piece in starts if d in own)
                strides = {
                    axis: offset_of(start + step, own[d]) - offset_of(start, own[d])
                    for axis, (d, start, _, step) in loops.items()
                    if d in own
                }
                placed[name] = view.but(offset=view.offset + offset, strides=strides)
            sizes = {axis: count for axis, (_, _, count, _) in loops.items()}
            yield Nest(memory_order(sizes, placed["y"])).merged(placed.values()), placed

    def _padding(self, whole_blocks: bool) -> Iterator[tuple[Nest, Views]]:
        """The result's padding, each cell once."""
        reorder, y = self.reorder, self.reorder.views["y"]
        ranges = {d: (0, size) for d, size in reorder.padded.items()}
        for d, size in reorder.sizes.items():
            if size < reorder.padded[d]:
                start = size - size % reorder.digits["y"][d][0][0] * whole_blocks
                yield from self._pieces({**ranges, d: (start, reorder.padded[d])}, {"y": y})
                ranges[d] = 0, start


def _has_ragged_rows(piece: tuple[Nest, Views]) -> bool:
    nest, views = piece
    return len(nest.axes) > 1 and nest.sizes[nest.axes[-1]] * views["y"].stored.size % 32 != 0
