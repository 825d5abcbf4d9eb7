"""The operations behind `pack_bits` and `unpack_bits`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from primnorm._args.coerce import as_array, as_bytes, as_format
from primnorm._args.results import required
from primnorm._call.operation import Operation, shared
from primnorm._family.copies import contiguous
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size, ceil_div, round_up
from primnorm._plan.stage import make_stage
from primnorm._plan.tiles import Loops, cut
from primnorm._plan.views import View
from primnorm._quant.kernels import PackBits, UnpackBits
from primnorm._simd.formats import FORMATS, UINT8, Format, format_of

_PACKED = [name for name, each in FORMATS.items() if each.code_bits in (2, 4)]


def _checked(stored: Format | None, name: str, given: Any) -> Format:
    if stored is None or stored.name not in _PACKED:
        raise TypeError(f"{name} must be one of {', '.join(_PACKED)}; got {given}")
    return stored


def _plan(builder: Builder, values: ArrayInfo, packed: ArrayInfo, width: int, packs: bool) -> None:
    if values.is_empty:
        return
    target, tiles, count = builder.target, Loops.over_tiles(), values.size
    tile_size: Size = round_up(tuning.tile_bytes(target, count), tuning.ROW_MULTIPLE)
    tile = cut({"value": count}, {"value": tile_size}, tiles)
    start = tile.starts.get("value", 0)
    wide = View(values.address + start, UINT8, {"value": 1})
    narrow = View(packed.address + start * width // 8, UINT8, {"value": 1})
    kind, x, y = (PackBits, wide, narrow) if packs else (UnpackBits, narrow, wide)
    stage = make_stage(
        kind(x=x, y=y, width=width), tile.sizes, ["value"], tuning.row_shape(target, 1)
    )
    builder.add_phase([stage], 2 * count, tiles.total)


@dataclass(eq=False)
class _BitPacking(Operation):
    names = ("q",)

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_array(value, name)

    def build(self, builder: Builder) -> None:
        q = required(builder, "q")
        width = _checked(format_of(q.dtype), "the dtype of q", q.dtype).code_bits
        packed = builder.allocate([ceil_div(q.size, 8 // width)], UINT8.dtype)
        _plan(builder, contiguous(builder, "q"), packed, width, packs=True)
        builder.finish(packed)


@dataclass(eq=False)
class _BitUnpacking(Operation):
    dtype: Any

    names = "data", "shape"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_bytes(value, name) if name == "data" else value

    def build(self, builder: Builder) -> None:
        data, like = required(builder, "data"), builder.arrays["shape"]
        stored = _checked(as_format(self.dtype), "dtype", self.dtype)
        if data.size != (needed := ceil_div(like.size, 8 // stored.code_bits)):
            raise ValueError(
                f"data has {data.size} bytes, but {stored.name} of shape {like.shape}"
                f" takes {needed}"
            )
        q = builder.allocate(like.shape, stored.dtype)
        _plan(builder, q, contiguous(builder, "data"), stored.code_bits, packs=False)
        builder.finish(q)


BIT_PACKING, bit_unpacking = _BitPacking(), shared(_BitUnpacking)
