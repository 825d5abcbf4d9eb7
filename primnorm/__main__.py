"""`python -m primnorm`: the configuration, then each primitive checked and timed beside NumPy."""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import primnorm as pn

Call = Callable[[], Any]


def _standardized(x: Any, axis: tuple[int, ...]) -> Any:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def _cases() -> Iterator[tuple[str, Call, Call]]:
    """A name, our call, and the same in NumPy."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1024, 1024), np.float32)
    images = rng.standard_normal((4, 64, 56, 56), np.float32)
    groups = images.reshape(4, 8, -1)
    corners = [images[..., i::2, j::2] for i in range(2) for j in range(2)]
    yield "layer_norm", lambda: pn.layer_norm(rows), lambda: _standardized(rows, (1,))
    yield (
        "rms_norm",
        lambda: pn.rms_norm(rows),
        lambda: rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + 1e-5),
    )
    yield "batch_norm", lambda: pn.batch_norm(images), lambda: _standardized(images, (0, 2, 3))
    yield (
        "group_norm",
        lambda: pn.group_norm(images, 8),
        lambda: _standardized(groups, (2,)).reshape(images.shape),
    )
    yield (
        "max_pool",
        lambda: pn.max_pool(images, 2),
        lambda: np.maximum(np.maximum(*corners[:2]), np.maximum(*corners[2:])),
    )
    yield "avg_pool", lambda: pn.avg_pool(images, 2), lambda: sum(corners[1:], corners[0]) / 4
    yield (
        "reorder",
        lambda: pn.reorder(images, "nchw", "nhwc"),
        lambda: images.transpose(0, 2, 3, 1).copy(),
    )
    yield "transpose", lambda: pn.transpose(rows), lambda: rows.T.copy()
    yield "cast", lambda: pn.cast(rows, np.float16), lambda: rows.astype(np.float16)
    yield (
        "quantize",
        lambda: pn.quantize(rows, 0.05),
        lambda: np.rint(rows / np.float32(0.05)).clip(-128, 127).astype(np.int8),
    )


def _microseconds(call: Call) -> float:
    return min(timeit.repeat(call, number=1, repeat=20)) * 1e6


def main() -> int:
    pn.show_config()
    print("\nA kernel compiles at its first use, and comes from the cache after that.\n")
    print(f"{'':12}{'check':>8}{'primnorm':>13}{'NumPy':>13}{'speedup':>10}")
    wrong = 0
    for name, ours, theirs in _cases():
        agrees = np.allclose(ours(), theirs(), rtol=1e-4, atol=1e-4)
        wrong += not agrees
        mine, plain = _microseconds(ours), _microseconds(theirs)
        check = "ok" if agrees else "WRONG"
        print(f"{name:12}{check:>8}{mine:10.0f} us{plain:10.0f} us{plain / mine:9.1f}x", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
