"""The workloads of the sweep. A curve varies one thing for one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ELEMENTS = 2**20  # where the size is not what varies: in the cache, yet worth threads

MATRIX_KERNELS = {
    "layer_norm": "layer_norm {} ab {}",
    "layer_norm_backward": "layer_norm_backward {} ab {}",
    "rms_norm": "rms_norm {} ab {}",
    "reorder transpose": "reorder {} ab {} to=ba",
    "reorder cast": "reorder {} ab {} as=bfloat16",
}
_IMAGE_OPERATIONS = {
    "batch_norm": "",
    "batch_norm_train": "",
    "batch_norm_backward": "",
    "group_norm": "g=1",
    "max_pool": "k=3 s=2 p=1",
    "max_pool_backward": "k=3 s=2 p=1",
    "avg_pool": "k=2 s=2",
}
IMAGE_KERNELS = {
    f"{op} {layout}": f"{op} {{}} {layout} {{}} {options}".strip()
    for op, options in _IMAGE_OPERATIONS.items()
    for layout in ("nchw", "nhwc")
} | {
    "reorder nchw-nhwc": "reorder {} nchw {} to=nhwc",
    "reorder nhwc-nchw": "reorder {} nhwc {} to=nchw",
    "reorder nchw-nChw16c": "reorder {} nchw {} to=nChw16c",
}

CHANNELS = [1, 2, 3, 4, 7, 8, 16, 19, 32, 64, 100, 200, 256, 1000]
ROWS = [17, 32, 50, 64, 100, 128, 200, 768, 1000, 4096, 16384, 65536]
PLANES = [(n, n) for n in (2, 3, 4, 7, 14, 17, 28, 56, 112, 224, 512)] + [
    (1080, 1920),
    (2160, 3840),
]
FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int32", "int16", "uint16", "int8", "uint8"]
OFFSETS = [0, 1, 4, 16, 32]  # bytes past a cache line


class Curve(NamedTuple):
    sweep: str
    kernel: str
    lines: dict[str, str]  # by the label on the x axis


def all_curves() -> Iterator[Curve]:
    for kernel, template in (MATRIX_KERNELS | IMAGE_KERNELS).items():
        is_matrix = kernel in MATRIX_KERNELS
        for sweep, shapes in (_matrix_shapes() if is_matrix else _image_shapes()).items():
            lines = {label: _line(template, dims) for label, dims in shapes.items()}
            yield Curve(sweep, kernel, lines)
        usual = _filled(1000) if is_matrix else _filled(64, 56, 56)
        dtypes = FLOATS if "backward" in kernel else FLOATS + INTEGERS
        yield Curve("dtype", kernel, {dtype: _line(template, usual, dtype) for dtype in dtypes})
        shifted = {f"+{n}": f"{_line(template, usual)} offset={n}" for n in OFFSETS}
        yield Curve("unaligned", kernel, shifted)


def _matrix_shapes() -> dict[str, dict[str, Sequence[int]]]:
    return {
        "size": {label: (side * 4, side * 4) for label, side in _sizes().items()},
        "row": {str(n): _filled(n) for n in ROWS},
        "stride": {str(n): (1000, n) for n in _around(512, 1024, 2048, 4096)},
    }


def _image_shapes() -> dict[str, dict[str, Sequence[int]]]:
    return {
        "size": {label: (1, 16, side, side) for label, side in _sizes().items()},
        "channels": {str(c): _filled(c, 28, 28) for c in CHANNELS},
        "plane": {f"{h}x{w}": _filled(16, h, w) for h, w in PLANES},
        "stride": {f"{n}x{n}": _filled(64, n, n) for n in _around(32, 64, 128, 256)},
    }


def _sizes() -> dict[str, int]:
    """Inputs of 1 KB to 1 GB, each as the side of 16 square float32 planes."""
    return {f"{4 ** (i % 5)} {'KMG'[i // 5]}B": 4 << i for i in range(11)}


def _around(*powers_of_two: int) -> list[int]:
    return [power + step for power in powers_of_two for step in (-1, 0, 1)]


def _filled(*item: int) -> tuple[int, ...]:
    """A batch of such items, of about ELEMENTS in all."""
    return max(1, ELEMENTS // math.prod(item)), *item


def _line(template: str, dims: Sequence[int], dtype: str = "float32") -> str:
    return template.format("x".join(map(str, dims)), dtype)
