"""Unary post-ops as text, which an operator's schema can carry, and as an op of their own."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.operation import Call
from primnorm._call.public import described
from primnorm._fusion.arguments import PostOps, as_steps
from primnorm._fusion.steps import Step
from primnorm.torch._op import Op, cached
from primnorm.torch._operators import Operator


def encoded(post_ops: PostOps) -> str:
    """A line for each step: its formula and constants. `torch.compile` must be able to trace it."""
    lines = []
    for step in as_steps(post_ops):
        if (kind := step._kind).operands:
            raise ValueError(
                f"post_ops has {kind.name}, with an operand; only unary steps fit here"
            )
        lines.append(_line(kind.formula, *step._constants))
    return "\n".join(lines)


@torch.compiler.assume_constant_result
def _line(formula: str, *constants: float) -> str:
    return json.dumps([formula, constants])


@functools.lru_cache(maxsize=256)
def decoded(text: str) -> tuple[Step, ...]:
    steps = map(json.loads, text.splitlines())
    return tuple(Step(formula, {}, formula, tuple(constants)) for formula, constants in steps)


class ApplyOp(Op):
    def __init__(self, post_ops: str) -> None:
        super().__init__()
        self.steps = decoded(post_ops)

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        return described(pn.apply, arrays[0], self.steps, out=y)

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        return described(pn.apply_backward, dy, saved[0], self.steps, out=grads[0])


_APPLY = Operator("post_ops", cached(ApplyOp), ["x"], "str post_ops")


def activated(y: Tensor, post_ops: str) -> Tensor:
    """For where the steps cannot be fused."""
    return _APPLY((y,), post_ops)[0] if post_ops else y
