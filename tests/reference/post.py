"""Post-op chains. A step is a tuple: its name in `primnorm.post`, then its arguments."""

import math

import numpy as np

from tests.reference.narrowing import widen

STEP_TOLERANCE = 4e-6

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(t):
    return 1 / (1 + np.exp(-t))


def _softplus(t, beta=1):
    return np.logaddexp(0, beta * t) / beta


def _hardsigmoid(t, alpha=1 / 6, beta=0.5):
    return np.clip(alpha * t + beta, 0, 1)


def _hardsigmoid_slope(t, alpha=1 / 6, beta=0.5):
    return alpha * ((alpha * t + beta > 0) & (alpha * t + beta < 1))


def _gelu_gate(t, approximate="none"):
    """The factor that GELU multiplies `t` by, and its derivative."""
    if approximate == "none":
        return _erfc(-t / math.sqrt(2)) / 2, np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    gain = 2 * math.sqrt(2 / math.pi)
    gate = _sigmoid(gain * (t + 0.044715 * t**3))
    return gate, gate * (1 - gate) * gain * (1 + 3 * 0.044715 * t * t)


def _gelu_slope(t, approximate="none"):
    gate, gate_slope = _gelu_gate(t, approximate)
    return gate + t * gate_slope


def _mish_slope(t):
    gate = np.tanh(_softplus(t))
    return gate + t * (1 - gate * gate) * _sigmoid(t)


FORMULAS = {
    "relu": lambda t, slope=0: np.where(t < 0, slope * t if slope else 0, t),
    "elu": lambda t, alpha=1: np.where(t > 0, t, alpha * np.expm1(t)),
    "gelu": lambda t, approximate="none": t * _gelu_gate(t, approximate)[0],
    "softplus": _softplus,
    "mish": lambda t: t * np.tanh(_softplus(t)),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "square": np.square,
    "round": np.rint,
    "silu": lambda t, alpha=1: t * _sigmoid(alpha * t),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda t, *shape: t * _hardsigmoid(t, *shape),
    "linear": lambda t, alpha, beta: alpha * t + beta,
    "clip": np.clip,
    "pow": lambda t, exponent, alpha=1: alpha * t**exponent,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": lambda t, cond, v: np.where(cond, t, v),
}

# Derivatives with respect to t. At a kink they are PyTorch's.
SLOPES = {
    "relu": lambda t, slope=0: np.where(t > 0, 1, slope),
    "elu": lambda t, alpha=1: np.where(t > 0, 1, alpha * np.exp(t)),
    "gelu": _gelu_slope,
    "softplus": lambda t, beta=1: _sigmoid(beta * t),
    "mish": _mish_slope,
    "sigmoid": lambda t: _sigmoid(t) * _sigmoid(-t),
    "tanh": lambda t: 1 - np.tanh(t) ** 2,
    "exp": np.exp,
    "log": lambda t: 1 / t,
    "sqrt": lambda t: 0.5 / np.sqrt(t),
    "abs": np.sign,
    "square": lambda t: 2 * t,
    "round": np.zeros_like,
    "silu": lambda t, alpha=1: _sigmoid(alpha * t) * (1 + alpha * t * _sigmoid(-alpha * t)),
    "hardsigmoid": _hardsigmoid_slope,
    "hardswish": lambda t, *shape: _hardsigmoid(t, *shape) + t * _hardsigmoid_slope(t, *shape),
    "linear": lambda t, alpha, beta: alpha,
    "clip": lambda t, lo, hi: (t >= lo) & (t <= hi),
    "pow": lambda t, exponent, alpha=1: alpha * exponent * t ** (exponent - 1),
    "add": lambda t, v: 1,
    "sub": lambda t, v: 1,
    "mul": lambda t, v: v,
}

OPERAND_SLOPES = {"add": lambda t: 1, "sub": lambda t: -1, "mul": lambda t: t}


@np.errstate(all="ignore")
def _evaluate(table, step, t):
    name, *arguments = step
    return widen(table[name](t, *(widen(a) if isinstance(a, np.ndarray) else a for a in arguments)))


@np.errstate(all="ignore")
def apply(steps, t, error=0):
    """The chain's result, and how far off it may be when `t` is within `error`."""
    t = widen(t)
    error = np.where(np.isfinite(t), error, 0)
    for step in steps:
        low, t, high = (_evaluate(FORMULAS, step, t + side * error) for side in (-1, 0, 1))
        error = np.fmax(np.abs(low - t), np.abs(high - t)) + STEP_TOLERANCE * (1 + np.abs(t))
        error = np.where(np.isfinite(t), error, 0)
    return t, error


@np.errstate(all="ignore")
def backward(steps, t, dy):
    """The gradient of `t`, its size for error bounds, and (gradient, size) for each operand.

    A slope counts as at least 1 in a size: like a step's value, it is not promised to be
    relatively accurate near 0.
    """
    inputs = [widen(t)]
    for step in steps[:-1]:
        inputs.append(_evaluate(FORMULAS, step, inputs[-1]))
    gradient, size, operands = widen(dy), np.abs(widen(dy)), []
    for step, value in reversed(list(zip(steps, inputs, strict=False))):
        if step[0] in OPERAND_SLOPES:
            slope = OPERAND_SLOPES[step[0]](value)
            operands.insert(0, (gradient * slope, size * np.maximum(1, np.abs(slope))))
        slope = _evaluate(SLOPES, step, value)
        gradient, size = gradient * slope, size * np.maximum(1, np.abs(slope))
    return gradient, size, operands


def summed_to(terms, shape):
    """Over the axes along which an operand of this shape is broadcast."""
    terms = np.asarray(terms).sum(tuple(range(np.ndim(terms) - len(shape))))
    return terms.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
