"""Recognises other libraries' RMS norm layers by what they compute."""

from __future__ import annotations

import copy
import inspect
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from primnorm.torch import _norm_ops as ops
from primnorm.torch._eager import run
from primnorm.torch._failures import warn_of_failure
from primnorm.torch._op import Unsupported
from primnorm.torch._runners import weight_of

# The operators of the formula, however it is spelled. Any other might change some value that no
# sample has, as a clamp would; or the layer might look at a value, and branch on it.
_FORMULA = frozenset(
    {"pow", "mul", "div", "add", "mean", "sum", "sqrt", "rsqrt", "reciprocal", "linalg_vector_norm"}
    | {"_to_copy", "view", "_unsafe_view", "unsqueeze", "expand", "clone", "alias", "detach"}
    | {"add_", "mul_", "div_", "_fused_rms_norm"}
)


class ForeignRMSNorm(NamedTuple):
    """The runner of a layer that computes ``x / sqrt(mean(x²) + eps) * (offset + weight)``.

    Pickles of converted models name this class.
    """

    eps_name: str
    offset: float

    def __call__(self, layer: Any, x: Tensor, /) -> Tensor:
        weight = weight_of(layer)
        if weight.dtype != x.dtype:  # classes differ in what they give then
            raise Unsupported
        op = ops.foreign_rms_norm(weight.shape, getattr(layer, self.eps_name))
        return run(op, (x, self._scale(weight), None), True)[0]

    def _scale(self, weight: Tensor) -> Tensor:
        if not self.offset:
            return weight
        return (weight if weight.itemsize > 2 else weight.float()) + self.offset


class _OnlyTheFormula(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _FORMULA:
            raise Unsupported
        return func(*args, **(kwargs or {}))


def _can_intercept_operators() -> bool:
    """If not, it warns: every trial would fail, as if no layer were an RMS norm."""
    try:
        with torch.device("cpu"):
            sample = torch.ones(1)
        with _OnlyTheFormula():
            sample * sample
    except Exception as error:
        warn_of_failure("cannot recognise other libraries' RMS norms", error)
        return False
    return True


def recognised(layer: nn.Module) -> ForeignRMSNorm | None:
    """A candidate has one vector of weights and an epsilon. It is tried on a copy."""
    weight = layer._parameters.get("weight")
    others = [each for name, each in layer._parameters.items() if name != "weight"]
    has_more = layer._modules or layer._buffers or any(each is not None for each in others)
    if weight is None or has_more or weight.dim() != 1 or weight.shape[0] < 2:
        return None
    names = [n for n, value in vars(layer).items() if "eps" in n.lower() and type(value) is float]
    if len(inspect.signature(type(layer).forward).parameters) < 2:
        return None
    if not names or not _can_intercept_operators():
        return None
    candidates = itertools.starmap(ForeignRMSNorm, itertools.product(names, (0.0, 1.0)))
    return next((each for each in candidates if _computes(layer, each)), None)


def _computes(layer: nn.Module, formula: ForeignRMSNorm) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                return all(_agrees(layer, formula, *sample) for sample in _SAMPLES)
        except Exception:  # whatever the layer raises, it is not that formula
            return False


# Leading sizes, the size of the values, eps, the dtype, and the mode.
_SAMPLES = (
    ((2, 3), 1.0, 1e-6, torch.float32, True),
    ((), 1e-3, 1e-5, torch.float32, False),
    ((3, 2, 4), 1e4, 1e8, torch.float32, False),
    ((2,), 1.0, 1e-6, torch.bfloat16, True),
    ((2,), 1.0, 1e-6, torch.float16, False),
    ((2,), 1.0, 1e-6, torch.float64, False),
)


def _agrees(
    layer: nn.Module,
    formula: ForeignRMSNorm,
    leading: tuple[int, ...],
    size: float,
    eps: float,
    dtype: torch.dtype,
    training: bool,
) -> bool:
    """In values, gradients, dtype and strides, and in changing nothing."""
    generator, shape = torch.Generator().manual_seed(0), (*leading, len(weight_of(layer)))
    x, dy = (torch.randn(2, *shape, generator=generator) + 0.5).to(dtype) * size
    if len(leading) > 2:
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    weight = torch.randn(shape[-1], generator=generator).to(dtype)
    inputs, original = (x.clone().requires_grad_(), weight.requires_grad_()), x

    twin = object.__new__(type(layer))
    state = vars(layer) | {"training": training, formula.eps_name: eps}
    state = {n: copy.copy(v) if type(v) in (list, dict, set) else v for n, v in state.items()}
    vars(twin).update(state, _parameters=layer._parameters | {"weight": weight})
    before = dict(vars(twin))
    with _OnlyTheFormula():
        got = type(layer).forward(twin, inputs[0])
    is_unchanged = vars(twin).keys() == before.keys() and torch.equal(inputs[0], original)
    if not (is_unchanged and all(vars(twin)[name] is value for name, value in before.items())):
        return False

    op = ops.foreign_rms_norm(weight.shape, eps)
    expected = op.reference(inputs[0], formula._scale(weight), None)
    if (got.dtype, got.shape, got.stride()) != (expected.dtype, expected.shape, expected.stride()):
        return False
    tolerance = 2e-5 if dtype.itemsize > 2 else 5e-2
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, dy)) for y in (expected, got))
    return all(
        (a - b).abs().max() <= tolerance * a.abs().max() for a, b in zip(ours, theirs, strict=True)
    )
