"""From the pools' arguments to an operation and its arrays."""

from __future__ import annotations

import math
from typing import Any

from primnorm._args.coerce import as_flag, as_float, as_int, as_ints, dtype_key
from primnorm._args.layout import layout_key
from primnorm._call.operation import Call
from primnorm._family.geometry import Geometry
from primnorm._fusion.arguments import gather
from primnorm._pool import operations
from primnorm._pool.problem import ArgmaxKind
from primnorm._pool.reducers import Reducer, lp_norm


def wanted_argmax(return_indices: Any, return_taps: Any = False) -> ArgmaxKind | None:
    if return_indices is return_taps is False:
        return None
    indices, taps = as_flag(return_indices, "return_indices"), as_flag(return_taps, "return_taps")
    if indices and taps:
        raise ValueError("ask for return_indices or return_taps, not both")
    return "indices" if indices else "taps" if taps else None


def lp_reducer(p: Any) -> Reducer:
    if not 0 < (exponent := as_float(p, "p")) < math.inf:
        raise ValueError(f"p must be positive and finite; got {p}")
    return lp_norm(exponent)


def _naming(layout: Any, axes: Any) -> operations.Naming:
    return operations.Naming(layout_key(layout), None if axes is None else as_ints(axes, "axes"))


def forward(
    reducer: Reducer,
    x: Any,
    geometry: Geometry,
    divisor: Any,
    argmax: ArgmaxKind | None,
    skip_nan: Any,
    axes: Any,
    layout: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
) -> Call:
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    if skip_nan is not False and (skip_nan := as_flag(skip_nan, "skip_nan")):
        if argmax:
            raise ValueError(f"skip_nan=True cannot be combined with return_{argmax}")
        geometry = geometry._replace(count_include_pad=False)
    operation = operations.forward(
        reducer,
        geometry,
        _naming(layout, axes),
        divisor,
        argmax,
        skip_nan,
        fusion,
        dtype_key(dtype),
    )
    return operation, (x, out, *operands)


def backward(
    reducer: Reducer,
    dy: Any,
    x: Any,
    geometry: Geometry | None,
    divisor: Any,
    indices: Any,
    taps: Any,
    axes: Any,
    layout: Any,
    dtype: Any,
    out: Any,
) -> Call:
    if isinstance(x, tuple):
        x = operations.shape_of_x(x)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    operation = operations.backward(
        reducer, geometry, _naming(layout, axes), divisor, dtype_key(dtype)
    )
    return operation, (dy, x, out, indices, taps)
