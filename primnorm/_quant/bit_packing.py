"""The operations behind `pack_bits` and `unpack_bits`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from primnorm._args.coerce import as_array, as_axes, as_bytes, as_format
from primnorm._args.results import required
from primnorm._call.operation import Operation, shared
from primnorm._family.copies import contiguous
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size, ceil_div
from primnorm._plan.stage import make_stage
from primnorm._plan.tiles import Loops, cut, tile_sizes_for
from primnorm._plan.views import View
from primnorm._quant.kernels import PackBits, UnpackBits
from primnorm._simd.formats import FORMATS, UINT8, Format, format_of

_PACKED = [name for name, each in FORMATS.items() if each.code_bits in (2, 4)]


def _checked(stored: Format | None, name: str, given: Any) -> Format:
    if stored is None or stored.name not in _PACKED:
        raise TypeError(f"{name} must be one of {', '.join(_PACKED)}; got {given}")
    return stored


def _packed_shape(shape: tuple[Size, ...], axis: int | None, width: int) -> tuple[Size, ...]:
    if axis is None:
        return (ceil_div(math.prod(shape), 8 // width),)
    if as_axes(axis, len(shape)) != (len(shape) - 1,):
        raise ValueError(f"axis must be None or the last, -1; got {axis}")
    return *shape[:-1], ceil_div(shape[-1], 8 // width)


def _plan(
    builder: Builder,
    values: ArrayInfo,
    packed: ArrayInfo,
    width: int,
    axis: int | None,
    packs: bool,
) -> None:
    """Both arrays are contiguous."""
    if values.is_empty:
        return
    target, tiles, per_byte = builder.target, Loops.over_tiles(), 8 // width
    nest = {"row": 1, "value": values.size}
    if axis is not None and values.shape[-1] % per_byte != 0:
        nest = {"row": math.prod(values.shape[:-1]), "value": values.shape[-1]}
    sizes = tile_sizes_for(nest, tuning.tile_bytes(target, values.size), tuning.ROW_MULTIPLE)
    tile, row_bytes = cut(nest, sizes, tiles), ceil_div(nest["value"], per_byte)
    wide = tile.of(View(values.address, UINT8, {"row": nest["value"], "value": 1}))
    narrow = View(packed.address, UINT8, {"row": row_bytes, "value": 1})
    narrow = narrow.at({**tile.starts, "value": tile.starts.get("value", 0) // per_byte})
    kind, x, y = (PackBits, wide, narrow) if packs else (UnpackBits, narrow, wide)
    stage = make_stage(
        kind(x=x, y=y, width=width), tile.sizes, list(nest), tuning.row_shape(target, 1)
    )
    builder.add_phase([stage], 2 * values.size, tiles.total)


@dataclass(eq=False)
class _BitPacking(Operation):
    axis: int | None

    names = ("q",)

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_array(value, name)

    def build(self, builder: Builder) -> None:
        q = required(builder, "q")
        width = _checked(format_of(q.dtype), "the dtype of q", q.dtype).code_bits
        packed = builder.allocate(_packed_shape(q.shape, self.axis, width), UINT8.dtype)
        _plan(builder, contiguous(builder, "q"), packed, width, self.axis, packs=True)
        builder.finish(packed)


@dataclass(eq=False)
class _BitUnpacking(Operation):
    dtype: Any
    axis: int | None

    names = "data", "shape"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_bytes(value, name) if name == "data" else value

    def build(self, builder: Builder) -> None:
        data, like = required(builder, "data"), builder.arrays["shape"]
        stored = _checked(as_format(self.dtype), "dtype", self.dtype)
        width = stored.code_bits
        if data.size != (needed := math.prod(_packed_shape(like.shape, self.axis, width))):
            raise ValueError(
                f"data has {data.size} bytes, but {stored.name} of shape {like.shape}"
                f" takes {needed}"
            )
        q = builder.allocate(like.shape, stored.dtype)
        _plan(builder, q, contiguous(builder, "data"), width, self.axis, packs=False)
        builder.finish(q)


bit_packing, bit_unpacking = shared(_BitPacking), shared(_BitUnpacking)
