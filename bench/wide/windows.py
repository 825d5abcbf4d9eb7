"""Lines for pools, image filters, rolling windows and resizing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import bottleneck
import cv2
import numpy as np
import torch.nn.functional as F

import primnorm as pn
from bench.wide.source import FLOATS, Line, Source, channels_first, gradient, in_layout

PIXELS = "uint8", "uint8", "uint8", "uint16", "float32", "float32"
WINDOWS = (2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 2, 0), (5, 1, 2), (4, 4, 0), (3, 3, 0)
OPENCV_METHODS = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
}


def _batch(draw: Source) -> tuple[Any, str, int]:
    rank = draw.choice([1, 2, 2, 2, 2, 3])
    dtype = draw.choice(FLOATS if rank == 2 else ["float32"])  # PyTorch lacks some others
    return *draw.images(dtype, rank), rank


def _beside_torch(
    draw: Source, name: str, theirs: Callable[..., Any], x: Any, *args: Any, **options: Any
) -> Line:
    """Forward or backward. Only sliding windows need their arguments again."""
    layout, kind = options["layout"], name.removesuffix("_backward")
    forward, t = partial(getattr(pn, kind), x, *args, **options), channels_first(x, layout)
    if name == kind:
        return Line(forward, {"torch": in_layout(partial(theirs, t), layout)})
    dy = draw.values(forward().shape, x.dtype)
    if kind == "max_pool":
        options["taps"] = forward(return_taps=True)[1]
    elif kind == "adaptive_max_pool":
        options["indices"] = forward(return_indices=True)[1]
    again = args if kind in ("max_pool", "avg_pool") else ()
    rival = in_layout(gradient(theirs, channels_first(dy, layout), t), layout)
    return Line(partial(getattr(pn, name), dy, x, *again, **options), {"torch": rival})


def pool(draw: Source, name: str) -> Line:
    (x, layout, rank), window = _batch(draw), draw.choice(WINDOWS)
    function = getattr(F, f"{name.removesuffix('_backward')}{rank}d")
    args = (draw.choice([1, 2, 3]), *window[:2]) if name == "lp_pool" else window
    options: dict[str, Any] = {"ceil_mode": True} if name != "lp_pool" and draw.chance(0.1) else {}
    if name == "max_pool":
        options |= draw.choice([{}, {}, {}, {"return_indices": True}, {"dilation": 2}])
    if name == "lp_pool":
        x = abs(x)  # PyTorch takes no magnitudes

    def theirs(t: Any) -> Any:
        return function(t, *args, **options)

    return _beside_torch(draw, name, theirs, x, *args, layout=layout, **options)


def adaptive_pool(draw: Source, name: str) -> Line:
    (x, layout, rank), size = _batch(draw), draw.choice([1, 1, 2, 3, 6, 7])
    function = getattr(F, f"{name.removesuffix('_backward')}{rank}d")
    return _beside_torch(draw, name, lambda t: function(t, size), x, size, layout=layout)


def image_filter(draw: Source, name: str) -> Line:
    (x, layout), side = draw.picture(PIXELS), draw.between(1, 20) * 2 + 1
    ours = partial(getattr(pn, name), x, side, 1, side // 2, layout=layout)
    if name == "avg_pool":
        ours = partial(ours, padding_mode="reflect", dtype=x.dtype.name)
        return Line(ours, {"opencv": partial(cv2.blur, x, (side, side))})
    function = cv2.dilate if name == "max_pool" else cv2.erode
    return Line(ours, {"opencv": partial(function, x, np.ones((side, side), np.uint8))})


def smoothing(draw: Source, name: str) -> Line:
    (x, layout), sigma = draw.picture(PIXELS), draw.between(7, 100) / 10
    options: dict[str, Any] = {"padding_mode": "reflect", "layout": layout, "dtype": x.dtype.name}
    side = 2 * int(4 * sigma + 0.5) + 1
    if name == "gaussian_filter":
        theirs = partial(cv2.GaussianBlur, x, (side, side), sigma)
        return Line(partial(pn.gaussian_filter, x, sigma, **options), {"opencv": theirs})
    weights = np.bartlett(side + 2)[1:-1] / (side // 2 + 1)
    theirs = partial(cv2.sepFilter2D, x, -1, weights, weights)
    return Line(partial(pn.separable_filter, x, [weights] * 2, **options), {"opencv": theirs})


def ranking(draw: Source, name: str) -> Line:
    if name == "mode_pool":  # a level of a pyramid of labels, against one-hot votes
        (x, layout), count = draw.picture(["uint8", "uint16"]), draw.between(2, 12)
        x = x[: len(x) // 2 * 2, : x.shape[1] // 2 * 2] % count

        def vote() -> Any:
            corners = [x[row::2, column::2] for row in range(2) for column in range(2)]
            votes = [sum((c == label).view(np.uint8) for c in corners) for label in range(count)]
            return np.argmax(votes, 0)

        return Line(partial(pn.mode_pool, x, 2, layout=layout), {"numpy": vote})
    x, layout = draw.picture(PIXELS)
    side = draw.between(1, 7 if x.dtype == np.uint8 else 2) * 2 + 1  # OpenCV has no others
    ours = partial(pn.median_pool, x, side, 1, side // 2, padding_mode="edge", layout=layout)
    return Line(ours, {"opencv": partial(cv2.medianBlur, x, side)})


def rolling(draw: Source, name: str) -> Line:
    dtype = draw.choice(["float32", "float64"])
    count, series = draw.elements(dtype), draw.choice([1, 1, draw.between(2, 500)])
    axis = draw.randrange(2)
    x = draw.values([series, count // series][:: 1 if axis else -1], dtype)
    if series == 1:
        x, axis = x.ravel(), 0
    window = draw.between(3, max(3, min(5000, x.shape[axis] // 4)))
    options: dict[str, Any] = {"skip_nan": True, "min_count": window} if draw.chance(0.5) else {}
    ours = partial(getattr(pn, name), x, window, 1, [(window - 1, 0)], axes=axis, **options)
    function = getattr(bottleneck, f"move_{name.removesuffix('_pool').replace('avg', 'mean')}")
    if name == "avg_pool":
        ours = partial(ours, count_include_pad=False)
    theirs = partial(function, x, window, options.get("min_count", 1), axis)
    return Line(ours, {"bottleneck": theirs})


def _scaled(draw: Source, sides: Any, factor: float) -> tuple[int, ...]:
    return tuple(max(2, round(side * factor * draw.uniform(0.9, 1.1))) for side in sides)


def resize_picture(draw: Source, _: str) -> Line:
    factor, method = draw.between(12, 300) / 100, draw.choice(["linear", *OPENCV_METHODS])
    x, layout = draw.picture(PIXELS, factor**2)
    size = _scaled(draw, x.shape[:2], factor)
    options: dict[str, Any] = {"method": method, "antialias": False, "layout": layout}
    ours = partial(pn.resize, x, size, **options)
    theirs = partial(cv2.resize, x, size[::-1], interpolation=OPENCV_METHODS[method])
    line = Line(ours, {"opencv": theirs})
    # OpenCV's steps have 16 bits after the point, so it often takes a neighbour of the nearest.
    return line._replace(may_differ=0.3) if method == "nearest" else line


def resize_batch(draw: Source, name: str) -> Line:
    factor, method = draw.between(25, 300) / 100, draw.choice(["nearest", "linear", "cubic"])
    x, layout = draw.images("float32", 2, factor**2)
    size = _scaled(draw, channels_first(x, layout).shape[2:], factor)
    antialias = method != "nearest" and draw.chance(0.5)
    mode = "nearest-exact" if method == "nearest" else f"bi{method}"
    theirs = partial(F.interpolate, size=size, mode=mode, antialias=antialias)
    options = {"method": method, "antialias": antialias, "layout": layout}
    return _beside_torch(draw, name, theirs, x, size, **options)
