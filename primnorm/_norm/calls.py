"""From the norms' arguments to an operation and its arrays."""

from __future__ import annotations

from typing import Any

from primnorm._args.coerce import as_flag, as_float, as_int, as_ints, brief, dtype_key
from primnorm._args.layout import layout_key
from primnorm._call.operation import Call
from primnorm._fusion.arguments import gather
from primnorm._norm import operations
from primnorm._norm.sets import Kind, kind
from primnorm._norm.stats import Stats


def over_axes(name: Any, axis: Any) -> Kind:
    return kind(name, axis if type(axis) is int else as_ints(axis, "axis"))


def over_channels(name: Any, layout: Any, groups: Any = 0) -> Kind:
    return kind(
        name, None, layout_key(layout), groups if type(groups) is int else as_int(groups, "groups")
    )


def forward(
    kind: Kind,
    x: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    mean: Any,
    var: Any,
    return_stats: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
    adding: tuple[Any, Any] | None = None,
) -> Call:
    """`adding` has the residual and `sum_out`."""
    if type(eps) is not float:
        eps = as_float(eps, "eps")
    if type(return_stats) is not bool:
        return_stats = as_flag(return_stats, "return_stats")
    if dtype is not None:
        dtype = dtype_key(dtype)
    if is_dynamic := type(dst_quant) is str:
        if dst_quant != "dynamic" or kind.is_per_channel:
            raise ValueError(
                'dst_quant must be a Quant, or "dynamic" in a layer or RMS norm;'
                f" got {brief(dst_quant)}"
            )
        dst_quant = None
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    if adding is None:
        arrays = (x, weight, bias, out, mean, var) + operands  # noqa: RUF005 - this is quicker
        return operations.forward(kind, eps, return_stats, fusion, dtype, is_dynamic), arrays
    residual, sum_out = adding
    arrays = x, residual, weight, bias, out, sum_out, mean, var, *operands
    return operations.adding_forward(kind, eps, return_stats, fusion, dtype, is_dynamic), arrays


def backward(
    kind: Kind,
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    stats: Any,
    post_ops: Any,
    add_to_dx: Any,
    param_grads: Any,
    return_operand_grads: Any,
    dtype: Any,
    out: Any,
) -> Call:
    mean, var, is_fixed = None, None, False
    if stats is not None:
        if not isinstance(stats, Stats):
            raise TypeError(
                f"stats must be the Stats that the forward returned; got {type(stats).__name__}"
            )
        mean, var, is_fixed = stats.mean, stats.var, stats.fixed
    fusion, operands = gather(post_ops, None, None)
    operation = operations.backward(
        kind,
        eps if type(eps) is float else as_float(eps, "eps"),
        is_fixed,
        as_flag(param_grads, "param_grads"),
        as_flag(return_operand_grads, "return_operand_grads"),
        fusion,
        dtype_key(dtype),
    )
    return operation, (dy, x, weight, bias, out, mean, var, add_to_dx, *operands)
