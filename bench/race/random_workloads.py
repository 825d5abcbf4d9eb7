"""Seeded workloads of every kind, for the shapes that no table thought of."""

from __future__ import annotations

import math
import random

TITLE = "Random shapes, seed "
COUNT = 100
SMALLEST, LARGEST = 20_000, 8_000_000  # elements; sizes are uniform in their logarithm
CHANNELS = 3, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 512, 1024
FLOATS = *["float32"] * 4, "bfloat16", "float16"
WINDOWS = "k=2 s=2", "k=3 s=2 p=1", "k=3 s=1 p=1", "k=3 s=2", "k=5 s=1 p=2", "k=4 s=4"
CASTS = (
    *("float32 as=int8", "float32 as=float16", "float32 as=bfloat16"),
    *("float16 as=float32", "bfloat16 as=float32", "uint8 as=float32"),
)


def draw(seed: int, count: int = COUNT) -> list[str]:
    """Of every ten lines, three are norms, three reorders, three pools and one a softmax."""
    source = _Source(seed)
    kinds = (
        *(source.row_norm, source.channel_norm, source.channel_norm, source.softmax),
        *(source.pool, source.pool, source.pool_backward),
        *(source.layout_change, source.permutation, source.other_reorder),
    )
    return sorted(kinds[number % len(kinds)]() for number in range(count))


def title(seed: int) -> str:
    return f"{TITLE}{seed}"


def _line(op: str, dims: list[int], *rest: str) -> str:
    return " ".join([op, "x".join(map(str, dims)), *filter(None, rest)])


class _Source(random.Random):
    def between(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def length(self, low: int, high: int) -> int:
        """Half of them are multiples of 16."""
        size = self.between(low, high)
        return math.ceil(size / 16) * 16 if self.random() < 0.5 else size

    def matrix(self) -> list[int]:
        columns = self.length(32, 8192)
        return [max(2, self.between(SMALLEST, LARGEST) // columns), columns]

    def images(self) -> list[int]:
        channels = self.choice(CHANNELS) if self.random() < 0.8 else self.between(2, 400)
        pixels = self.between(SMALLEST, LARGEST) / channels
        height = self.between(7, max(7, min(math.sqrt(pixels), 512)))
        width = height if self.random() < 0.6 else max(7, round(height * self.uniform(0.6, 1.6)))
        return [max(1, round(pixels / (height * width))), channels, height, width]

    def layout(self, channels: int, dtype: str) -> str:
        blocked = ["nChw8c"] if channels % 8 == 0 and dtype == "float32" else []
        return self.choice(["nchw", "nchw", "nhwc", "nhwc", *blocked])

    def row_norm(self) -> str:
        op = self.choice(["layer_norm", "layer_norm", "rms_norm", "layer_norm_backward"])
        return _line(op, self.matrix(), "ab", self.choice(FLOATS))

    def channel_norm(self) -> str:
        op = self.choice(["batch_norm", "batch_norm_train", "batch_norm_backward", "group_norm"])
        dims, dtype = self.images(), self.choice(FLOATS)
        if op == "group_norm":
            groups = math.gcd(dims[1], self.choice([4, 8, 32]))
            return _line(op, dims, self.choice(["nchw", "nhwc"]), dtype, f"g={groups}")
        relu = "" if "backward" in op else self.choice(["", "relu=1"])
        return _line(op, dims, self.layout(dims[1], dtype), dtype, relu)

    def softmax(self) -> str:
        return _line("softmax", self.matrix(), "ab", self.choice(FLOATS))

    def pool(self, suffix: str = "") -> str:
        op, dims = self.choice(["max_pool", "avg_pool"]) + suffix, self.images()
        dtype = self.choice([*FLOATS, "uint8", "int8"] if op == "max_pool" else FLOATS)
        layout, window = self.layout(dims[1], dtype), self.choice(WINDOWS)
        if suffix and "s=1" in window:  # PyTorch would add up many gradients in 16 bits, and differ
            dtype = "float32"
        return _line(op, dims, layout, dtype, window)

    def pool_backward(self) -> str:
        return self.pool("_backward")

    def layout_change(self) -> str:
        dims = self.images()
        blocked = [f"nChw{block}c" for block in (8, 16) if dims[1] % block == 0]
        source, target = self.sample(["nchw", "nhwc", *self.sample(blocked, bool(blocked))], 2)
        dtype = self.choice([*["float32"] * 4, "uint8", "float32 as=int8", "uint8 as=float32"])
        return _line("reorder", dims, source, dtype, f"to={target}")

    def permutation(self) -> str:
        letters = target = "abcd"[: self.choice([2, 3, 4])]
        while target == letters:
            target = "".join(self.sample(letters, len(letters)))
        side = self.between(SMALLEST, LARGEST) ** (1 / len(letters))
        dims = [max(2, self.between(side / 2.5, side * 2.5)) for _ in letters]
        dtype = self.choice([*["float32"] * 4, "uint8", "float16", "float64"])
        return _line("reorder", dims, letters, dtype, f"to={target}")

    def other_reorder(self) -> str:
        """A conversion, or a convolution's weights."""
        if self.random() < 0.6:
            return _line("reorder", self.matrix(), "ab", self.choice(CASTS))
        dims = [*self.choices([32, 64, 96, 128, 256, 512], k=2), *[self.choice([1, 3, 3, 5])] * 2]
        target = self.choice(["to=OIhw16i16o", "to=OIhw8i8o", "to=OIhw4i16o4i as=int8"])
        return _line("reorder", dims, self.choice(["oihw", "hwio"]), "float32", target)
