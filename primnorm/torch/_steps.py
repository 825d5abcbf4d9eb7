"""Unary post-ops as text, which an operator's schema can carry, and ``primnorm::apply``."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import primnorm as pn
from primnorm._fusion.arguments import PostOps, as_steps
from primnorm._fusion.steps import Step
from primnorm.torch._operators import define
from primnorm.torch._tensors import shared


def encoded(post_ops: PostOps) -> str:
    """A line for each step: its formula and constants. `torch.compile` must be able to trace it."""
    lines = []
    for step in as_steps(post_ops):
        if (kind := step._kind).operands:
            raise ValueError(
                f"post_ops has {kind.name}, with an operand; only unary steps fit here"
            )
        lines.append(_line(kind.formula, *kind.constants))
    return "\n".join(lines)


@torch.compiler.assume_constant_result
def _line(formula: str, *constants: float) -> str:
    return json.dumps([formula, constants])


@functools.lru_cache(maxsize=256)
def decoded(text: str) -> tuple[Step, ...]:
    steps = map(json.loads, text.splitlines())
    return tuple(Step(formula, {}, formula, tuple(constants)) for formula, constants in steps)


def _apply(x: Tensor, post_ops: str) -> list[Tensor]:
    y = torch.empty_like(x)
    pn.apply(shared(x), decoded(post_ops), out=shared(y))
    return [y]


def _apply_backward(dy: Tensor, x: Tensor, post_ops: str) -> list[Tensor]:
    dx = torch.empty_like(x)
    pn.apply_backward(shared(dy), shared(x), decoded(post_ops), out=shared(dx))
    return [dx]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.post_ops = inputs[1]


def _derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(apply_backward(dy, *ctx.saved_tensors, ctx.post_ops))


apply = define(_apply, lambda x, _: [torch.empty_like(x)], _save, _derivative)
apply_backward = define(_apply_backward, lambda dy, x, _: [torch.empty_like(x)])


def activated(y: Tensor, post_ops: str) -> Tensor:
    """For where the steps cannot be fused."""
    return apply(y, post_ops)[0] if post_ops else y
