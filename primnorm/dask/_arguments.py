"""Checks a call when its graph is built, and reads what the graph depends on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import as_axes, as_ints
from primnorm._args.layout import as_layout
from primnorm._args.quant import as_granularity, block_sizes
from primnorm._call.public import described
from primnorm._fusion.arguments import as_steps
from primnorm._plan.sizes import round_up, value_of
from primnorm._runtime import program
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._sources import as_operand, check_lazy, lazy_if_unread

QUANTS = "src_quant", "dst_quant"


class Planned(NamedTuple):
    """A result of the same call on an array in memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _stand_in(value: Any, name: str) -> Any:
    """For a lazy array, valid values of its shape and dtype that take no memory."""
    if name == "post_ops":
        return [
            step._with(tuple(_stand_in(as_operand(each), "operand") for each in step._operands))
            for step in as_steps(value)
        ]
    if isinstance(value, LazyQuant):
        arrays = _stand_in(value.scale, "scale"), _stand_in(value.zero_point, "zero_point")
        return pn.Quant(*arrays, value.axis, value.block_size, value.dtype)
    if not isinstance(value := lazy_if_unread(value, name), da.Array):
        return value
    check_lazy(value, name)
    return np.broadcast_to(np.array(name in ("scale", "p"), value.dtype), value.shape)


def check_call(function: Callable[..., Any], x: da.Array, **options: Any) -> list[Planned | None]:
    """Raise what the same call on an array in memory would, or tell its results."""
    if (layout := options.get("layout")) is not None and as_layout(layout, "layout")._blocks:
        raise ValueError(f"layout must have no blocks for a Dask array; got {layout!r}")
    stand_ins = {name: _stand_in(value, name) for name, value in options.items()}
    operation, arrays = described(function, whole := _stand_in(x, "x"), **stand_ins)
    # A type that the kernels read through a copy is converted here without its size.
    dtype = operation.convert(operation.names[0], x._meta, arrays).dtype
    read = np.broadcast_to(np.zeros((), dtype), x.shape)
    plan = operation.plan(operation.usable(tuple(read if a is whole else a for a in arrays)))
    return [
        Planned(tuple(map(value_of, output.shape)), output.source)
        if output.kind == program.NEW_ARRAY
        else None
        for output in plan.outputs
    ]


def geometry_of(function: Callable[..., Any], x: da.Array, **options: Any) -> Any:
    """Of a pool or a filter."""
    stand_ins = {name: _stand_in(value, name) for name, value in options.items()}
    return described(function, x._meta, **stand_ins)[0].geometry  # type: ignore[attr-defined]


def result_dtype(function: Callable[..., Any], x: da.Array, **options: Any) -> np.dtype[Any]:
    """It checks the call too."""
    first = check_call(function, x, **options)[0]
    assert first
    return first.dtype


def letters_of(x: da.Array, layout: Any) -> str:
    return "nc" + "dhw"[5 - x.ndim :] if layout is None else as_layout(layout, "layout").tag


def axes_of(x: da.Array, axis: Any) -> tuple[int, ...]:
    return as_axes(as_ints(axis, "axis"), x.ndim)


def blocks_of(x: da.Array, axis: Any, block_size: Any) -> dict[int, int]:
    """The size of a block of scales along each axis that has them."""
    axis, block_size = as_granularity(axis, block_size)
    if block_size is None:
        return {}
    axes = axes_of(x, axis)
    return dict(zip(axes, block_sizes(block_size, len(axes)), strict=True))


def with_whole_blocks(x: da.Array, blocks: Mapping[int, int]) -> da.Array:
    """Where chunks would split a block, equal ones of whole blocks take their place."""
    sizes = {
        axis: round_up(max(x.chunks[axis]), block)
        for axis, block in blocks.items()
        if any(size % block for size in x.chunks[axis][:-1])
    }
    return x.rechunk(sizes) if sizes else x  # type: ignore[no-any-return]


def with_numbered_quants(x: da.Array, options: dict[str, Any], letters: str = "") -> dict[str, Any]:
    """The options, with each `Quant`'s axes counted from the end, as those of operands are."""
    numbered = dict(options)
    for name in QUANTS:
        if (quant := options.get(name)) is not None and (axis := quant.axis) is not None:
            axes = map(letters.index, axis) if isinstance(axis, str) else axes_of(x, axis)
            from_end = tuple(a - x.ndim for a in axes)
            numbered[name] = type(quant)(
                quant.scale, quant.zero_point, from_end, quant.block_size, quant.dtype
            )
    return numbered


def with_spatial_axes(x: da.Array, options: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
    """For a call with windows: the numbers of those axes, and options that suit a chunk."""
    if options["axes"] is None:
        letters = options["layout"] = letters_of(x, options["layout"])
        spatial = [axis for axis, letter in enumerate(letters) if letter not in "nc"]
    else:
        letters, spatial = "", list(axes_of(x, options["axes"]))
    return spatial, with_numbered_quants(x, options, letters)
