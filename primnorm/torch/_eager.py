"""The eager path from plain CPU tensors to a kernel, with PyTorch's strides and with autograd.

The first call of a kind asks PyTorch itself whether it accepts such tensors, and how it would lay
out the result. Later calls look their shapes up, and make one native step over borrowed memory.

In a model this code runs with cold caches, where each call into PyTorch takes microseconds. So a
repeated call is recognised by Dynamo's guards. In one step they compare the tensors' types, sizes,
strides and dispatch keys, and the thread's keys too, which show autocast, modes and tracing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from primnorm._call.borrowed import BorrowedCall
from primnorm._call.operation import Call
from primnorm._call.prepared import compile_for_any_size
from primnorm.torch._failures import UNEXPECTED, warn_of_failure
from primnorm.torch._op import DIFFERENTIABLE, Op, Tensors, Unsupported
from primnorm.torch._probing import dense_strides, kind_of, order_in_pytorch
from primnorm.torch._tensors import NUMPY_TYPES, is_plain, shared
from primnorm.torch._threads import pytorchs_team

_MOST_CALLS = 256  # shapes that an op remembers
_MOST_RECENT = 4  # whose guards are tried; the blocks of a ResNet go round three shapes
_MOST_SERIAL_ELEMENTS = 2048  # no plan shares so few among threads
# A tensor whose storage has been freed has its offset for an address. None is as large as this.
_LOW_ADDRESS = 1 << 40

_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_grad_enabled = torch.is_grad_enabled
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_address = Tensor.data_ptr
# Guards must never see a nested tensor: it has no strides, and asking for them ends the process.
_is_nested: Callable[[Tensor], bool] = operator.attrgetter("is_nested")


class _ForwardCall(NamedTuple):
    """An op on tensors of certain shapes, strides and dtypes."""

    op: Op
    borrowed: BorrowedCall  # over the tensors, and then the result
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if the result is like the input
    may_use_threads: bool
    is_recorded: bool
    input_shape: torch.Size
    kind: Hashable  # the same for all sizes
    order: tuple[int, ...]
    compiles_ahead: bool
    backwards: list[_BackwardCall]  # the most recent first


class _BackwardCall(NamedTuple):
    fits: Callable[..., bool]  # `dy` and the saved tensors
    needs: Sequence[bool]
    borrowed: BorrowedCall  # over those, the gradients, and the extra arrays
    # The shape, strides and dtype of each gradient; None for one that is not needed.
    forms: list[tuple[Sequence[int], Sequence[int], torch.dtype] | None]


def _is_intercepted() -> bool:
    """Whether something has to see or to transform each of PyTorch's operations."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or _has_function_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _guards(tensors: Tensors) -> Callable[..., bool]:
    """A test of whether later tensors, and the thread's state, are like these."""
    try:
        kind: Any = torch._C._dynamo.guards.TensorGuards
        fits = kind(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        fits(*tensors)
    except Exception as error:
        warn_of_failure("recognises repeated calls in a slower way", error)
        return functools.partial(_are_like, _traits(tensors))
    return fits  # type: ignore[no-any-return]


def _traits(tensors: Tensors) -> Hashable:
    forms = ((t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors)
    return torch.is_autocast_enabled("cpu"), *forms


def _are_like(traits: Hashable, *tensors: Tensor) -> bool:
    return not _is_intercepted() and all(map(is_plain, tensors)) and _traits(tensors) == traits


def _addresses(tensors: Tensors) -> tuple[int, ...] | None:
    """None if a storage has been freed."""
    addresses = (*map(_address, tensors),)
    return addresses if min(addresses) > _LOW_ADDRESS or all(map(is_plain, tensors)) else None


def run(op: Op, tensors: Tensors, compiles_ahead: bool = False) -> tuple[Tensor, Any]:
    """The result, and anything extra. Raises `ValueError`, with nothing changed, if it cannot.

    With `compiles_ahead`, a new kind of call compiles the kernels for all sizes.
    """
    if _has_function_mode() or forward_ad._current_level >= 0:  # which the guards do not see
        raise Unsupported
    present = [tensor for tensor in tensors if tensor is not None]
    recent = op.recent.get(key := (compiles_ahead, _is_grad_enabled(), *map(type, tensors)), ())
    if recent and True in map(_is_nested, present):
        raise Unsupported
    for fits, call in recent:  # noqa: B007
        if fits(*present):
            break
    else:
        call = _find_call(op, tensors, present, compiles_ahead)
        op.recent[key] = (_guards(present), call), *recent[: _MOST_RECENT - 1]
    if not (addresses := _addresses(present)):
        raise Unsupported
    if not call.is_recorded:
        return _forward(call, tensors[0], addresses)
    extras: list[Any] = []
    return _record((call, addresses, extras), *tensors), extras[0]


def attempt(
    make_op: Callable[..., Op], options: tuple[Any, ...], tensors: Tensors
) -> tuple[Tensor, Any] | None:
    """`run`, or None if the call has to take another path, which then also reports any error."""
    if torch.compiler.is_compiling():
        return None
    try:
        op = make_op(*options)
    except (TypeError, ValueError):
        return None
    try:
        return run(op, tensors)
    except ValueError:
        return None
    except UNEXPECTED as error:
        warn_of_failure("takes a slower way", error)
        return None


def _forward(call: _ForwardCall, x: Tensor, addresses: tuple[int, ...]) -> tuple[Tensor, Any]:
    borrowed, strides = call.borrowed, call.strides
    y = torch.empty_like(x) if strides is None else x.new_empty_strided(call.shape, strides)
    team = pytorchs_team() if call.may_use_threads else None
    outputs = borrowed.run((*addresses, _address(y)), team)
    result = borrowed.operation.finish(outputs, ()) if type(outputs) is tuple else None
    return y, result[1] if type(result) is tuple else None


def _find_call(op: Op, tensors: Tensors, present: Tensors, compiles_ahead: bool) -> _ForwardCall:
    if _is_intercepted() or not all(map(is_plain, present)):
        raise Unsupported
    if any(tensor is not None and tensor.requires_grad for tensor in tensors[DIFFERENTIABLE:]):
        raise Unsupported
    is_recorded = _is_grad_enabled() and any(tensor.requires_grad for tensor in present)
    forms = (t if t is None else (t.shape, t.stride(), t.dtype) for t in tensors)
    key = torch._C._is_any_autocast_enabled(), compiles_ahead, is_recorded, *forms
    if (call := op.calls.get(key)) is None:
        if any(tensor.dtype not in NUMPY_TYPES or not tensor.numel() for tensor in present):
            raise Unsupported
        if len(op.calls) >= _MOST_CALLS:
            op.calls.clear()
        call = op.calls[key] = _new_call(op, tensors, is_recorded, compiles_ahead)
    return call


def _new_call(op: Op, tensors: Tensors, is_recorded: bool, compiles_ahead: bool) -> _ForwardCall:
    shape = tuple(op.result_shape((x := tensors[0]).shape))
    if (kind := kind_of(op, tensors, shape, is_recorded)) not in op.orders:
        op.orders[kind] = order_in_pytorch(op, tensors, is_recorded)
    if (order := op.orders[kind]) is None:
        raise Unsupported
    y = x.new_empty_strided(shape, strides := dense_strides(shape, order))
    inputs, result = [shared(t) for t in tensors], shared(y)
    call = op.forward(is_recorded, result, *inputs)
    if compiles_ahead:
        _compile_ahead(op, kind, call)
    return _ForwardCall(
        op,
        BorrowedCall(call, [array for array in (*inputs, result) if array is not None]),
        shape,
        None if (shape, strides) == (x.shape, x.stride()) else strides,
        max(x.numel(), y.numel()) > _MOST_SERIAL_ELEMENTS,
        is_recorded,
        x.shape,
        kind,
        order,
        compiles_ahead,
        [],
    )


def _compile_ahead(op: Op, kind: Hashable, call: Call) -> None:
    if kind not in op.compiled:
        operation, arrays = call
        operation.plan(arrays := operation.usable(arrays))  # which checks the call as it is
        compile_for_any_size(operation, arrays)
        pytorchs_team()
        op.compiled.add(kind)


def _new_backward(
    ctx: Any, dy: Tensor, saved: Tensors, needs: Sequence[bool]
) -> _BackwardCall | None:
    """None if no kernel can read these tensors."""
    call, present = ctx.call, [dy, *(tensor for tensor in saved if tensor is not None)]
    if _is_intercepted() or not all(map(is_plain, present)):
        return None
    forms: list[Any] = [None] * len(needs)
    forms[0] = call.input_shape, dense_strides(call.input_shape, call.order), dy.dtype
    wide = torch.promote_types(dy.dtype, torch.float32)  # autograd narrows it if it has to
    for position in range(1, len(needs)):
        if needs[position]:
            shape = saved[position].shape
            forms[position] = shape, dense_strides(shape, range(len(shape))), wide
    blanks = [form and dy.new_empty_strided(*form[:2], dtype=form[2]) for form in forms]
    upstream, inputs, grads = shared(dy), [*map(shared, saved)], [*map(shared, blanks)]
    described = call.op.backward(upstream, inputs, ctx.extra, grads)
    if call.compiles_ahead:
        _compile_ahead(call.op, (call.kind, needs, dy.is_contiguous()), described)
    sources = upstream, *inputs, *grads, *call.op.arrays_of(ctx.extra)
    borrowed = BorrowedCall(described, [array for array in sources if array is not None])
    new = _BackwardCall(_guards(present), needs, borrowed, forms)
    call.backwards[:] = new, *call.backwards[: _MOST_RECENT - 1]
    return new


def _backward(ctx: Any, dy: Tensor, saved: Tensors, needs: Sequence[bool]) -> list[Any] | None:
    call, tensors = ctx.call, [dy, *[tensor for tensor in saved if tensor is not None]]
    if True in map(_is_nested, tensors):
        return None
    for found in call.backwards:
        if found.needs == needs and found.fits(*tensors):
            break
    else:
        if (found := _new_backward(ctx, dy, saved, needs)) is None:
            return None
    grads = [form and dy.new_empty_strided(*form[:2], dtype=form[2]) for form in found.forms]
    tensors += [grad for grad in grads if grad is not None]
    if not (addresses := _addresses(tensors)):
        return None
    team = pytorchs_team() if call.may_use_threads else None
    found.borrowed.run((*addresses, *call.op.arrays_of(ctx.extra)), team)
    return grads


class PrimnormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, context: tuple[_ForwardCall, tuple[int, ...], list[Any]], *tensors: Any
    ) -> Tensor:
        call, addresses, extras = context
        y, extra = _forward(call, tensors[0], addresses)
        extras.append(extra)
        ctx.call, ctx.extra = call, extra
        if call.op.saves_inputs:
            ctx.save_for_backward(*tensors)
        elif call.op.saves_result:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        is_traced = _is_dynamo_compiling() or _has_function_mode()
        is_differentiated = _is_grad_enabled() or forward_ad._current_level >= 0
        if not (is_traced or is_differentiated) and (grads := _backward(ctx, dy, saved, needs)):
            return None, *grads
        if not saved:  # then the op is linear, and any input has the same gradient
            shape = ctx.call.input_shape
            saved = [torch.zeros(shape, dtype=dy.dtype, device="cpu", requires_grad=True)]
        return None, *ctx.call.op.reference_backward(dy, saved, needs)


# `PrimnormFunction.apply`, without its Python prelude for `torch.func`.
_record: Any = super(torch.autograd.Function, PrimnormFunction).apply  # type: ignore[misc]
