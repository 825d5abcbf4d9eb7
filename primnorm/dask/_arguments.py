"""Checks a call when its graph is built, and reads what the graph depends on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._core.coerce import as_array, as_axes, as_dtype, as_ints, as_real
from primnorm._core.layout import as_layout
from primnorm._core.results import native
from primnorm._simd.formats import FORMATS, arithmetic_for

QUANTS = "src_quant", "dst_quant"


def as_chunked(x: Any, name: str = "x") -> da.Array:
    """A Dask array of real numbers, without empty chunks unless it is empty."""
    if not isinstance(x, da.Array):
        x = da.from_array(as_real(x, name))
    _stand_in(x, name)
    chunks = tuple(tuple(size for size in sizes if size) or (0,) for sizes in x.chunks)
    if not x.size:
        return da.empty(x.shape, dtype=x.dtype, chunks=chunks)
    return x if chunks == x.chunks else x.rechunk(chunks)


def lazy_or_array(value: Any, name: str) -> Any:
    return value if isinstance(value, da.Array) else as_array(value, name)


def _stand_in(value: Any, name: str) -> Any:
    """For a Dask array, valid values of its shape and dtype that take no memory."""
    if not isinstance(value, da.Array):
        return value
    if any(math.isnan(size) for size in value.shape):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes()")
    dtype = as_real(value._meta, name).dtype
    return np.broadcast_to(np.array(name == "scale", dtype), value.shape)


def check_call(function: Callable[..., Any], x: da.Array, **options: Any) -> None:
    """Raise what the same call on an array in memory would."""
    if (layout := options.get("layout")) is not None and as_layout(layout, "layout")._blocks:
        raise ValueError(f"layout must have no blocks for a Dask array; got {layout!r}")
    stand_ins = {name: _stand_in(value, name) for name, value in options.items()}
    pn.explain(function, _stand_in(x, "x"), **stand_ins)


def result_dtype(x: da.Array, dtype: Any, is_fractional: bool = False) -> np.dtype[Any]:
    """`is_fractional` says that the results of integers are not integers."""
    if dtype is not None:
        return native(as_dtype(dtype))
    stored = FORMATS[_stand_in(x, "x").dtype.name]
    return (arithmetic_for(stored) if is_fractional and not stored.is_float else stored).dtype


def letters_of(x: da.Array, layout: Any) -> str:
    return "nc" + "dhw"[5 - x.ndim :] if layout is None else as_layout(layout, "layout").tag


def axes_of(x: da.Array, axis: Any) -> tuple[int, ...]:
    return as_axes(as_ints(axis, "axis"), x.ndim)


def with_numbered_quants(x: da.Array, options: dict[str, Any], letters: str = "") -> dict[str, Any]:
    """The options, with each `Quant`'s axes counted from the end, as those of operands are."""
    numbered = dict(options)
    for name in QUANTS:
        if (quant := options[name]) is not None and (axis := quant.axis) is not None:
            axes = map(letters.index, axis) if isinstance(axis, str) else axes_of(x, axis)
            numbered[name] = pn.Quant(
                quant.scale, quant.zero_point, tuple(a - x.ndim for a in axes)
            )
    return numbered
