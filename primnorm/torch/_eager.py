"""The short way from plain CPU tensors to a kernel, with PyTorch's strides and with autograd.

The first call of a kind asks PyTorch itself whether it accepts such tensors, and how it would lay
out the result. Later calls look their shapes up, and make one native step over borrowed memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from primnorm._core.borrowed import Form, borrower, form
from primnorm._core.calls import described, execute
from primnorm._core.coerce import Array
from primnorm._core.operation import Call, Operation
from primnorm._core.prepared import compile_for_any_size
from primnorm._runtime.threads import lent_team
from primnorm.torch._tensors import NUMPY_TYPES, shared
from primnorm.torch._threads import on_pytorchs_threads, pytorchs_team

Tensors = Sequence[Any]  # the input first; None for an absent parameter
Gradients = Sequence[Tensor | None]
Invoke = Callable[..., Any]  # calls a public function with the arguments that follow it

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MOST_CALLS = 256  # shapes that an op remembers
_MOST_SERIAL_ELEMENTS = 2048  # no plan shares so few among threads

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_is_autocast = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled


class Unsupported(ValueError):
    """The call has to go another way. Nothing has been changed."""


class Op:
    """One of PyTorch's functions with its options. Equal options share one object."""

    saves_inputs, saves_result = True, False

    def __init__(self) -> None:
        self.calls: dict[Hashable, _Call] = {}
        self.orders: dict[Hashable, tuple[int, ...] | None] = {}  # of results' axes in memory
        self.compiled: set[Hashable] = set()  # the kinds of call that are, for every size

    def reference(self, *tensors: Any) -> Tensor:
        """PyTorch's own operation, which changes nothing."""
        raise NotImplementedError

    def probe(self, tensors: Tensors, is_recorded: bool) -> Tensor:
        """`reference`, as PyTorch computes it with or without autograd."""
        return self.reference(*tensors)

    def result_shape(self, shape: torch.Size) -> Sequence[int]:
        """Raises `ValueError` for a shape that does not suit."""
        return shape

    def conditions(self, shape: torch.Size) -> Hashable:
        """What PyTorch's checks depend on, beyond which sizes are 1."""
        return None

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        """Its result is `y`, or a pair of that and something *extra*."""
        raise NotImplementedError

    def backward(
        self,
        invoke: Invoke,
        dy: Array,
        dx: Array,
        saved: Tensors,
        extra: Any,
        needs: Sequence[bool],
    ) -> Gradients:
        """Fills `dx`, and returns the gradients of the first parameters."""
        raise NotImplementedError

    def reference_backward(self, dy: Tensor, saved: Tensors, needs: Sequence[bool]) -> Gradients:
        """In PyTorch's operations, which can be differentiated again."""
        creates_graph = _is_grad_enabled()
        with torch.enable_grad():
            # Aliases, or the inputs' hooks would run, and autograd might go on beyond them.
            inputs = [t.view_as(t) if need else t for t, need in zip(saved, needs, strict=True)]
            wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
            y = self.reference(*inputs)
            grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=creates_graph))
        return [next(grads) if need else None for need in needs]


class _Call(NamedTuple):
    """An op on tensors of certain shapes, strides and dtypes."""

    op: Op
    operation: Operation
    forms: tuple[Form | None, ...]  # of its arrays; the result has the last address
    borrow: Callable[..., Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if the result is like the input
    may_use_threads: bool
    kind: Hashable  # the same for all sizes
    order: tuple[int, ...]
    compiles_ahead: bool


def is_watched() -> bool:
    """Whether something has to see or to transform each of PyTorch's operations."""
    return bool(
        _dispatch_modes()
        or _has_function_mode()
        or _is_tracing()
        or _is_transformed()
        or forward_ad._current_level >= 0
    )


def run(op: Op, tensors: Tensors, compiles_ahead: bool = False) -> tuple[Tensor, Any]:
    """The result, and anything extra. Raises `ValueError`, with nothing changed, if it cannot.

    With `compiles_ahead`, a new kind of call compiles the kernels for all sizes.
    """
    if is_watched():
        raise Unsupported
    key: tuple[Any, ...] = _is_autocast(), compiles_ahead
    addresses: tuple[int, ...] = ()
    is_recorded = False
    try:
        for tensor in tensors:
            if tensor is None:
                key += (None,)
                continue
            if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
                raise Unsupported
            key += tensor.shape, tensor.stride(), tensor.dtype
            addresses += (tensor.data_ptr(),)
            is_recorded |= tensor.requires_grad
    except RuntimeError:  # it has no strides or no memory: a sparse or nested one, say
        raise Unsupported from None
    if 0 in addresses:  # it is empty, or its storage is freed
        raise Unsupported
    key += (is_recorded := is_recorded and _is_grad_enabled(),)
    if (call := op.calls.get(key)) is None:
        call = _new_call(op, tensors, is_recorded, compiles_ahead)
        if len(op.calls) >= _MOST_CALLS:
            op.calls.clear()
        op.calls[key] = call
    if not is_recorded:
        return _forward(call, tensors[0], addresses)
    extras: list[Any] = []
    return _record((call, addresses, extras), *tensors), extras[0]


def attempt(
    make_op: Callable[..., Op], options: tuple[Any, ...], tensors: Tensors
) -> tuple[Tensor, Any] | None:
    """`run`, or None if the call has to go another way, which then also reports any error."""
    if torch.compiler.is_compiling():
        return None
    try:
        return run(make_op(*options), tensors)
    except (TypeError, ValueError):
        return None


def _forward(call: _Call, x: Tensor, addresses: tuple[int, ...]) -> tuple[Tensor, Any]:
    _, operation, forms, borrow, shape, strides, may_use_threads, _, _, _ = call
    y = torch.empty_like(x) if strides is None else x.new_empty_strided(shape, strides)
    arrays = borrow(forms, (*addresses, y.data_ptr()))
    if may_use_threads:
        token = lent_team.set(pytorchs_team())
        try:
            result = execute(operation, arrays)
        finally:
            lent_team.reset(token)
    else:
        result = execute(operation, arrays)
    return y, result[1] if type(result) is tuple else None


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _kind_of(op: Op, tensors: Tensors, shape: Sequence[int], is_recorded: bool) -> Hashable:
    """All that PyTorch's checks, and the dtype and memory order of its result, depend on."""
    x, *others = tensors
    steps = sorted({0, 1, *x.stride()})
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return (
        x.dtype,
        tuple(map(steps.index, x.stride())),
        tuple(x.is_contiguous(memory_format=each) for each in formats),
        tuple(size == 1 for size in (*x.shape, *shape)),
        tuple(t if t is None else (t.dtype, t.shape, t.stride()) for t in others),
        op.conditions(x.shape),
        _is_autocast(),
        is_recorded,
    )


def _order_in_pytorch(op: Op, tensors: Tensors, is_recorded: bool) -> tuple[int, ...] | None:
    """None if its result is not dense, or not of the input's dtype."""
    try:
        with torch.no_grad():
            y = op.probe(tensors, is_recorded)
    except Exception:  # whoever calls PyTorch next will hear of it
        raise Unsupported from None
    order = tuple(sorted(range(y.dim()), key=lambda axis: (-y.stride()[axis], y.shape[axis] == 1)))
    is_usable = y.dtype == tensors[0].dtype and _dense_strides(y.shape, order) == y.stride()
    return order if is_usable else None


def _new_call(op: Op, tensors: Tensors, is_recorded: bool, compiles_ahead: bool) -> _Call:
    x, given = tensors[0], [t for t in tensors if t is not None]
    if any(t.dtype not in NUMPY_TYPES or t.layout != torch.strided or not t.numel() for t in given):
        raise Unsupported
    shape = tuple(op.result_shape(x.shape))
    if (kind := _kind_of(op, tensors, shape, is_recorded)) not in op.orders:
        op.orders[kind] = _order_in_pytorch(op, tensors, is_recorded)
    if (order := op.orders[kind]) is None:
        raise Unsupported
    y = x.new_empty_strided(shape, strides := _dense_strides(shape, order))
    inputs, result = [shared(t) for t in tensors], shared(y)
    operation, arrays = op.forward(is_recorded, result, *inputs)
    if compiles_ahead:
        _compile_ahead(op, kind, (operation, arrays))
    ours = [array for array in (*inputs, result) if array is not None]
    forms = {
        id(array): form(number, array.dtype, tensor.shape, tensor.stride())
        for number, (array, tensor) in enumerate(zip(ours, (*given, y), strict=True))
    }
    return _Call(
        op,
        operation,
        tuple(None if array is None else forms[id(array)] for array in arrays),
        borrower(),
        shape,
        None if (shape, strides) == (x.shape, x.stride()) else strides,
        max(x.numel(), y.numel()) > _MOST_SERIAL_ELEMENTS,
        kind,
        order,
        compiles_ahead,
    )


def _compile_ahead(op: Op, kind: Hashable, call: Call) -> None:
    if kind not in op.compiled:
        operation, arrays = call
        operation.plan(arrays := operation.usable(arrays))  # which checks the call as it is
        compile_for_any_size(operation, arrays)
        pytorchs_team()
        op.compiled.add(kind)


def is_plain(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    try:
        return type(tensor) in _PLAIN and tensor.layout == torch.strided and bool(tensor.data_ptr())
    except RuntimeError:  # a batch of gradients has no memory of its own
        return False


class PrimnormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, context: tuple[_Call, tuple[int, ...], list[Any]], *tensors: Any
    ) -> Tensor:
        call, addresses, extras = context
        y, extra = _forward(call, x := tensors[0], addresses)
        extras.append(extra)
        ctx.call, ctx.extra, ctx.input_shape = call, extra, x.shape
        if call.op.saves_inputs:
            ctx.save_for_backward(*tensors)
        elif call.op.saves_result:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        call, saved, needs, shape = (
            ctx.call,
            ctx.saved_tensors,
            ctx.needs_input_grad[1:],
            ctx.input_shape,
        )
        op = call.op
        is_special = torch.compiler.is_compiling() or _is_grad_enabled() or is_watched()
        if is_special or not all(map(is_plain, (dy, *saved))):
            # An op that saves nothing is linear, so any input has the same gradient.
            saved = saved or [torch.zeros(shape, dtype=dy.dtype, device="cpu", requires_grad=True)]
            return None, *op.reference_backward(dy, saved, needs)

        def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (
                call.compiles_ahead
                and (kind := (call.kind, needs, dy.is_contiguous())) not in op.compiled
            ):
                _compile_ahead(op, kind, described(function, *args, **kwargs))
            return function(*args, **kwargs)

        dx = dy.new_empty_strided(shape, _dense_strides(shape, call.order))
        with on_pytorchs_threads():
            grads = [dx, *op.backward(invoke, shared(dy), shared(dx), saved, ctx.extra, needs)]
        return None, *grads, *[None] * (len(needs) - len(grads))


# `PrimnormFunction.apply`, without its Python prelude for `torch.func`.
_record: Any = super(torch.autograd.Function, PrimnormFunction).apply  # type: ignore[misc]
