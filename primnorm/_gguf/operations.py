"""The operations behind `primnorm.gguf`: they check a call and plan it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from primnorm._args.coerce import Array, as_array, as_bytes, as_out, as_stored, brief
from primnorm._args.results import check_float, required, with_shape
from primnorm._call.operation import Operation, shared
from primnorm._family.checked import CheckedCall
from primnorm._family.copies import contiguous
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._gguf.formats import BLOCK_FORMATS, FLOAT_FORMATS
from primnorm._gguf.kernels.blocks import DecodeBlocks, EncodeBlocks
from primnorm._gguf.kernels.finite import CheckFinite
from primnorm._gguf.kernels.search import SearchBlocks
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import TALLY, Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._plan.stage import elementwise_stage, make_stage
from primnorm._plan.tiles import Loops, cut, tile_sizes_for
from primnorm._plan.views import Nest, View, innermost, lookahead_of, merged, views_in, volume
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm._simd.formats import FLOAT32, UINT8
from primnorm._simd.spec import RowShape

_BLOCK, _WITHIN = "block", "within"
_MOST_SUB_BLOCKS = max(each.sub_blocks for each in BLOCK_FORMATS.values())


def format_name(qtype: Any) -> str:
    name = qtype.name if isinstance(qtype, enum.Enum) else qtype
    if not isinstance(name, str):
        raise TypeError(f"qtype must be a name or a GGMLQuantizationType; got {brief(qtype)}")
    if name.upper() not in (known := [*BLOCK_FORMATS, *FLOAT_FORMATS]):
        raise ValueError(
            f"primnorm neither reads nor writes the format {brief(name)};"
            f" qtype must be one of {', '.join(known)}"
        )
    return name.upper()


def _c_order(builder: Builder, name: str) -> range:
    return range(len(required(builder, name).shape))


def _count_blocks(array: ArrayInfo, name: str, qtype: str, each: int, unit: str) -> Size:
    if not array.shape or array.shape[-1] % each != 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but its rows must be whole {qtype} blocks,"
            f" of {each} {unit} each"
        )
    return array.shape[-1] // each


def _block_sizes(qtype: str) -> tuple[int, int]:
    """Values and bytes."""
    if qtype in FLOAT_FORMATS:
        return 1, FLOAT_FORMATS[qtype].size
    return BLOCK_FORMATS[qtype].length, BLOCK_FORMATS[qtype].size


def _by_blocks(array: ArrayInfo, blocks: Size, each: int) -> View:
    shape = *array.shape[:-1], blocks * each
    axes = [*map(str, range(len(shape) - 1)), _WITHIN]
    return array.shaped(shape).view(axes).split(_WITHIN, _BLOCK, _WITHIN, each)


def _nest(kernel: Any, values: ArrayInfo, blocks: Size) -> Nest:
    """The blocks, in the memory order of their values."""
    sizes = [*((str(axis), n) for axis, n in enumerate(values.shape[:-1])), (_BLOCK, blocks)]
    return merged(dict(sizes[axis] for axis in values.order), list(views_in(kernel)))


def _plan(builder: Builder, kernel: Any, values: ArrayInfo, blocks: Size) -> None:
    nest, target, tiles = _nest(kernel, values, blocks), builder.target, Loops.over_tiles()
    length, row = kernel.format.length, tuning.row_shape(target, FLOAT32.size)
    moved = volume(nest) * length * tuning.CONVERSION_WORK
    tile_bytes = tuning.tile_bytes(target, moved)
    if isinstance(kernel, SearchBlocks):
        lanes = max(tuning.SEARCH_UNROLL * row.width, _MOST_SUB_BLOCKS)
        row, moved = RowShape(lanes, lanes), volume(nest) * length * tuning.SEARCH_WORK
        tile_bytes = tuning.SEARCH_TILE_BYTES
    tile = cut(nest, tile_sizes_for(nest, tile_bytes // (length * FLOAT32.size)), tiles)
    levels = [*innermost(list(nest), 2), _WITHIN]
    stage = make_stage(tile.of(kernel), {**tile.sizes, _WITHIN: length}, levels, row)
    builder.add_phase([stage], moved, tiles.total)


def _plan_cast(builder: Builder, x: View, y: View, values: ArrayInfo, blocks: Size) -> None:
    """For a format without blocks."""
    kernel = Apply(source=Source(x=x.but(loaded=FLOAT32)), epilogue=Epilogue(y=y))
    tiles = Loops.over_tiles()
    nest = _nest(kernel, values, blocks)
    stage = elementwise_stage(builder.target, kernel, nest, FLOAT32.size, tiles=tiles)
    builder.add_phase([stage], volume(nest) * (x.stored.size + y.stored.size), tiles.total)


def _plan_check(builder: Builder, x: ArrayInfo) -> None:
    """A pass that refuses `x` before `out` is written. A new result needs none."""
    kernel = CheckFinite(x=_by_blocks(x, x.shape[-1], 1).but(loaded=FLOAT32))
    nest, tiles = _nest(kernel, x, x.shape[-1]), Loops.over_tiles()
    stage = elementwise_stage(builder.target, kernel, nest, 4, tiles=tiles, is_general=True)
    if "out" in builder.arrays:
        builder.add_phase([stage], x.nbytes, tiles.total)
    else:  # a prepared call may yet be given one
        builder.plan.companions.append(stage)


def _check_importance(importance: Array) -> None:
    with DefaultArithmetic():
        weights = importance.astype(np.float32)
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError(
            "importance must be finite in float32, and not negative;"
            f" got values from {weights.min()} to {weights.max()}"
        )


@dataclass(eq=False)
class _Encoding(Operation):
    qtype: str

    names = "x", "out", "importance"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return as_out(value) if name == "out" else as_stored(value, name)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, order=_c_order(builder, "x"))
        x, (length, size) = call.x, _block_sizes(self.qtype)
        blocks = _count_blocks(x, "x", self.qtype, length, "values")
        importance = self._importance(builder, x)
        if (out := builder.arrays.get("out")) and out.dtype != UINT8.dtype:
            raise TypeError(f"out must have dtype uint8; got {out.dtype}")
        call.make_result(UINT8.dtype, (*x.shape[:-1], blocks * size))
        if not x.is_empty:
            if self.qtype in FLOAT_FORMATS:
                call.write_contiguously()
            values = _by_blocks(x, blocks, length).but(loaded=FLOAT32)
            data = _by_blocks(call.y, blocks, size)
            if not (block := BLOCK_FORMATS.get(self.qtype)):
                _plan_cast(builder, values, data.but(stored=FLOAT_FORMATS[self.qtype]), x, blocks)
            elif block.search:
                weights = importance and _by_blocks(importance, blocks, length).but(loaded=FLOAT32)
                _plan(
                    builder,
                    SearchBlocks(x=values, importance=weights, y=data, format=block),
                    x,
                    blocks,
                )
            else:
                if block.rule == "exponent":
                    _plan_check(builder, x)
                is_far = tuning.is_beyond_cache(builder.target, x.nbytes)
                later = lookahead_of([values], is_far, tuning.ROW_LOOKAHEAD)
                encode = EncodeBlocks(x=values, y=data, format=block, lookahead=later)
                _plan(builder, encode, x, blocks)
        call.finish(TALLY)

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        if outputs[1] < 0:
            raise ValueError(
                f"x must be finite in float32 to be written as {self.qtype}, which would read a"
                " NaN or an infinity back as a number"
            )
        return outputs[0]

    def _importance(self, builder: Builder, x: ArrayInfo) -> ArrayInfo | None:
        if "importance" not in builder.arrays:
            return None
        if self.qtype not in (searched := [n for n, each in BLOCK_FORMATS.items() if each.search]):
            raise ValueError(f"importance is only for {', '.join(searched)}; got {self.qtype}")
        importance = with_shape(builder, "importance", x.shape[-1:], ", one for each column of x")
        builder.check_values(importance, _check_importance)
        return importance


@dataclass(eq=False)
class _Decoding(Operation):
    qtype: str
    dtype: Any

    names = "data", "out"

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        if name == "out":
            return as_out(value)
        stored = FLOAT_FORMATS.get(self.qtype)
        if (
            stored
            and not isinstance(value, bytes)
            and (floats := as_array(value, name)).dtype.name == stored.name
        ):
            return floats  # as `gguf.GGUFReader` gives them
        return as_bytes(value, name)

    def build(self, builder: Builder) -> None:
        call = CheckedCall(builder, ["data"], order=_c_order(builder, "data"))
        data, (length, size) = call.x, _block_sizes(self.qtype)
        size //= data.dtype.itemsize
        blocks = _count_blocks(data, "data", self.qtype, size, "bytes")
        is_open = self.dtype is None and "out" not in builder.arrays
        shape = *data.shape[:-1], blocks * length
        call.make_result(np.float32 if is_open else self.dtype, shape, is_fractional=False)
        check_float(call.dtype, "out" if self.dtype is None else "dtype")
        if not (y := call.y).is_empty:
            streams = tuning.is_beyond_cache(builder.target, y.nbytes + data.nbytes)
            values = _by_blocks(y, blocks, length).but(streams=streams)
            if block := BLOCK_FORMATS.get(self.qtype):
                kernel = DecodeBlocks(x=_by_blocks(data, blocks, size), y=values, format=block)
                _plan(builder, kernel, y, blocks)
            elif size == 1:
                _plan_cast(builder, _by_blocks(data, blocks, size), values, y, blocks)
            else:
                floats = _by_blocks(contiguous(builder, "data"), blocks, size)
                _plan_cast(builder, floats.but(stored=FLOAT_FORMATS[self.qtype]), values, y, blocks)
        call.finish()


encoding, decoding = shared(_Encoding), shared(_Decoding)
