"""From the norms' arguments to an operation and its arrays."""

from __future__ import annotations

import math
from typing import Any

from primnorm._args.coerce import as_flag, as_int, as_ints, brief, dtype_key
from primnorm._args.layout import layout_key
from primnorm._fusion.arguments import gather
from primnorm._norm import operations
from primnorm._norm.checked import NormKind
from primnorm._norm.stats import Stats, as_eps

_ABSENT: Any = object()
_DEFAULT_EPS = 1e-5  # that of the forward passes


def _kind(name: Any, axis: Any = None, layout: Any = None, groups: Any = 0) -> NormKind:
    if name in ("layer", "rms"):
        return NormKind(name, as_ints(axis, "axis"))
    return NormKind(name, None, layout_key(layout), as_int(groups, "groups"))


def forward(
    name: str,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    eps: Any,
    var: Any,
    return_stats: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
    mean: Any = None,
    residual: Any = _ABSENT,
    sum_out: Any = None,
    **sets: Any,
) -> Any:
    kind = _kind(name, **sets)
    if is_dynamic := type(dst_quant) is str:
        if dst_quant != "dynamic" or kind.is_per_channel:
            raise ValueError(
                'dst_quant must be a Quant, or "dynamic" in a layer or RMS norm;'
                f" got {brief(dst_quant)}"
            )
        dst_quant = None
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    eps, return_stats = as_eps(eps), as_flag(return_stats, "return_stats")
    options = kind, eps, return_stats, fusion, dtype_key(dtype), is_dynamic
    if residual is _ABSENT:
        return operations.forward(*options).on(x, weight, bias, out, mean, var, *operands)
    arrays = x, residual, weight, bias, out, sum_out, mean, var, *operands
    return operations.adding_forward(*options).on(*arrays)


def _eps_of_forward(given: Any, stats: Stats | None) -> float:
    recorded = None if stats is None else stats.eps
    if given is None:
        return _DEFAULT_EPS if recorded is None else recorded
    eps = as_eps(given)
    # Rounded to float32, it is still the same one.
    if recorded is not None and not math.isclose(eps, recorded, rel_tol=1e-7):
        raise ValueError(
            f"eps is {eps}, but the forward that returned stats had eps={recorded}; leave it out"
        )
    return eps if recorded is None else recorded


def backward(
    name: str,
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    eps: Any,
    stats: Any,
    post_ops: Any,
    add_to_dx: Any,
    param_grads: Any,
    return_operand_grads: Any,
    dtype: Any,
    out: Any,
    **sets: Any,
) -> Any:
    mean, var, is_fixed = None, None, False
    if stats is not None:
        if not isinstance(stats, Stats):
            raise TypeError(
                f"stats must be the Stats that the forward returned; got {type(stats).__name__}"
            )
        mean, var, is_fixed = stats.mean, stats.var, stats.fixed
    fusion, operands = gather(post_ops, None, None)
    operation = operations.backward(
        _kind(name, **sets),
        _eps_of_forward(eps, stats),
        is_fixed,
        as_flag(param_grads, "param_grads"),
        as_flag(return_operand_grads, "return_operand_grads"),
        fusion,
        dtype_key(dtype),
    )
    return operation.on(dy, x, weight, bias, out, mean, var, add_to_dx, *operands)
