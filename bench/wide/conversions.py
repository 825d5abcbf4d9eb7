"""Lines for transpositions, casts and quantization."""

from __future__ import annotations

from functools import partial
from typing import Any

import cv2
import ml_dtypes
import numpy as np
import torch

import primnorm as pn
from bench.wide.source import Line, Source, tensor

MOVED = "float32", "float32", "float32", "float64", "float16", "uint8"
CASTS = {
    "float32": ["float16", "bfloat16", "float64", "float8_e4m3fn"],
    **{name: ["float32"] for name in ("float64", "float16", "bfloat16", "int16", "int32")},
    "uint8": ["float32", "float16", "int32"],
}
SCALE = 0.05


def _copies(view: Any) -> dict[str, Any]:
    return {"numpy": partial(np.ascontiguousarray, view), "torch": tensor(view).contiguous}


def transpose(draw: Source, _: str) -> Line:
    dtype, rank = draw.choice(MOVED), draw.choice([2, 2, 3, 4])
    x = draw.values(draw.sides(draw.elements(dtype), rank), dtype)
    while (axes := tuple(draw.sample(range(rank), rank))) == tuple(range(rank)):
        pass
    rivals = _copies(x.transpose(axes))
    if rank == 2 and dtype != "float16":
        rivals["opencv"] = partial(cv2.transpose, x)
    return Line(partial(pn.transpose, x, axes), rivals)


def turn_picture(draw: Source, _: str) -> Line:
    x, _ = draw.picture(["uint8", "uint8", "uint16", "float32"])
    turns: list[tuple[Any, Any]] = [
        (np.rot90(x), partial(cv2.rotate, x, cv2.ROTATE_90_COUNTERCLOCKWISE)),
        (x.swapaxes(0, 1), partial(cv2.transpose, x)),
        (x[:, ::-1], partial(cv2.flip, x, 1)),
    ]
    if x.shape[2:] == (3,):
        turns.append((x[..., ::-1], partial(cv2.cvtColor, x, cv2.COLOR_RGB2BGR)))
    view, theirs = draw.choice(turns)
    ours = partial(pn.transpose, view, tuple(range(x.ndim)))
    return Line(ours, {"opencv": theirs, "numpy": partial(np.ascontiguousarray, view)})


def reorder(draw: Source, _: str) -> Line:
    x, layout = draw.images(draw.choice(MOVED))
    other = "nhwc" if layout == "nchw" else "nchw"
    view = x.transpose([layout.index(letter) for letter in other])
    if x.dtype == np.uint8 and draw.chance(0.5):
        rival = partial(tensor(view).to, torch.float32, memory_format=torch.contiguous_format)
        theirs: dict[str, Any] = {
            "numpy": partial(view.astype, np.float32, order="C"),
            "torch": rival,
        }
        return Line(partial(pn.reorder, x, layout, other, dtype="float32"), theirs)
    copies = {"numpy": x.copy} if view.flags.c_contiguous else _copies(view)  # one channel
    return Line(partial(pn.reorder, x, layout, other), copies)


def cast(draw: Source, _: str) -> Line:
    source = draw.choice(["float32", "float32", *CASTS])
    target = draw.choice(CASTS[source])
    x = draw.array(draw.matrix("float32"), source)
    theirs: dict[str, Any] = {"numpy": partial(x.astype, target)}
    theirs["torch"] = partial(tensor(x).to, getattr(torch, target))
    return Line(partial(pn.cast, x, target), theirs)


def _scales(draw: Source, dtype: str) -> tuple[Any, Any, dict[str, Any]]:
    """A matrix, and a scale for all of it or for each row or column."""
    x, axis = draw.array(draw.matrix("float32"), dtype), draw.choice([None, 0, 1])
    if axis is None:
        return x, np.float32(SCALE), {}
    return x, SCALE * (1 + abs(draw.values([x.shape[axis]], "float32"))), {"axis": axis}


def _quantized(x: Any, scale: Any) -> Any:
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


def with_given_scales(draw: Source, name: str) -> Line:
    x, scale, along = _scales(draw, "int8" if name == "dequantize" else "float32")
    broadcast = scale[:, None] if along.get("axis") == 0 else scale
    t, factor = tensor(x), torch.as_tensor(broadcast)
    rivals: dict[str, Any]
    if name == "dequantize":
        rivals = {"numpy": lambda: x * broadcast, "torch": lambda: t * factor}
        return Line(partial(pn.dequantize, x, scale, **along), rivals)
    if name == "quantize":
        rivals = {"numpy": partial(_quantized, x, broadcast)}
        rivals["torch"] = lambda: (t / factor).round_().clamp_(-128, 127).to(torch.int8)
        return Line(partial(pn.quantize, x, scale, dtype="int8", **along), rivals)
    theirs = partial(torch.fake_quantize_per_tensor_affine, t, SCALE, 0, -128, 127)
    if along:
        zeros = torch.zeros(len(scale), dtype=torch.int32)
        per_channel = torch.fake_quantize_per_channel_affine
        theirs = partial(per_channel, t, tensor(scale), zeros, along["axis"], -128, 127)
    rivals = {"torch": theirs, "numpy": lambda: _quantized(x, broadcast) * broadcast}
    return Line(partial(pn.fake_quantize, x, pn.Quant(scale, dtype="int8", **along)), rivals)


def with_computed_scales(draw: Source, name: str) -> Line:
    x, _, along = _scales(draw, "float32")
    t, reduced = tensor(x), 1 - along["axis"] if along else (0, 1)

    def in_numpy() -> Any:
        scale = abs(x).max(reduced, keepdims=True) / 127
        return scale if name == "calibrate" else _quantized(x, scale)

    def in_torch() -> Any:
        scale = t.abs().amax(reduced, keepdim=True) / 127
        return scale if name == "calibrate" else (t / scale).round_().to(torch.int8)

    return Line(partial(getattr(pn, name), x, **along), {"numpy": in_numpy, "torch": in_torch})


def nibbles(draw: Source, name: str) -> Line:
    shape = draw.elements("uint8") // 256, 256
    codes = draw.values(shape, "uint8") & 15
    if name == "pack_bits":
        ours = partial(pn.pack_bits, codes.view(ml_dtypes.uint4), axis=-1)
        return Line(ours, {"numpy": lambda: codes[:, ::2] | codes[:, 1::2] << 4})
    data = codes[:, ::2] | codes[:, 1::2] << 4
    theirs = {"numpy": lambda: np.stack([data & 15, data >> 4], -1)}
    return Line(partial(pn.unpack_bits, data, "uint4", shape, axis=-1), theirs)


def pack_weights(draw: Source, _: str) -> Line:
    side = draw.choice([1, 3])
    outputs, inputs = (-(-n // 16) for n in draw.sides(draw.elements("float32") / side**2, 2))
    w = draw.values([16 * outputs, 16 * inputs, side, side], "float32")

    def theirs() -> Any:
        q = _quantized(w, np.float32(SCALE))
        blocks = q.reshape(outputs, 16, inputs, 4, 4, side, side).transpose(0, 2, 5, 6, 3, 1, 4)
        return np.ascontiguousarray(blocks), q.sum((1, 2, 3), np.int32)

    ours = partial(pn.pack_weights, w, "oihw", "OIhw4i16o4i", dst_quant=pn.Quant(SCALE))
    return Line(ours, {"numpy": theirs})
