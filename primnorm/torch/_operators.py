"""Registers kernels with `torch.library`, and calls them the shortest way that is right.

The dispatcher costs more than a small kernel does. So a plain eager call goes straight to the
kernel, and the registered operator serves whatever has to see it: compilers, tracers, modes and
tensor subclasses. Both ways share the kernel and the derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Kernel = Callable[..., list[Tensor]]
Save = Callable[[Any, tuple[Any, ...], Sequence[Tensor]], None]
Derivative = Callable[[Any, Tensor], tuple[Tensor | None, ...]]

_PLAIN = Tensor, torch.nn.Parameter


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    pass


def _refuse_second_derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    raise NotImplementedError("primnorm.torch has no second derivatives; use torch.nn.functional")


def _is_watched(tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN:
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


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

    A kernel takes its tensors first. `derivative` maps the gradient of its first result to those
    of its leading arguments; the other results are constants. A backward kernel has none.
    """
    name = kernel.__name__.lstrip("_")
    operator = torch.library.custom_op(
        f"primnorm::{name}", kernel, mutates_args=(), device_types="cpu"
    )
    registered = getattr(torch.ops.primnorm, name).default
    tensor_count = sum("Tensor" in str(each.type) for each in registered._schema.arguments)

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

    def eager_forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        setup_context(ctx, inputs, output := kernel(*inputs))
        return tuple(output)

    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=setup_context)
    methods = {
        "forward": staticmethod(eager_forward),
        "backward": staticmethod(lambda ctx, *grads: backward(ctx, grads)),
    }
    eager: Any = type(
        f"Primnorm{name.title().replace('_', '')}", (torch.autograd.Function,), methods
    )

    def call(*inputs: Any) -> Sequence[Tensor]:
        # Left to PyTorch, a tangent would be dropped without a word.
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "primnorm.torch supports neither forward-mode differentiation nor the transforms"
                " of torch.func; use torch.nn.functional"
            )
        tensors = inputs[:tensor_count]
        if _is_watched(tensors):
            return registered(*inputs)
        return eager.apply(*inputs) if needs_grad(*tensors) else kernel(*inputs)

    return call
