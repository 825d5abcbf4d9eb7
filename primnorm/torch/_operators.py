"""Registers an `Op` with `torch.library`, with its fake kernels and its derivative.

These operators serve the functions wherever `_eager` does not: under compilers, tracers and modes,
for tensor subclasses, and for arguments that PyTorch itself refuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from primnorm._call.execution import execute
from primnorm.torch._op import DIFFERENTIABLE, Gradients, Op, Tensors, needs_grad
from primnorm.torch._tensors import is_channels_last, laid_out_as, new_result, shared
from primnorm.torch._threads import on_pytorchs_threads

_BACKWARD = (  # the arguments that every backward operator takes before its options
    "Tensor dy, Tensor? x, Tensor? weight, Tensor? bias, Tensor[] extras,"
    " SymInt[] input_shape, bool channels_last, bool param_grads"
)


class Operator:
    """``torch.ops.primnorm.<name>`` and ``<name>_backward``.

    The first takes the `tensors`, then whether autograd records the call, and then the `options`.
    Those are the arguments of `make_op`, a `cached` class of ops, in the syntax of a schema.
    """

    def __init__(self, name: str, make_op: Any, tensors: Sequence[str], options: str) -> None:
        self.make_op, self._tensor_count = make_op, len(tensors)
        declared = ", ".join(f"Tensor? {each}" for each in tensors)
        forward = _define(name, f"{declared}, bool is_recorded, {options}", self._run_forward)
        forward.register_fake(self._fake_forward)
        forward.register_autograd(self._derivative, setup_context=self._save)
        backward = _define(f"{name}_backward", f"{_BACKWARD}, {options}", self._run_backward)
        backward.register_fake(_fake_backward)
        backward.register_autograd(_refuse_second_derivative)
        self._forward = getattr(torch.ops.primnorm, name).default
        self._backward = getattr(torch.ops.primnorm, f"{name}_backward").default

    def __call__(self, tensors: Tensors, *options: Any) -> Sequence[Tensor]:
        """The result, and then the op's extra results, which have no gradient."""
        _refuse_transforms()
        return self._forward(*tensors, needs_grad(*tensors), *options)  # type: ignore[no-any-return]

    def _op(self, options: Sequence[Any]) -> Op:
        options = [tuple(each) if isinstance(each, list) else each for each in options]
        try:
            return self.make_op(*options)  # type: ignore[no-any-return]
        except TypeError:  # a symbolic size has no hash
            return self.make_op.__wrapped__(*options)  # type: ignore[no-any-return]

    def _parse(self, arguments: Sequence[Any]) -> tuple[Op, Tensors, bool]:
        is_recorded, *options = arguments[self._tensor_count :]
        return self._op(options), arguments[: self._tensor_count], is_recorded

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        op, tensors, is_recorded = self._parse(arguments)
        y = _new_output(op, tensors[0])
        return [y, *op.new_extras(y, is_recorded)]

    def _run_forward(self, *arguments: Any) -> list[Tensor]:
        op, tensors, is_recorded = self._parse(arguments)
        y = _new_output(op, tensors[0])
        result = execute(*op.forward(is_recorded, shared(y), *map(shared, tensors)))
        if not (extras := op.new_extras(y, is_recorded)):
            return [y]
        return [y, *map(laid_out_as, extras, op.arrays_of(result[1]))]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        op, tensors, _ = self._parse(inputs)
        x, extras, ctx.options = tensors[0], output[1:], inputs[len(tensors) + 1 :]
        ctx.mark_non_differentiable(*extras)
        ctx.set_materialize_grads(False)  # or zeros are made for every extra result
        ctx.input_form = list(x.shape), is_channels_last(x)
        # A graph that was exported without gradients may be differentiated all the same.
        ctx.lacks_extras = op.has_extra and not extras
        if ctx.lacks_extras:
            ctx.save_for_backward(*tensors)
        else:
            ctx.save_for_backward(*_read_by_backward(op, tensors), *extras)

    def _derivative(self, ctx: Any, upstream: Gradients) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if (dy := upstream[0]) is None:
            return tuple(grads)
        _refuse_transforms()
        saved = ctx.saved_tensors
        if ctx.lacks_extras:
            _, *extras = self._forward(*saved, True, *ctx.options)
            inputs = _read_by_backward(self._op(ctx.options), saved)
        else:
            inputs, extras = saved[:DIFFERENTIABLE], list(saved[DIFFERENTIABLE:])
        param_grads = any(ctx.needs_input_grad[1:DIFFERENTIABLE])
        options = *ctx.input_form, param_grads, *ctx.options
        grads[0], *of_parameters = self._backward(dy, *inputs, extras, *options)
        for position in (1, 2):
            if param_grads and inputs[position] is not None:
                grads[position] = of_parameters.pop(0)
        return tuple(grads)

    def _run_backward(self, dy: Tensor, *arguments: Any) -> list[Tensor]:
        """dx; then, with `param_grads`, the gradient of each parameter that there is."""
        x, weight, bias, extras, shape, channels_last, param_grads, *options = arguments
        op, dx = self._op(options), new_result(dy, shape, channels_last)
        wide = torch.promote_types(dy.dtype, torch.float32)
        parameters: Tensors = (weight, bias) if param_grads else (None, None)
        sums = [None if p is None else p.new_zeros(p.shape, dtype=wide) for p in parameters]
        inputs, grads = [*map(shared, (x, weight, bias))], [*map(shared, (dx, *sums))]
        extra = op.extra_from([*map(shared, extras)], dx.numel())
        execute(*op.backward(shared(dy), inputs, extra, grads))
        pairs = zip(sums, parameters, strict=True)
        return [dx, *(total.to(p.dtype) for total, p in pairs if total is not None)]


def _new_output(op: Op, x: Tensor) -> Tensor:
    """The real and the fake kernel both allocate here, so that they agree on strides."""
    return new_result(x, op.result_shape(x.shape), is_channels_last(x))


def _fake_backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    _, weight, bias, _, shape, channels_last, param_grads, *_ = arguments
    parameters = [p for p in (weight, bias) if param_grads and p is not None]
    return [new_result(dy, shape, channels_last), *(p.new_empty(p.shape) for p in parameters)]


def _read_by_backward(op: Op, tensors: Tensors) -> Tensors:
    """x, the weight and the bias, with None for each that need not be kept.

    Running statistics are never kept, since they may move. The extra results hold copies.
    """
    kept = tensors if op.backward_reads_inputs else ()
    return (*kept, None, None, None)[:DIFFERENTIABLE]


def _define(name: str, arguments: str, kernel: Any) -> Any:
    threaded, schema = on_pytorchs_threads()(kernel), f"({arguments}) -> Tensor[]"
    return torch.library.custom_op(
        f"primnorm::{name}", threaded, mutates_args=(), device_types="cpu", schema=schema
    )


def _refuse_second_derivative(ctx: Any, upstream: Gradients) -> None:
    raise NotImplementedError("this call has no second derivatives; use torch.nn.functional")


def _refuse_transforms() -> None:
    """PyTorch would silently drop a tangent."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "primnorm.torch supports neither forward-mode differentiation nor the transforms"
            " of torch.func; use torch.nn.functional"
        )
