"""What all pools do on each call: gather the arguments, run, and pick the results."""

from __future__ import annotations

from typing import Any

from primnorm._api import extras, pool_checks
from primnorm._api.call import run
from primnorm._api.extras import NO_EXTRAS
from primnorm._api.geometry import Geometry
from primnorm._values.coerce import as_flag, as_int, as_ints
from primnorm._values.layout import layout_key

_FORWARD = "x", "out", *extras.NAMES
_BACKWARD = "dy", "x", "out", "indices", "taps"
_NO_STEPS = ()


def wanted_position(return_indices: Any, return_taps: Any = False) -> str | None:
    if return_indices is return_taps is False:
        return None
    indices, taps = as_flag(return_indices, "return_indices"), as_flag(return_taps, "return_taps")
    if indices and taps:
        raise ValueError("ask for return_indices or return_taps, not both")
    return "indices" if indices else "taps" if taps else None


def forward(
    reduction: str,
    x: Any,
    geometry: Geometry,
    divisor: Any,
    position: str | None,
    layout: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
) -> Any:
    arrays: tuple[Any, ...] = x, out
    more = NO_EXTRAS
    if not (post_ops is _NO_STEPS and src_quant is dst_quant is dtype is None):
        more, operands = extras.gather(post_ops, src_quant, dst_quant, dtype)
        arrays += operands
    options = reduction, geometry, layout_key(layout), _divisor(divisor), position, more
    plan, slots, _ = run(pool_checks.plan_forward, options, _FORWARD, arrays)
    y = slots[plan.results[0]] if out is None else out
    return (y, slots[plan.results[1]]) if position else y


def backward(
    reduction: str,
    dy: Any,
    x: Any,
    geometry: Geometry | None,
    divisor: Any,
    indices: Any,
    taps: Any,
    layout: Any,
    dtype: Any,
    out: Any,
) -> Any:
    """An adaptive pool has no `geometry`: the shapes tell it."""
    x, shape = (None, as_ints(x, "x, as a shape,")) if isinstance(x, tuple) else (x, None)
    arrays: tuple[Any, ...] = dy, x, out, indices, taps
    more = NO_EXTRAS if dtype is None else extras.gather(None, None, None, dtype)[0]
    options = reduction, geometry, layout_key(layout), _divisor(divisor), shape
    plan, slots, tally = run(pool_checks.plan_backward, (*options, False, more), _BACKWARD, arrays)
    if indices is not None and tally != plan.facts["tally"]:
        # Some index was not found near its window. It may still lie elsewhere in the plane.
        arrays = slots[: len(arrays)]
        plan, slots, tally = run(
            pool_checks.plan_backward, (*options, True, more), _BACKWARD, arrays
        )
    if taps is not None and not plan.facts["tallies"]:
        tally = int(slots[_BACKWARD.index("taps")].max() >= plan.facts["positions"])
    if tally != plan.facts["tally"]:
        name = "taps" if indices is None else "indices"
        raise ValueError(f"{name} must be from 0 to {plan.facts['positions'] - 1}; some are not")
    return slots[plan.results[0]] if out is None else out


def _divisor(divisor: Any) -> int | None:
    return None if divisor is None else as_int(divisor, "divisor")
