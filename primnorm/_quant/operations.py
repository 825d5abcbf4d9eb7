"""The operations behind `quantize`, `dequantize`, `fake_quantize` and `pack_weights`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._args import scales
from primnorm._args.coerce import Array
from primnorm._args.layout import Layout, as_layout
from primnorm._args.quant import (
    LARGEST_INVERTIBLE,
    SMALLEST_INVERTIBLE,
    Quant,
    QuantKind,
    as_quantized_format,
)
from primnorm._call.operation import shared
from primnorm._fusion.arguments import Fusion
from primnorm._norm.operations import plan_moments_of
from primnorm._plan.builder import Arrays, Builder
from primnorm._quant.packed import PackedWeights
from primnorm._reorder.operations import Reordering

_MOST_REMEMBERED_BYTES = 16 << 10
_SCALAR_FLOATS = float, np.float32, np.float64
_SCALAR_INTEGERS = int, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64


def unpacked(
    scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> tuple[QuantKind, Array, Array]:
    """A `Quant`'s parts. For two plain numbers, that is much quicker than making one."""
    is_scalar = axis is None and block_size is None
    if isinstance(scale, Quant):
        if not (is_scalar and type(zero_point) is int and zero_point == 0):
            raise TypeError("scale is a Quant, which has its own zero_point, axis and block_size")
        return scale._kind, scale._scale, scale._zero_point
    is_plain = is_scalar and type(scale) in _SCALAR_FLOATS and type(zero_point) in _SCALAR_INTEGERS
    if is_plain and SMALLEST_INVERTIBLE <= float(scale) <= LARGEST_INVERTIBLE:
        like = _with_zero_point(zero_point)
        return like._kind, np.array(float(scale)), like._zero_point
    is_small = (
        type(scale) is np.ndarray
        and scale.dtype.char in "fd"
        and scale.nbytes <= _MOST_REMEMBERED_BYTES
    )
    if is_small and type(zero_point) is type(axis) is int and block_size is None:
        quant = _along_one_axis(scale.tobytes(), scale.dtype, scale.shape, zero_point, axis)
    else:
        quant = Quant(scale, zero_point, axis, block_size)
    return quant._kind, quant._scale, quant._zero_point


@functools.lru_cache(maxsize=512, typed=True)
def _with_zero_point(zero_point: int) -> Quant:
    return Quant(1.0, zero_point)


@functools.lru_cache(maxsize=64)
def _along_one_axis(
    scales: bytes, dtype: Any, shape: tuple[int, ...], zero_point: int, axis: int
) -> Quant:
    """Checking a layer's scales again would take as long as quantizing many thousand values."""
    return Quant(np.frombuffer(scales, dtype).reshape(shape), zero_point, axis)


@dataclass(eq=False)
class _WithDefaultDtype(Reordering):
    default_dtype: Any = None  # without `dtype` or `out`

    def build(self, builder: Builder) -> None:
        is_open = self.dtype is None and "out" not in builder.arrays
        self.move(builder, self.default_dtype if is_open else self.dtype).finish()


class _Dequantizing(_WithDefaultDtype):
    names = "q", "out", *scales.NAMES


QUANTIZING = _WithDefaultDtype, _Dequantizing  # those whose result is one array


@shared
def quantizing(dtype: Any, kind: QuantKind) -> Reordering:
    default = _default_dtype(kind)
    return _WithDefaultDtype(
        dtype, fusion=Fusion(dst=kind), keeps_order=True, default_dtype=default
    )


def _default_dtype(kind: QuantKind) -> Any:
    return np.int8 if kind.default_dtype is None else kind.default_dtype


@shared
def dequantizing(dtype: Any, kind: QuantKind) -> Reordering:
    return _Dequantizing(dtype, fusion=Fusion(src=kind), keeps_order=True, default_dtype=np.float32)


@shared
def fake_quantizing(dtype: Any, kind: QuantKind) -> Reordering:
    through = as_quantized_format(_default_dtype(kind) if dtype is None else dtype)
    return Reordering(fusion=Fusion(dst=kind), keeps_order=True, through=through)


class _Packing(Reordering):
    names = "w", "out", *scales.NAMES

    def __post_init__(self) -> None:
        super().__post_init__()
        self._layout = as_layout(self.dst, "dst")
        self._letters = [*self._layout._letters, *(letter for letter, _ in self._layout._blocks)]

    def build(self, builder: Builder) -> None:
        call = self.move(builder, np.int8)
        # The sums over all dimensions but g and o. Means of int8 are exact enough to give them.
        summed = tuple(axis for axis, letter in enumerate(self._letters) if letter not in "go")
        builder.arrays["packed"] = call.y
        mean, _, count = plan_moments_of(builder, "packed", summed)
        call.finish(mean, count, *(call.sizes[letter] for letter in self._layout._letters))

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> PackedWeights:
        data, mean, count, *sizes = outputs
        layout, letters = self._layout, self._letters
        kept = [letter for letter in letters if letter in "go"]
        shape = [data.shape[letters.index(c)] * layout._block(c) for c in "go" if c in kept]
        totals = np.rint(mean * count).astype(np.int64)
        totals = totals.transpose(sorted(range(len(kept)), key=kept.__getitem__)).reshape(shape)
        return PackedWeights(
            data,
            Layout(layout.tag, **dict(zip(layout._letters, sizes, strict=False))),
            self.scale_adjust,
            s8s8_compensation=(-128 * totals).astype(np.int32),
            zero_point_compensation=(-totals).astype(np.int32),
        )


@shared
def packing(src: Layout, dst: Layout, fusion: Fusion, scale_adjust: float) -> Reordering:
    return _Packing(np.int8, src, dst, fusion=fusion, scale_adjust=scale_adjust)
