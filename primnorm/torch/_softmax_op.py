"""Softmax as an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm._call.operation import Call
from primnorm._call.public import described
from primnorm._fusion.arguments import NO_FUSION
from primnorm._softmax import operations as softmax_operations
from primnorm.torch._op import Gradients, Op, Tensors, cached


class SoftmaxOp(Op):
    saves_inputs, saves_result = False, True

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def reference(self, *tensors: Any) -> Tensor:
        return torch.softmax(tensors[0], self.dim)

    def forward(self, is_recorded: bool, y: Array, *arrays: Any) -> Call:
        _, arrays = described(pn.softmax, *arrays, out=y)
        # Unlike `pn.softmax`, it gives NaN for a row of -inf.
        return softmax_operations.forward(False, self.dim, 1.0, None, NO_FUSION, True), arrays

    def backward(self, dy: Array, saved: Sequence[Any], extra: Any, grads: Sequence[Any]) -> Call:
        return described(pn.softmax_backward, dy, saved[0], self.dim, out=grads[0])

    def reference_backward(self, dy: Tensor, saved: Tensors, needs: Sequence[bool]) -> Gradients:
        return [torch._softmax_backward_data(dy, saved[0], self.dim, dy.dtype)]


softmax_op = cached(SoftmaxOp)
