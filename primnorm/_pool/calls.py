"""From the pools' arguments to an operation and its arrays."""

from __future__ import annotations

from typing import Any

from primnorm._core.coerce import as_flag, as_int, dtype_key
from primnorm._core.layout import layout_key
from primnorm._core.operation import Call
from primnorm._fusion.arguments import gather
from primnorm._pool import operations
from primnorm._pool.geometry import Geometry
from primnorm._pool.problem import ArgmaxKind
from primnorm._pool.reducers import Reducer


def wanted_argmax(return_indices: Any, return_taps: Any = False) -> ArgmaxKind | None:
    if return_indices is return_taps is False:
        return None
    indices, taps = as_flag(return_indices, "return_indices"), as_flag(return_taps, "return_taps")
    if indices and taps:
        raise ValueError("ask for return_indices or return_taps, not both")
    return "indices" if indices else "taps" if taps else None


def forward(
    reducer: Reducer,
    x: Any,
    geometry: Geometry,
    divisor: Any,
    argmax: ArgmaxKind | None,
    layout: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
) -> Call:
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    operation = operations.forward(
        reducer, geometry, layout_key(layout), divisor, argmax, fusion, dtype_key(dtype)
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
    layout: Any,
    dtype: Any,
    out: Any,
) -> Call:
    if isinstance(x, tuple):
        x = operations.shape_of_x(x)
    divisor = None if divisor is None else as_int(divisor, "divisor")
    operation = operations.backward(
        reducer, geometry, layout_key(layout), divisor, dtype_key(dtype)
    )
    return operation, (dy, x, out, indices, taps)
