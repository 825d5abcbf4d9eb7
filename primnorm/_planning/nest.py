"""Loop nests over named axes: views of memory, walks over tiles, and merging."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primnorm._runtime.dtypes import Format
from primnorm._runtime.frame import Access, Slack

Ints = NDArray[np.int64]

RUN = "run"  # the name of the jump that a view makes from one run of blocks to the next


@dataclass(frozen=True, eq=False)
class View:
    """An operand: where it starts, and its byte strides. It is constant along any other axis."""

    buffer: int
    offset: int
    stored: Format
    strides: Mapping[str, int]
    loaded: Format | None = None  # if not `stored`
    jumps: Mapping[str, int | Ints] = field(default_factory=dict)  # by walk, if not by strides
    slack: Slack = "none"
    access: Access | None = None  # if not what the strides suggest

    @property
    def in_registers(self) -> Format:
        return self.loaded or self.stored

    def stride(self, axis: str | None) -> int:
        return self.strides.get(axis, 0) if axis else 0

    def but(self, **changes: Any) -> View:
        return replace(self, **changes)

    def jump(self, walk: Walk) -> int | Ints:
        """The bytes from one tile to the next, or from the first to each."""
        if walk.name in self.jumps:
            return self.jumps[walk.name]
        return self.stride(walk.axis) * (walk.step if walk.starts is None else walk.starts)

    def pinned(self, walks: Iterable[Walk]) -> View:
        """With these walks' jumps fixed, so that the strides may change."""
        return self.but(jumps={**self.jumps, **{walk.name: self.jump(walk) for walk in walks}})

    def within(self, walks: Iterable[Walk]) -> View:
        """As memory that every tile of these walks reuses."""
        return self.but(jumps={**self.jumps, **{walk.name: 0 for walk in walks}})

    def split(self, axis: str, outer: str, inner: str, inner_size: int) -> View:
        if axis not in self.strides:
            return self
        stride = self.strides[axis]
        return self.but(strides={**self.strides, outer: stride * inner_size, inner: stride})


class Walk(NamedTuple):
    """A loop outside a kernel, over tiles of one axis: `step` apart, or as the arrays say."""

    name: str
    axis: str
    tiles: int
    step: int
    starts: Ints | None = None
    sizes: Ints | None = None

    def scaled(self, axis: str, factor: int) -> Walk:
        """The same walk over an axis that counts `factor` times as finely."""
        if self.starts is None or self.sizes is None:
            return self._replace(axis=axis, step=self.step * factor)
        arrays = self.starts * factor, self.sizes * factor
        return Walk(self.name, axis, self.tiles, self.step * factor, *arrays)


@dataclass(frozen=True)
class Nest:
    """Axes with their sizes, outermost first, and the walks that cut some of them into tiles."""

    sizes: Mapping[str, int]
    walks: tuple[Walk, ...] = ()

    @property
    def axes(self) -> list[str]:
        return list(self.sizes)

    @property
    def tiled(self) -> list[str]:
        """The axes whose tiles have several elements; a kernel's box must cover them."""
        return [a for a in self.sizes if self.is_walked(a) and self.extent(a) > 1]

    def is_walked(self, axis: str) -> bool:
        return any(walk.axis == axis for walk in self.walks)

    def extent(self, axis: str | None) -> int:
        """The size of an axis within one tile."""
        steps = (walk.step for walk in self.walks if walk.axis == axis)
        return min(steps, default=self.sizes[axis]) if axis else 1

    def shortest(self, axis: str | None) -> int:
        """The size of an axis within its smallest tile."""
        size = self.sizes[axis] if axis else 1
        tiles = (
            (size - 1) % walk.step + 1 if walk.sizes is None else int(walk.sizes.min())
            for walk in self.walks
            if walk.axis == axis
        )
        return min(tiles, default=size)

    def volume(self, axes: Iterable[str] | None = None) -> int:
        return math.prod(map(self.extent, self.sizes if axes is None else axes))

    def cut(self, axis: str, tile: int, tier: str = "task") -> Nest:
        """With one more walk, innermost, unless one tile covers the axis."""
        size = self.sizes[axis]
        if tile >= size:
            return self
        walk = Walk(f"{tier} {axis}", axis, -(-size // tile), tile)
        return Nest(self.sizes, (*self.walks, walk))

    def cut_to(self, elements: int, axes: Sequence[str], multiple: int = 1) -> Nest:
        """Cut `axes`, from the outside in, to tiles of about so many elements.

        Tiles of the innermost are a `multiple`, which keeps partial vectors to the row's end.
        """
        nest = self
        for position, axis in enumerate(axes):
            if not self.is_walked(axis):
                tile = even_tile(self.sizes[axis], elements // self.volume(axes[position + 1 :]))
                nest = nest.cut(axis, round_up(tile, multiple if axis == axes[-1] else 1))
        return nest

    def merged(
        self, views: Collection[View], kind: Callable[[str], Any] = lambda axis: None
    ) -> Nest:
        """Without axes of one element, and with neighbours of one `kind` joined where they can be.

        A joined axis takes the inner one's name, so views need no change.
        """
        sizes: dict[str, int] = {}
        walks, outer = self.walks, None
        for axis, size in self.sizes.items():
            walked = any(walk.axis == axis for walk in walks)
            if size == 1 and not walked:
                continue
            if (
                outer is not None
                and not walked
                and not _would_add_tiles(walks, outer)
                and kind(outer) == kind(axis)
                and all(view.stride(outer) == view.stride(axis) * size for view in views)
            ):
                walks = tuple(w.scaled(axis, size) if w.axis == outer else w for w in walks)
                size *= sizes.pop(outer)
            sizes[outer := axis] = size
        return Nest(sizes, walks)

    def pick(self, candidates: Sequence[str], count: int) -> list[str | None]:
        """Levels for a box: the tiled candidates, then the innermost ones; None fills the rest."""
        open_axes = [axis for axis in candidates if self.extent(axis) > 1]
        ranked = sorted(open_axes, key=self.is_walked)
        chosen = ranked[max(0, len(ranked) - count) :]
        return [*[None] * (count - len(chosen)), *(axis for axis in open_axes if axis in chosen)]


def _would_add_tiles(walks: Sequence[Walk], axis: str) -> bool:
    """An axis walked step by step has tiles once it is merged, and a box holds only so many."""
    is_stepped = any(walk.axis == axis and walk.step == 1 for walk in walks)
    return is_stepped and any(walk.step > 1 for walk in walks)


def memory_order(
    sizes: Mapping[str, int], view: View, last: Collection[str] = ()
) -> dict[str, int]:
    """The axes from the slowest in memory to the fastest. Those in `last` win ties."""
    ranked = sorted(sizes, key=lambda axis: (-(abs(view.stride(axis)) or math.inf), axis in last))
    return {axis: sizes[axis] for axis in ranked}


def dense_strides(sizes: Mapping[str, int], itemsize: int) -> dict[str, int]:
    strides = {}
    for axis in reversed(list(sizes)):
        strides[axis] = itemsize
        itemsize *= sizes[axis]
    return strides


def even_tile(size: int, about: int) -> int:
    """A tile of at most `about` that leaves no small remainder."""
    return -(-size // -(-size // max(1, about)))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
