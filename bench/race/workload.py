"""One line of a workload table, and the seeded data that every contender gets for it."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers the dtype names)
import numpy as np

from bench.race.onednn import Array, aligned_zeros, physical_shape

SCALE = 0.05  # of every float to int8 conversion
NUMPY_OFFSET = 16  # bytes into a page, where NumPy starts a large array
BEYOND_CACHE = 100e6  # bytes moved
FAMILIES = "norm", "softmax", "pool", "reorder"
TABLES = {name: Path(__file__).with_name(f"{name}.txt") for name in ("workloads", "further")}
IMAGES = Path(__file__).with_name("images.txt")  # raced against OpenCV
RESIZES = Path(__file__).with_name("resizes.txt")  # against Pillow, PyTorch and OpenCV
ONE_CORE = Path(__file__).with_name("one_core.txt")  # raced against plain C


def read(path: Path, pattern: str = "") -> list[str]:
    """The lines of a table that match a regex, without comments and alignment."""
    lines = (" ".join(line.split()) for line in path.read_text().splitlines())
    return [line for line in lines if line and line[0] != "#" and re.search(pattern, line)]


class Workload:
    """`operation dims layout dtype option=value ...`, with logical dims: N, C, then space.

    Options: `k`, `s`, `p` and `mode` (a pool's kernel, stride and padding), `g` (groups), `to` and
    `as` (the result's layout and dtype), `relu=1` or `post` (a fused activation), `center` and
    `spread` (of float data), `offset` (of the arrays within a page, in bytes), and `size`, `m`
    and `aa` (a resize's size, method and antialiasing).
    """

    def __init__(self, line: str) -> None:
        self.op, dims, self.layout, dtype, *rest = line.split()
        options = dict(word.split("=") for word in rest)
        self.dims = tuple(map(int, dims.split("x")))
        self.dtype = np.dtype(dtype)
        self.out_dtype = np.dtype(options.get("as", dtype))
        self.to = options.get("to", self.layout)
        self.post = "relu" if "relu" in options else options.get("post")
        self.center, self.spread = float(options.get("center", 0)), float(options.get("spread", 1))
        self.offset = int(options.get("offset", NUMPY_OFFSET))
        self.k, self.s, self.p, self.groups = (int(options.get(key, 0)) for key in "kspg")
        self.size = tuple(int(n) for n in options.get("size", "").split("x") if n)
        self.method: Any = options.get("m")
        self.padding_mode = options.get("mode")
        self.antialias = options.get("aa") == "1"
        self.rank = len(self.dims) - 2
        self.blocked = any(c.isdigit() for c in self.layout + self.to)
        self.quantizes = self.out_dtype == np.int8 and self.dtype != np.int8
        self.backward = self.op.endswith("_backward")
        channels = self.dims[-1] if self.layout == "ab" else self.dims[1]
        params = np.random.default_rng(1).uniform(0.5, 1.5, (4, channels)).astype(np.float32)
        self.weight, self.bias, self.mean, self.var = params

    @property
    def family(self) -> str:
        return next(name for name in (*FAMILIES, "resize") if name in self.op)

    @property
    def permutation(self) -> list[int]:
        """Of a reorder between plain layouts."""
        return [self.layout.index(letter) for letter in self.to]

    @property
    def y_dims(self) -> tuple[int, ...]:
        if self.size:
            return (*self.dims[:2], *self.size)
        if "pool" not in self.op:
            return self.dims
        sizes = ((n + 2 * self.p - self.k) // self.s + 1 for n in self.dims[2:])
        return (*self.dims[:2], *sizes)

    @cached_property
    def x(self) -> Array:
        return self._random(self.dims, seed=2)

    @cached_property
    def dy(self) -> Array:
        return self._random(self.y_dims, seed=3)

    def new_out(self) -> Array:
        return self._zeros(self.dims if self.backward else self.y_dims, self.to, self.out_dtype)

    def bytes_moved(self) -> int:
        """Every tensor that the job needs, read or written once."""
        x, y = math.prod(self.dims), math.prod(self.y_dims)
        reads_x_too = self.backward and "norm" in self.op
        return x * self.dtype.itemsize * (1 + reads_x_too) + y * self.out_dtype.itemsize

    def agree(self, result: Array, expected: Array) -> bool:
        """Whether two results differ by no more than rounding to the result's dtype explains."""
        if self.out_dtype.kind in "iu":
            return np.allclose(result, expected, rtol=0, atol=1)
        tolerance = {1: 0.13, 2: 0.02}.get(self.out_dtype.itemsize, 1e-3)
        absolute = 1e-7 if self.op == "softmax" else tolerance
        return np.allclose(result, expected, rtol=tolerance, atol=absolute)

    def _zeros(self, dims: tuple[int, ...], layout: str, dtype: np.dtype[Any]) -> Array:
        return aligned_zeros(physical_shape(dims, layout), dtype, self.offset)

    def _random(self, dims: tuple[int, ...], seed: int) -> Array:
        array = self._zeros(dims, self.layout, self.dtype)
        count = min(array.size, 1_000_003)  # a prime, so that rows differ
        values: Array = np.random.default_rng(seed).standard_normal(count, dtype=np.float32)
        if self.dtype.kind in "iu":
            values = (values * 20 + 100 * (self.dtype.kind == "u")).clip(-127, 255).astype(np.int16)
        else:
            values = values * self.spread + self.center
        values, flat = values.astype(self.dtype), array.reshape(-1)
        for start in range(0, flat.size, values.size):  # repeating is far faster than drawing
            flat[start : start + values.size] = values[: flat.size - start]
        return array
