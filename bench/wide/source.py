"""One line of the wide table, and the random choices that lines are drawn from."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from bench.race.onednn import Array

Call = Callable[[], Any]

IN_CACHE, BEYOND_CACHE = (200e3, 2e6), (24e6, 48e6)  # bytes of the larger of input and result
FLOATS = *["float32"] * 5, "float64", "float16", "bfloat16"
CHANNELS = 1, 3, 4, 8, 16, 24, 32, 64, 96, 128, 256, 512


class Line(NamedTuple):
    """Each call returns its main result alone, or first in a tuple."""

    ours: partial[Any]
    theirs: Mapping[str, Call]  # by library
    may_differ: float = 0.03  # the share of their values, such as at ties and borders

    def __str__(self) -> str:
        arguments = [*map(_shown, self.ours.args)]
        arguments += [f"{name}={_shown(value)}" for name, value in self.ours.keywords.items()]
        return f"{self.ours.func.__name__}({', '.join(arguments)})"


def _shown(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value) if isinstance(value, str | float | int | tuple | list) else "…"
    steps = "×".join(str(stride // value.itemsize) for stride in value.strides)
    layout = "" if value.flags.c_contiguous else f" by {steps}"
    return f"{value.dtype}[{'×'.join(map(str, value.shape))}{layout}]"


def tensor(array: Array) -> torch.Tensor:
    """Of the same memory."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def gradient(function: Callable[..., Any], dy: torch.Tensor, *inputs: torch.Tensor) -> Call:
    """PyTorch's backward pass alone."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, dy, retain_graph=True)


class Source(random.Random):
    def __init__(self, seed: str, is_large: bool) -> None:
        super().__init__(seed)
        self.bytes = self.between(*(BEYOND_CACHE if is_large else IN_CACHE))

    def between(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def elements(self, dtype: str) -> int:
        return self.bytes // np.dtype(dtype).itemsize

    def sides(self, elements: float, rank: int) -> list[int]:
        """Of about this product, and within a few times of each other."""
        ratios = [self.uniform(1, 2.5) for _ in range(rank)]
        unit = (elements / math.prod(ratios)) ** (1 / rank)
        return [max(2, round(unit * ratio)) for ratio in ratios]

    def matrix(self, dtype: str, shortest: int = 4) -> list[int]:
        """Half of the rows are multiples of 16."""
        length = self.between(shortest, 8192)
        length += -length % self.choice([1, 16])
        return [max(2, self.elements(dtype) // length), length]

    def batch(self, dtype: str, rank: int) -> list[int]:
        """N, C and so many spatial sides, each of at least 7."""
        channels = self.choice(CHANNELS) if self.chance(0.8) else self.between(2, 400)
        pixels = self.elements(dtype) / channels
        area = self.between(7**rank, max(7**rank, min(pixels, 250_000)))
        sides = [max(7, side) for side in self.sides(area, rank)]
        return [max(1, round(pixels / math.prod(sides))), channels, *sides]

    def values(self, shape: Sequence[int], dtype: Any) -> Array:
        """A plain array, which lies wherever NumPy puts it."""
        rng = np.random.default_rng(self.getrandbits(32))
        some = rng.standard_normal(min(math.prod(shape), 100_003), np.float32)  # a prime
        if (kind := np.dtype(dtype).kind) in "iu":
            some = (some * 25 + 128 * (kind == "u")).clip(-127, 255)
        return np.resize(some.astype(dtype), shape)

    def array(self, shape: Sequence[int], dtype: Any) -> Array:
        """Mostly a plain one; or a slice of a wider one, or one with its last axes swapped."""
        *outer, rows, length = shape
        if self.chance(0.8):
            return self.values(shape, dtype)
        if self.chance(0.7):
            return self.values([*outer, rows, length + self.between(2, 40)], dtype)[..., 1:][
                ..., :length
            ]
        return self.values([*outer, length, rows], dtype).swapaxes(-1, -2)

    def images(self, dtype: str, rank: int = 2, area: float = 1) -> tuple[Array, str]:
        """A batch and its layout. With an `area` above 1, it is that much smaller."""
        self.bytes = round(self.bytes / max(1, area))
        (n, c, *sides), letters = self.batch(dtype, rank), "dhw"[3 - rank :]
        if self.chance(0.5):
            return self.values([n, *sides, c], dtype), f"n{letters}c"
        return self.values([n, c, *sides], dtype), f"nc{letters}"

    def picture(self, dtypes: Sequence[str], area: float = 1) -> tuple[Array, str]:
        """Grey, RGB or RGBA, and its layout. Some are crops, and some RGBA without their alpha."""
        dtype, channels = self.choice(dtypes), self.choice([(), (), (3,), (3,), (3,), (4,)])
        height, width = self.sides(self.elements(dtype) / max(1, area) / math.prod(channels), 2)
        layout = "hwc" if channels else "hw"
        if channels == (3,) and self.chance(0.12):
            return self.values([height, width, 4], dtype)[..., :3], layout
        if self.chance(0.15):
            return self.values([height + 9, width + 9, *channels], dtype)[4:-5, 4:-5], layout
        return self.values([height, width, *channels], dtype), layout


def channels_first(array: Array, layout: str) -> torch.Tensor:
    """A batch as PyTorch takes it, in the same memory."""
    return tensor(array).movedim(layout.index("c"), 1)


def in_layout(call: Call, layout: str) -> Call:
    """Its first result has the channels where `layout` has them."""

    def moved() -> Any:
        result = call()
        return (result[0] if isinstance(result, tuple) else result).movedim(1, -1)

    return moved if layout.endswith("c") else call
