"""From the pools' arguments to an operation and its arrays."""

from __future__ import annotations

import math
from typing import Any

from primnorm._args.coerce import as_flag, as_float, as_int, dtype_key, shape_of_x
from primnorm._family.geometry import adapting, sliding
from primnorm._family.windowed import spatial_axes
from primnorm._fusion.arguments import gather
from primnorm._pool import operations
from primnorm._pool.problem import ArgmaxKind
from primnorm._pool.reducers import Reducer, lp_norm


def _wanted_argmax(return_indices: Any, return_taps: Any) -> ArgmaxKind | None:
    indices, taps = as_flag(return_indices, "return_indices"), as_flag(return_taps, "return_taps")
    if indices and taps:
        raise ValueError("ask for return_indices or return_taps, not both")
    return "indices" if indices else "taps" if taps else None


def _as_count(value: Any, name: str, least: int) -> int:
    if not least <= (count := as_int(value, name)) < operations.LARGEST_DIVISOR:
        raise ValueError(f"{name} must be at least {least}, and below 2**47; got {count}")
    return count


def lp_reducer(p: Any) -> Reducer:
    if not 0 < (exponent := as_float(p, "p")) < math.inf:
        raise ValueError(f"p must be positive and finite; got {p}")
    return lp_norm(exponent)


def forward(
    reducer: Reducer,
    x: Any,
    *,
    divisor: Any = None,
    return_indices: Any = False,
    return_taps: Any = False,
    return_mean: Any = False,
    ddof: Any = 0,
    skip_nan: Any = False,
    min_count: Any = None,
    axes: Any = None,
    layout: Any = None,
    post_ops: Any = (),
    src_quant: Any = None,
    dst_quant: Any = None,
    dtype: Any = None,
    out: Any = None,
    **window: Any,
) -> Any:
    geometry = adapting(**window) if "output_size" in window else sliding(**window)
    argmax = _wanted_argmax(return_indices, return_taps)
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    if (skip_nan := as_flag(skip_nan, "skip_nan")) and argmax:
        raise ValueError(f"skip_nan=True cannot be combined with return_{argmax}")
    if argmax and geometry.padding_mode:
        raise ValueError(f"padding_mode cannot be combined with return_{argmax}")
    min_count = 0 if min_count is None else _as_count(min_count, "min_count", 1)
    if min_count > 1 and not skip_nan:
        raise ValueError(f"min_count={min_count} needs skip_nan=True")
    if skip_nan or reducer.moments:
        geometry = geometry._replace(count_include_pad=False)
    operation = operations.forward(
        reducer,
        geometry,
        spatial_axes(layout, axes),
        divisor,
        argmax,
        skip_nan,
        min_count,
        _as_count(ddof, "ddof", 0),
        as_flag(return_mean, "return_mean"),
        fusion,
        dtype_key(dtype),
    )
    return operation.on(x, out, *operands)


def backward(
    reducer: Reducer,
    dy: Any,
    x: Any,
    *,
    axes: Any,
    layout: Any,
    dtype: Any,
    out: Any,
    divisor: Any = None,
    indices: Any = None,
    taps: Any = None,
    **window: Any,
) -> Any:
    geometry = sliding(**window) if window else None
    if isinstance(x, tuple):
        x = shape_of_x(x)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    options = spatial_axes(layout, axes), divisor, dtype_key(dtype)
    return operations.backward(reducer, geometry, *options).on(dy, x, out, indices, taps)
