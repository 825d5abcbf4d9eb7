"""Names for the axes of a norm's or pool's input, and views of arrays over its dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from primnorm._api.extras import Extras, Quantization
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.nest import View
from primnorm._planning.plan import Builder
from primnorm._runtime.dtypes import UINT8
from primnorm._values.layout import Layout, TrueSizes, as_layout

LANE = "lane"  # the axis within a block of channels; "c" then counts the blocks


class NamedAxes:
    """The axes of one call's input. Without letters they are named by their numbers."""

    def __init__(
        self,
        builder: Builder,
        shape: tuple[int, ...],
        extras: Extras,
        layout: Layout | str | None = None,
        has_letters: bool = True,
        is_pooled: bool = False,
    ) -> None:
        self._builder, self.true_sizes, self.block = builder, TrueSizes(), 0
        if layout is None:
            self.names = (
                _default_names(shape) if has_letters else [f"axis {i}" for i in range(len(shape))]
            )
            for name, size in zip(self.names, shape, strict=True):
                self.true_sizes.state(name, size, f"x of shape {shape}")
        else:
            self.names = self._read(as_layout(layout, "layout"), shape)
        self.sizes = dict(zip(self.names, shape, strict=True))
        dimensions = [name for name in self.names if name != LANE]
        self.src, self.dst = (
            Quantization(builder, side, kind, dimensions, bool(self.block), has_letters)
            for side, kind in (("src", extras.src), ("dst", extras.dst))
        )
        self.src.state_sizes(self.true_sizes)
        self.dst.state_sizes(self.true_sizes, ignored=self.spatial if is_pooled else ())

    def _read(self, layout: Layout, shape: tuple[int, ...]) -> list[str]:
        blocked = [letter for letter, _ in layout._blocks]
        if not set(layout._letters) <= set("ncdhw") or blocked not in ([], ["c"]):
            raise ValueError(
                f"layout {layout.tag!r} must have only the letters n, c, d, h and w,"
                " and at most one block, of c"
            )
        self.true_sizes.read(layout, "x", shape)
        self.block = layout._block("c") if blocked else 0
        return [*layout._letters, *[LANE] * len(blocked)]

    @property
    def spatial(self) -> list[str]:
        return [name for name in self.names if name not in ("n", "c", LANE)]

    @property
    def channels(self) -> int:
        return self.true_sizes.settle().get("c", 1)

    @property
    def room(self) -> int:
        """The channels with their padding."""
        return self.sizes.get("c", 1) * (self.block or 1)

    def place(self, array: ArrayInfo, dimensions: Sequence[str], name: str) -> View:
        """A view of an array over true dimensions; a copy has ones for padded channels."""
        if not self.block or "c" not in dimensions:
            return array.view(dimensions)
        if array.shape[position := dimensions.index("c")] < self.room:
            shape = (*array.shape[:position], self.room, *array.shape[position + 1 :])
            inside, dtype = tuple(map(slice, array.shape)), array.dtype

            def padded(values: np.ndarray) -> np.ndarray:
                whole = np.ones(shape, dtype)
                whole[inside] = values
                return whole

            array = self._builder.derive(
                array, padded, shape, dtype, f"{name}, padded to whole blocks"
            )
        return array.view(dimensions).split("c", "c", LANE, self.block)

    def padding_mask(self) -> dict[str, View]:
        if self.channels == self.room:
            return {}
        is_real = (np.arange(self.room) < self.channels).reshape(-1, self.block)
        return {"is_real": self._builder.constant(is_real, UINT8, ["c", LANE])}


def _default_names(shape: tuple[int, ...]) -> list[str]:
    if not 2 <= len(shape) <= 5:
        raise ValueError(
            f"x has shape {shape}, but without layout= it must have 2 to 5 axes: (N, C, spatial...)"
        )
    return ["n", "c", *"dhw"[5 - len(shape) :]]
