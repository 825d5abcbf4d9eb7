"""Names for the axes of a call's input, and views of arrays over its dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from primnorm._args.layout import Layout, TrueSizes, as_layout
from primnorm._args.quant import QuantKind
from primnorm._args.scales import Scales
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm._simd.formats import UINT8

LANE = "lane"  # the axis within a block of channels; "c" then counts the blocks


class NamedAxes:
    """The axes of one call's input. Without letters they are named by their numbers."""

    def __init__(
        self,
        builder: Builder,
        shape: tuple[Size, ...],
        layout: Layout | str | None = None,
        src: QuantKind | None = None,
        dst: QuantKind | None = None,
        has_letters: bool = True,
        resizes: bool = False,
        spatial: Sequence[int] | None = None,
    ) -> None:
        """A call that `resizes` has other spatial sizes in its result.

        Without letters, `spatial` has the numbers of those axes.
        """
        self._builder, self.true_sizes, self.block = builder, TrueSizes(), 0
        if layout is not None:
            self.names = self._read(as_layout(layout, "layout"), shape)
        else:
            numbered = [f"axis {i}" for i in range(len(shape))]
            self.names = _default_names(shape) if has_letters else numbered
            for name, size in zip(self.names, shape, strict=True):
                self.true_sizes.state(name, size, f"x of shape {shape}")
        self.sizes: dict[str, Size] = dict(zip(self.names, shape, strict=True))
        self.spatial = [name for name in self.names if name not in ("n", "c", LANE)]
        if spatial is not None:
            self.spatial = [self.names[number] for number in spatial]
        self.fix("c", LANE)
        self.dimensions = dimensions = [name for name in self.names if name != LANE]
        self.src = Scales(builder, "src", src, dimensions, bool(self.block), has_letters)
        self.dst = Scales(builder, "dst", dst, dimensions, bool(self.block), has_letters)
        self.src.refuse_blocks()
        self.dst.refuse_blocks()
        self.src.state_sizes(self.true_sizes)
        self.dst.state_sizes(self.true_sizes, ignored=self.spatial if resizes else ())

    def fix(self, *names: str) -> None:
        """Limit the plan to the sizes that these axes have now, since a model fixes them."""
        for name in filter(self.sizes.__contains__, names):
            self.sizes[name] = int(self.sizes[name])

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.sizes.values())

    @property
    def spatial_sizes(self) -> dict[str, Size]:
        return {axis: self.sizes[axis] for axis in self.spatial}

    def true_size(self, dimension: str) -> Size:
        return self.channels if dimension == "c" else self.sizes[dimension]

    def _read(self, layout: Layout, shape: tuple[int, ...]) -> list[str]:
        blocked = [letter for letter, _ in layout._blocks]
        if not set(layout._letters) <= set("ncdhw"):
            renamed = layout.tag.translate(str.maketrans("zyxt", "dhwn"))
            fits = set(renamed) <= set("ncdhw") and len(set(renamed)) == len(renamed)
            raise ValueError(
                f"layout {layout.tag!r} must have only the letters n (batch), c (channels), and"
                f" d, h and w (space){f'; did you mean {renamed!r}?' if fits else '.'}"
                " A pool, filter or resize can take the numbers of its axes as axes= instead"
            )
        if blocked not in ([], ["c"]):
            raise ValueError(f"layout {layout.tag!r} must have at most one block, of c")
        self.true_sizes.read(layout, "x", shape)
        self.block = layout._block("c") if blocked else 0
        return [*layout._letters, *[LANE] * len(blocked)]

    @property
    def channels(self) -> int:
        return int(self.true_sizes.settle().get("c", 1))

    @property
    def room(self) -> int:
        """The channels with their padding."""
        return int(self.sizes.get("c", 1)) * (self.block or 1)

    def place(self, array: ArrayInfo, dimensions: Sequence[str], name: str) -> View:
        """A view of an array over true dimensions; a copy has ones for padded channels."""
        if not self.block or "c" not in dimensions:
            return array.view(dimensions)
        position, room, dtype = dimensions.index("c"), self.room, array.dtype
        if array.shape[position] < room:

            def padded(values: np.ndarray) -> np.ndarray:
                shape = (*values.shape[:position], room, *values.shape[position + 1 :])
                whole = np.ones(shape, dtype)
                whole[tuple(map(slice, values.shape))] = values
                return whole

            shape = (*array.shape[:position], room, *array.shape[position + 1 :])
            why = f"{name}, padded to whole blocks"
            array = self._builder.derive([array], padded, shape, dtype, why)
        return array.view(dimensions).split("c", "c", LANE, self.block)

    def padding_mask(self) -> View | None:
        """Not 0 for the channels that are real."""
        if self.channels == self.room:
            return None
        is_real = (np.arange(self.room) < self.channels).reshape(-1, self.block)
        return self._builder.constant(is_real, UINT8, ["c", LANE])


def _default_names(shape: tuple[int, ...]) -> list[str]:
    if not 2 <= len(shape) <= 5:
        raise ValueError(
            f"x has shape {shape}, but without layout= it must have 2 to 5 axes: (N, C, spatial...)"
        )
    return ["n", "c", *"dhw"[5 - len(shape) :]]
