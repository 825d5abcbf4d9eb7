"""The operations behind `primnorm.gguf`: they check a call and plan it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._args.coerce import as_bytes, as_out, as_stored, brief
from primnorm._args.results import check_float, required
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._gguf.formats import BLOCK_FORMATS, BlockFormat
from primnorm._gguf.kernels import DecodeBlocks, EncodeBlocks
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._plan.stage import make_stage
from primnorm._plan.tiles import Loops, cut, tile_sizes_for
from primnorm._plan.views import View, innermost, merged, volume
from primnorm._simd.formats import FLOAT32, UINT8

_BLOCK, _WITHIN = "block", "within"


def format_name(qtype: Any) -> str:
    name = qtype.name if isinstance(qtype, enum.Enum) else qtype
    if not isinstance(name, str):
        raise TypeError(f"qtype must be a name or a GGMLQuantizationType; got {brief(qtype)}")
    return name


def _block_format(name: str, is_written: bool) -> BlockFormat:
    known = [key for key, each in BLOCK_FORMATS.items() if each.rule or not is_written]
    if name.upper() not in known:
        purpose = "to write" if is_written else "to read"
        raise ValueError(f"qtype must be one of {', '.join(known)} {purpose}; got {brief(name)}")
    return BLOCK_FORMATS[name.upper()]


def _c_order(builder: Builder, name: str) -> range:
    return range(len(required(builder, name).shape))


def _count_blocks(array: ArrayInfo, name: str, block: BlockFormat, each: int, unit: str) -> Size:
    if not array.shape or array.shape[-1] % each != 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but its rows must be whole {block.name} blocks,"
            f" of {each} {unit} each"
        )
    return array.shape[-1] // each


def _by_blocks(array: ArrayInfo, blocks: Size, each: int) -> View:
    shape = *array.shape[:-1], blocks * each
    axes = [*map(str, range(len(shape) - 1)), _WITHIN]
    return array.shaped(shape).view(axes).split(_WITHIN, _BLOCK, _WITHIN, each)


def _plan(builder: Builder, kernel: Any, values: ArrayInfo, blocks: Size) -> None:
    """Walks the blocks in the memory order of their values."""
    sizes = [*((str(axis), n) for axis, n in enumerate(values.shape[:-1])), (_BLOCK, blocks)]
    nest = merged(dict(sizes[axis] for axis in values.order), [kernel.x, kernel.y])
    length, target, tiles = kernel.format.length, builder.target, Loops.over_tiles()
    moved = volume(nest) * length * tuning.CONVERSION_WORK
    per_tile = tuning.tile_bytes(target, moved) // (length * FLOAT32.size)
    tile = cut(nest, tile_sizes_for(nest, per_tile), tiles)
    levels, row = [*innermost(list(nest), 2), _WITHIN], tuning.row_shape(target, FLOAT32.size)
    stage = make_stage(tile.of(kernel), {**tile.sizes, _WITHIN: length}, levels, row)
    builder.add_phase([stage], moved, tiles.total)


@dataclass(eq=False)
class _Encoding(Operation):
    qtype: str

    names = "x", "out"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_out(value) if name == "out" else as_stored(value, name)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, order=_c_order(builder, "x"))
        x, block = call.x, _block_format(self.qtype, is_written=True)
        blocks = _count_blocks(x, "x", block, block.length, "values")
        if (out := builder.arrays.get("out")) and out.dtype != UINT8.dtype:
            raise TypeError(f"out must have dtype uint8; got {out.dtype}")
        call.make_result(UINT8.dtype, (*x.shape[:-1], blocks * block.size))
        if not x.is_empty:
            kernel = EncodeBlocks(
                x=_by_blocks(x, blocks, block.length).but(loaded=FLOAT32),
                y=_by_blocks(call.y, blocks, block.size),
                format=block,
            )
            _plan(builder, kernel, x, blocks)
        call.finish()


@dataclass(eq=False)
class _Decoding(Operation):
    qtype: str
    dtype: Any

    names = "data", "out"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_out(value) if name == "out" else as_bytes(value, name)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["data"], order=_c_order(builder, "data"))
        data, block = call.x, _block_format(self.qtype, is_written=False)
        blocks = _count_blocks(data, "data", block, block.size, "bytes")
        is_open = self.dtype is None and "out" not in builder.arrays
        shape = *data.shape[:-1], blocks * block.length
        call.make_result(np.float32 if is_open else self.dtype, shape, is_fractional=False)
        check_float(call.dtype, "out" if self.dtype is None else "dtype")
        if not (y := call.y).is_empty:
            streams = tuning.is_beyond_cache(builder.target, y.nbytes + data.nbytes)
            kernel = DecodeBlocks(
                x=_by_blocks(data, blocks, block.size),
                y=_by_blocks(y, blocks, block.length).but(streams=streams),
                format=block,
            )
            _plan(builder, kernel, y, blocks)
        call.finish()


encoding, decoding = shared(_Encoding), shared(_Decoding)
