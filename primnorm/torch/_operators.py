"""Registers kernels with `torch.library`.

These operators serve the functions wherever `_eager` does not: under compilers, tracers and modes,
for tensor subclasses, and for arguments that PyTorch itself refuses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from primnorm.torch._threads import on_pytorchs_threads

Kernel = Callable[..., list[Tensor]]
Save = Callable[[Any, tuple[Any, ...], Sequence[Tensor]], None]
Derivative = Callable[[Any, Tensor], tuple[Tensor | None, ...]]


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    pass


def _refuse_second_derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    raise NotImplementedError("this call has no second derivatives; use torch.nn.functional")


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def define(
    kernel: Kernel, fake: Kernel, save: Save = _save_nothing, derivative: Derivative | None = None
) -> Callable[..., Sequence[Tensor]]:
    """Make ``torch.ops.primnorm.<the kernel's name>``, and return the function to call it by.

    `derivative` maps the gradient of its first result to those
    of its leading arguments; the other results are constants. A backward kernel has none.
    """
    name = kernel.__name__.lstrip("_")
    threaded = on_pytorchs_threads()(kernel)
    operator = torch.library.custom_op(
        f"primnorm::{name}",
        threaded,
        mutates_args=(),
        device_types="cpu",
        schema=torch.library.infer_schema(kernel, mutates_args=()),
    )
    registered = getattr(torch.ops.primnorm, name).default

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        if derivative:
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)  # or zeros are made for every constant result
        ctx.arguments = len(inputs)
        save(ctx, inputs, output)

    def backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        dy = grads[0]
        leading = () if dy is None else (derivative or _refuse_second_derivative)(ctx, dy)
        return *leading, *[None] * (ctx.arguments - len(leading))

    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=setup_context)

    def call(*inputs: Any) -> Sequence[Tensor]:
        # Left to PyTorch, a tangent would be dropped without a word.
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "primnorm.torch supports neither forward-mode differentiation nor the transforms"
                " of torch.func; use torch.nn.functional"
            )
        return registered(*inputs)  # type: ignore[no-any-return]

    return call
