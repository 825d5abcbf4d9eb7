"""What all norms do on each call: gather the arguments, run, and shape the results."""

from __future__ import annotations

from typing import Any

import numpy as np

from primnorm._api import extras, norm_checks
from primnorm._api.call import run
from primnorm._api.extras import NO_EXTRAS
from primnorm._planning.plan import Plan
from primnorm._values.coerce import Array, as_flag, as_float, as_int, as_ints, as_real
from primnorm._values.layout import layout_key
from primnorm._values.stats import Grads, Stats, check_variance, trusted_stats

_FORWARD = "x", "weight", "bias", "out", "mean", "var", "residual", "sum_out", *extras.NAMES
_BACKWARD = "dy", "x", "weight", "bias", "out", "mean", "var", "add_to_dx", *extras.NAMES
_NO_STEPS = ()


def over_axes(name: str, axis: Any) -> tuple[Any, ...]:
    return name, axis if type(axis) is int else as_ints(axis, "axis")


def over_channels(name: str, layout: Any, groups: Any = 0) -> tuple[Any, ...]:
    return name, layout_key(layout), groups if type(groups) is int else as_int(groups, "groups")


def forward(
    kind: tuple[Any, ...],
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
) -> Any:
    """`adding` has the residual and `sum_out`."""
    arrays: tuple[Any, ...] = x, weight, bias, out
    if type(eps) is not float:
        eps = as_float(eps, "eps")
    if type(return_stats) is not bool:
        return_stats = as_flag(return_stats, "return_stats")
    operands: tuple[Any, ...] = ()
    more = NO_EXTRAS
    if not (post_ops is _NO_STEPS and src_quant is dst_quant is dtype is None):
        more, operands = extras.gather(post_ops, src_quant, dst_quant, dtype)
    if var is not None:
        check_variance(var := as_real(var, "var"), eps)
    if adding:
        residual, sum_out = as_real(adding[0], "residual"), adding[1]
        arrays += mean, var, residual, sum_out, *operands
    elif operands:
        arrays += mean, var, None, None, *operands
    elif var is not None or mean is not None:
        arrays += mean, var
    given = None
    if return_stats and var is not None:  # copied now, in case `out` overlaps them
        given = [a if a is None else as_real(a, "mean").astype(np.float64) for a in (mean, var)]
    plan, slots, _ = run(
        norm_checks.plan_forward, (kind, eps, return_stats, more), _FORWARD, arrays
    )
    y = slots[plan.results[0]] if out is None else out
    if not (adding or return_stats):
        return y
    results = [y]
    if adding:
        results.append(slots[plan.results[1]] if sum_out is None else sum_out)
    if return_stats:
        mean, var = given or _small_results(plan, slots, 2)
        results.append(trusted_stats(mean, var, plan.facts["count"], given is not None))
    return tuple(results)


def moments(x: Any, axis: Any) -> Stats:
    axis = None if axis is None else as_ints(axis, "axis")
    plan, slots, _ = run(norm_checks.plan_moments, axis, ("x",), (x,))
    mean, var = _small_results(plan, slots, 0)
    return trusted_stats(mean, var, plan.facts["count"], False)


def backward(
    kind: tuple[Any, ...],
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
) -> Any:
    mean, var, is_fixed = None, None, False
    if type(eps) is not float:
        eps = as_float(eps, "eps")
    if stats is not None:
        if not isinstance(stats, Stats):
            raise TypeError(
                f"stats must be the Stats that the forward returned; got {type(stats).__name__}"
            )
        mean, var, is_fixed = stats.mean, stats.var, stats.fixed
        if is_fixed:
            check_variance(var, eps)
    more, operands = extras.gather(post_ops, None, None, dtype)
    wants_operands = as_flag(return_operand_grads, "return_operand_grads")
    flags = is_fixed, as_flag(param_grads, "param_grads"), wants_operands
    options = kind, eps, *flags, more
    arrays = dy, x, weight, bias, out, mean, var, add_to_dx, *operands
    plan, slots, _ = run(norm_checks.plan_backward, options, _BACKWARD, arrays)
    dx = slots[plan.results[0]] if out is None else out
    grads = Grads(dx, *_small_results(plan, slots, 1))
    return (grads, [slots[slot] for slot in plan.results[3:]]) if wants_operands else grads


def _small_results(plan: Plan, slots: tuple[Array, ...], first: int) -> list[Any]:
    """Two results with a value for each channel or statistic, without any padded channels."""
    arrays = [None if slot is None else slots[slot] for slot in plan.results[first : first + 2]]
    if (channels := plan.facts["channels"]) is None:
        return arrays
    return [None if array is None else array[..., :channels].copy() for array in arrays]
