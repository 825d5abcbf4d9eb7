"""Records calls of primnorm's forward functions, and matrix products.

What is elementwise becomes a formula, a norm or softmax of rows becomes a stage of a pass, and the
rest are calls on whole arrays.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from primnorm._apply.operations import ApplyForward
from primnorm._args.coerce import NOTHING, as_axes
from primnorm._args.layout import as_layout
from primnorm._call.operation import Operation
from primnorm._fuse.ops import Called, HostFunction, Rows
from primnorm._fuse.recording import post_ops
from primnorm._fuse.recording.shaping import reshaped
from primnorm._fusion.arguments import NO_FUSION
from primnorm._fusion.array_types import ArrayType, dense_type
from primnorm._fusion.primitives import TYPES
from primnorm._fusion.promotion import FLOAT64, Dtype, is_float, type_name
from primnorm._fusion.tracing import Op, Proxy, Role, Unfused, remembered
from primnorm._norm.operations import AddingForward, NormForward, forward
from primnorm._norm.stats import check_variance
from primnorm._plan import tuning
from primnorm._plan.sizes import value_of
from primnorm._pool.operations import PoolForward
from primnorm._quant.operations import QUANTIZING
from primnorm._reorder.operations import Reordering
from primnorm._resize.operations import ResizeForward
from primnorm._simd.formats import arithmetic_for
from primnorm._softmax.operations import SoftmaxForward

_FORWARD = (
    *(NormForward, AddingForward, SoftmaxForward, ApplyForward, PoolForward, ResizeForward),
    *(Reordering, *QUANTIZING),
)

Named = dict[str, Any]  # a call's arrays that are not None


@remembered
def _product_op(left: ArrayType, right: ArrayType) -> Op:
    a, b = left.shape, right.shape
    if not (left.is_fusable and right.is_fusable and left.dtype.char in "fd" and len(a + b) > 2):
        raise Unfused("a product of vectors, or of other types than float32 and float64")
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError
    shape = np.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    kind = dense_type(np.result_type(left.dtype, right.dtype), shape)
    return Op(Role.CALL, "matmul", kind, HostFunction(functools.partial(np.matmul, order="C")))


def matmul(tracer: Any, left: Any, right: Any, /) -> Any:
    left, right = tracer.lazy(left), tracer.lazy(right)
    return tracer.record(_product_op(left._type, right._type), left, right)


@functools.lru_cache(maxsize=tuning.MOST_OPERATIONS)
def name_of(operation: Operation) -> str:
    """For `explain`."""
    family = type(operation).__module__.split(".")[1].removeprefix("_")
    kind = getattr(operation, "kind", None)
    if family == "norm" and kind:
        return f"{kind.name}_norm"
    return "log_softmax" if getattr(operation, "is_log", False) else family


def record(tracer: Any, operation: Any, arrays: tuple[Any, ...]) -> Any:
    if type(operation) not in _FORWARD or _has_further_results(operation):
        raise Unfused("a backward pass, or a call with further results")
    named, names = {}, operation.names_of(arrays)
    for name, value in zip(names, arrays, strict=True):
        if value is not None and name in operation.written:
            raise Unfused(f"{name}=")
        if value is not None:
            is_lazy = issubclass(type(value), Proxy)
            named[name] = tracer.lazy(value if is_lazy else operation.convert(name, value, arrays))
    types = tuple([named[name]._type if name in named else None for name in names])
    op = _call_op(operation, types)
    if "var" in named:
        named["var"] = _checked_variance(tracer, named["var"], operation.eps)
    if type(operation) is not AddingForward:
        return _recorded(tracer, operation, named, op)
    if named["x"].dtype != named["residual"].dtype or operation.fusion != NO_FUSION:
        raise Unfused("a residual with another dtype, post_ops or scales")
    total = named["x"] = tracer.apply("add", named["x"], named.pop("residual"))
    norm = forward(*(getattr(operation, each.name) for each in dataclasses.fields(operation)))
    return record(tracer, norm, tuple(map(named.get, norm.names))), total


def _has_further_results(operation: Any) -> bool:
    if isinstance(operation, NormForward):
        return operation.return_stats or operation.is_dynamic
    return isinstance(operation, PoolForward) and operation.kind.has_second_result


def _checked_variance(tracer: Any, var: Any, eps: float) -> Any:
    """Now, so that an error has the user's line; and again whenever the tape is run."""
    check_variance(tracer.computed(var), eps)
    return tracer.record(_variance_check(eps, var._type), var)


@remembered
def _variance_check(eps: float, kind: ArrayType) -> Op:
    def checked(var: Any) -> Any:
        check_variance(var, eps)
        return var

    return Op(Role.CALL, "check of var", kind, HostFunction(checked))


@remembered
def _call_op(operation: Any, types: tuple[ArrayType | None, ...]) -> Op:
    """It raises what the call would, but for its values."""
    x, given = types[0], [each for each in types if each]
    if not x or not all(each.is_fusable or each.dtype is NOTHING for each in given):
        raise Unfused("an array that is empty, or of a type that no formula has")
    if isinstance(operation, SoftmaxForward) and TYPES[x.dtype.name].is_long_integer:
        raise Unfused("logits that have to be checked")
    stand_ins = (each and np.broadcast_to(np.ones((), each.dtype), each.shape) for each in types)
    result = operation.outputs(tuple(stand_ins))[0]
    keeps_order = not isinstance(operation, Reordering) or operation.keeps_order
    shape = tuple(map(value_of, result.shape))
    kind = dense_type(result.source, shape, x.order if keeps_order else None)
    if not kind.is_fusable:
        raise Unfused(f"a result of {kind.dtype} and shape {shape}")
    fusion, is_blocked = operation.fusion, _is_blocked(operation)
    is_open = is_float(kind.dtype) and not (is_blocked or fusion.dst or fusion.src)
    called = Called(
        operation,
        tuple(each is not None for each in types),
        _arithmetic(x.dtype, kind.dtype) if is_open else None,
        isinstance(operation, PoolForward) and not (is_blocked or fusion.src),
        isinstance(operation, NormForward | SoftmaxForward | ApplyForward),
    )
    return Op(Role.CALL, name_of(operation), kind, called)


@functools.cache
def _arithmetic(*dtypes: Dtype) -> Dtype:
    return arithmetic_for(*(TYPES[type_name(each.type)] for each in dtypes)).dtype


@functools.lru_cache(maxsize=tuning.MOST_OPERATIONS)
def _is_blocked(operation: Any) -> bool:
    """The padding of a block is 0 in a call's result, whatever its post-ops."""
    options = operation, *(getattr(operation, name, None) for name in ("kind", "spatial"))
    layouts = (getattr(each, name, None) for each in options for name in ("layout", "src", "dst"))
    return any(as_layout(each, "layout")._blocks for each in layouts if each is not None)


def _recorded(tracer: Any, operation: Any, named: Named, op: Op) -> Any:
    x, dtype, result = named[operation.names[0]], op.type.dtype, None
    if isinstance(operation, Reordering):
        result = post_ops.converted(tracer, operation, named, dtype)
    elif is_float(x.dtype) and post_ops.are_formulas(operation.fusion, named, dtype):
        arithmetic = _arithmetic(x.dtype, dtype)
        if (core := _core(tracer, operation, named, arithmetic)) is not None:
            result = post_ops.finished(tracer, core, operation.fusion, named, dtype)
    result = tracer.record(op, *named.values()) if result is None else result
    result._is_scalar = False
    return result


def _core(tracer: Any, operation: Any, named: Named, arithmetic: Dtype) -> Any:
    """The value before the post-ops; or None, if the call stays one."""
    x = named["x"]
    if isinstance(operation, ApplyForward):
        return tracer.astype(x, arithmetic)
    if isinstance(operation, SoftmaxForward):
        axis, longest, parameter = operation.axis, tuning.LONGEST_SOFTMAX_ROW, operation.scale
    elif not isinstance(operation, NormForward) or _is_blocked(operation):
        return None
    elif operation.kind.name == "batch" and "var" in named:
        return _with_given_statistics(tracer, operation, named, arithmetic)
    elif operation.kind.is_per_channel or "var" in named:
        return None
    else:
        axis, longest, parameter = operation.kind.axis, tuning.LONGEST_SUM, operation.eps
    if not _are_rows(x._type, axis, longest):
        return None
    optional = tuple(name for name in ("weight", "bias", "mask") if name in named)
    op = _rows_op(name_of(operation), Rows(parameter, optional, arithmetic), x._type)
    return tracer.record(op, x, *map(named.get, optional))


@functools.lru_cache(maxsize=tuning.MOST_TRACED_TYPES)
def _are_rows(x: ArrayType, axis: Any, longest: int) -> bool:
    last = len(x.shape) - 1
    is_dense = x.innermost == last and x.strides[last] == x.dtype.itemsize
    return is_dense and as_axes(axis, last + 1) == (last,) and x.shape[last] <= longest


@remembered
def _rows_op(name: str, rows: Rows, x: ArrayType) -> Op:
    return Op(Role.ROWS, name, x.with_dtype(rows.arithmetic), rows)


def _with_given_statistics(tracer: Any, operation: Any, named: Named, arithmetic: Dtype) -> Any:
    """Two multiply-adds. The first gives half of `x - mean`, which cannot overflow."""
    x, layout, apply = named["x"], operation.kind.layout, tracer.apply
    letters = "nc" if layout is None else as_layout(layout, "layout")._letters
    if x.ndim < 2 or "c" not in letters:
        return None
    shape = -1, *[1] * (x.ndim - 1 - letters.index("c"))

    def per_channel(name: str, default: float) -> Any:
        if name not in named:
            return default
        return tracer.astype(reshaped(tracer, named[name], (named[name].size, *shape[1:])), FLOAT64)

    mean, spread = per_channel("mean", 0), apply("add", per_channel("var", 1), operation.eps)
    scale = apply("divide", per_channel("weight", 1.0), apply("sqrt", spread))
    center, bias = (
        tracer.astype(apply("multiply", mean, -0.5), arithmetic),
        per_channel("bias", 0.0),
    )
    if _arithmetic(named["mean"].dtype).itemsize > arithmetic.itemsize:
        lost = apply("add", mean, apply("multiply", center, 2.0))
        bias = apply("subtract", bias, apply("multiply", lost, scale))
    half = apply("step linear", tracer.astype(x, arithmetic), 0.5, center)
    scale, bias = (
        tracer.astype(each, arithmetic) for each in (apply("multiply", scale, 2.0), bias)
    )
    return apply("step linear", half, scale, bias)
