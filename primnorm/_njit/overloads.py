"""What `layer_norm`, `rms_norm` and `softmax` are to Numba: their checks, and then their stage."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from primnorm import dispatch
from primnorm._njit import stages
from primnorm._njit.linking import caller_of
from primnorm._norm.api import layer_norm, rms_norm
from primnorm._plan.tuning import ROW_MULTIPLE
from primnorm._runtime.cache_keys import with_own_symbol
from primnorm._softmax.api import softmax
from primnorm._softmax.plan import LATE_SCALES

_SCRATCH_FOR_GROUPS = 2048  # elements

_run_softmax, _run_softmax_scaled_early = (
    caller_of(functools.partial(stages.softmax, is_late)) for is_late in (True, False)
)


def _is_absent(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def _check_types(**arrays: Any) -> None:
    for name, kind in arrays.items():
        if name != "x" and _is_absent(kind):
            continue
        is_array = isinstance(kind, types.Array) and kind.ndim > 0 and kind.layout != "F"
        if not is_array or kind.dtype not in (types.float32, types.float64):
            raise TypingError(
                f"inside @njit, {name} must be a C-contiguous array of float32 or float64,"
                f" with at least one axis; got {kind}"
            )
        if name == "out" and not kind.mutable:
            raise TypingError("out is read-only; it must be writeable")


def _result_for(x: Any, out: Any) -> Any:
    """`out`, checked; or a new array."""


@overload(_result_for)
def _result_for_types(x: Any, out: Any) -> Any:
    def new(x: Any, out: Any) -> Any:
        return np.empty(x.shape, x.dtype)

    def checked(x: Any, out: Any) -> Any:
        if out.shape != x.shape or not out.flags.c_contiguous:
            raise ValueError("out must have the shape of x, and be C-contiguous")
        return out

    return with_own_symbol(new if _is_absent(out) else checked, "result")


@register_jitable
@with_own_symbol
def _check_rows(x: Any, axis: Any) -> None:
    if axis != -1 and axis != x.ndim - 1:
        raise ValueError("inside @njit, axis must be the last")
    if not x.flags.c_contiguous:
        raise ValueError("inside @njit, x must be C-contiguous")


@register_jitable
@with_own_symbol
def _apart(array: Any, y: Any, may_coincide: bool) -> Any:
    """The array, or a copy if writing `y` would spoil it."""
    start, other = array.ctypes.data, y.ctypes.data
    overlaps = start < other + np.uintp(y.nbytes) and other < start + np.uintp(array.nbytes)
    coincides = may_coincide and start == other and array.itemsize == y.itemsize
    return array.copy() if overlaps and not coincides else array


def _parameter(array: Any, y: Any) -> Any:
    """A weight or bias, checked; or None."""


@overload(_parameter)
def _parameter_for_types(array: Any, y: Any) -> Any:
    def absent(array: Any, y: Any) -> None:
        return None

    def checked(array: Any, y: Any) -> Any:
        if array.shape != y.shape[-1:] or not array.flags.c_contiguous:
            raise ValueError("weight and bias must be contiguous, and shaped as the last axis of x")
        return _apart(array, y, False)

    return with_own_symbol(absent if _is_absent(array) else checked, "parameter")


def _overload_norm(function: Any, is_centered: bool) -> None:
    run = caller_of(functools.partial(stages.norm, is_centered))

    @overload(function)
    def for_types(
        x: Any,
        weight: Any = None,
        bias: Any = None,
        axis: Any = -1,
        eps: Any = 1e-5,
        out: Any = None,
    ) -> Any:
        _check_types(x=x, weight=weight, bias=bias, out=out)

        def call(
            x: Any,
            weight: Any = None,
            bias: Any = None,
            axis: Any = -1,
            eps: Any = 1e-5,
            out: Any = None,
        ) -> Any:
            _check_rows(x, axis)
            y = _result_for(x, out)
            if not 0 <= eps < math.inf:
                raise ValueError("eps must be finite and at least 0")
            arrays = _apart(x, y, True), _parameter(weight, y), _parameter(bias, y), y
            if x.size:
                length, is_out_of_place = x.shape[-1], x.ctypes.data != y.ctypes.data
                run((*arrays, float(eps), x.size // length, length, is_out_of_place))
            return y

        return with_own_symbol(call, function.__name__, dispatch.target())


_overload_norm(layer_norm, is_centered=True)
_overload_norm(rms_norm, is_centered=False)


@overload(softmax)
def _softmax_for_types(x: Any, axis: Any = -1, scale: Any = None, out: Any = None) -> Any:
    _check_types(x=x, out=out)

    def call(x: Any, axis: Any = -1, scale: Any = None, out: Any = None) -> Any:
        _check_rows(x, axis)
        y = _result_for(x, out)
        if scale is not None and not math.isfinite(scale):
            raise ValueError("scale must be a finite number")
        if x.size == 0:
            return y
        length, source = x.shape[-1], _apart(x, y, True)
        rows, pitch = x.size // length, -(-length // ROW_MULTIPLE) * ROW_MULTIPLE
        room = max(pitch, min(rows * pitch, _SCRATCH_FOR_GROUPS))
        rest = np.empty(2 * room), room, rows, length
        if scale is None:
            _run_softmax((source, y, None, *rest))
        elif LATE_SCALES[0] <= scale <= LATE_SCALES[1]:
            _run_softmax((source, y, float(scale), *rest))
        else:
            _run_softmax_scaled_early((source, y, float(scale), *rest))
        return y

    return with_own_symbol(call, "softmax", dispatch.target())
