"""Post-ops: steps that a function applies to its unrounded result ``t`` before storing it.

Pass one step, or a sequence of up to 32, as ``post_ops=``, or run them alone with `primnorm.apply`.
A step that needs no arguments may be given by its name, and `custom` makes one from your formula.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from primnorm._args.coerce import as_float, brief
from primnorm._fusion.custom_tracing import is_python_number, traced_step
from primnorm._fusion.formulas import WEAK
from primnorm._fusion.steps import BY_NAME, Step

__all__ = [
    "Step",
    "abs",
    "add",
    "clip",
    "custom",
    "div",
    "elu",
    "eq",
    "exp",
    "ge",
    "gelu",
    "gt",
    "hardsigmoid",
    "hardswish",
    "le",
    "linear",
    "log",
    "lt",
    "maximum",
    "minimum",
    "mish",
    "mul",
    "ne",
    "pow",
    "relu",
    "round",
    "sigmoid",
    "silu",
    "softplus",
    "sqrt",
    "square",
    "sub",
    "tanh",
    "where",
]


def _refuse_data(name: str, value: Any) -> None:
    if isinstance(value, list) or getattr(value, "ndim", None):
        raise TypeError(
            f"{name} cannot be {brief(value)}: the functions of primnorm.post take no data,"
            " but make a step to pass as post_ops="
        )


def _number(value: Any, name: str, infinite: bool = False) -> float:
    try:
        return as_float(value, name, infinite)
    except TypeError:
        _refuse_data(name, value)
        raise


def _unrounded(value: Any, name: str, infinite: bool = False) -> float:
    """A 64-bit integer stays one if float64 would round it."""
    number = _number(value, name, infinite)
    is_long = isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64
    return int(value) if is_long and int(value) != number else number


def _numbers(**arguments: Any) -> dict[str, float]:
    return {name: _number(value, name) for name, value in arguments.items()}


@functools.cache
def _taking(name: str, *keys: str, formula: str | None = None) -> Step:
    """A step that is yet to get these operands."""
    return Step(name, dict.fromkeys(keys), formula, operands=(None,) * len(keys))


def _comparison(name: str, v: Any) -> Step:
    return _taking(name, "v", formula=f"{name} {WEAK}" if is_python_number(v) else None)._with((v,))


def relu(negative_slope: float = 0) -> Step:
    """``t`` where it is positive, else ``negative_slope * t``.

    Parameters
    ----------
    negative_slope : float, default 0

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.relu(0.5)).round(3)
    array([-0.5,  2. ])
    """
    slope = _numbers(negative_slope=negative_slope)
    return Step("relu", slope, "leaky_relu") if negative_slope else Step("relu", {})


def elu(alpha: float = 1) -> Step:
    """``t`` where it is positive, else ``alpha * (exp(t) - 1)``.

    Parameters
    ----------
    alpha : float, default 1

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.elu()).round(3)
    array([-0.632,  2.   ])
    """
    return Step("elu", _numbers(alpha=alpha))


def gelu(approximate: str = "none") -> Step:
    """``t * Φ(t)``, with the normal distribution's Φ.

    Parameters
    ----------
    approximate : {"none", "tanh"}, default "none"
        With "tanh", the approximation that GPT-2 uses.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.gelu()).round(3)
    array([-0.159,  1.954])
    """
    _refuse_data("approximate", approximate)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh'; got {brief(approximate)}")
    formula = "gelu" if approximate == "none" else "gelu_tanh"
    return Step("gelu", {"approximate": approximate}, formula, ())


def softplus(beta: float = 1) -> Step:
    """``log(1 + exp(beta * t)) / beta``, and ``t`` where ``beta * t > 20``.

    Parameters
    ----------
    beta : float, default 1
        Not 0.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.softplus()).round(3)
    array([0.313, 2.127])
    """
    arguments = _numbers(beta=beta)
    if arguments["beta"] == 0:
        raise ValueError("beta cannot be 0")
    return Step("softplus", arguments)


def mish() -> Step:
    """``t * tanh(softplus(t))``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.mish()).round(3)
    array([-0.303,  1.944])
    """
    return Step("mish", {})


def sigmoid() -> Step:
    """``1 / (1 + exp(-t))``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.sigmoid()).round(3)
    array([0.269, 0.881])
    """
    return Step("sigmoid", {})


def tanh() -> Step:
    """The hyperbolic tangent of ``t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.tanh()).round(3)
    array([-0.762,  0.964])
    """
    return Step("tanh", {})


def exp() -> Step:
    """e to the power of ``t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.exp()).round(3)
    array([0.368, 7.389])
    """
    return Step("exp", {})


def log() -> Step:
    """The natural logarithm of ``t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.log()).round(3)
    array([  nan, 0.693])
    """
    return Step("log", {})


def sqrt() -> Step:
    """The square root of ``t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.sqrt()).round(3)
    array([  nan, 1.414])
    """
    return Step("sqrt", {})


def abs() -> Step:
    """The magnitude of ``t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.abs()).round(3)
    array([1., 2.])
    """
    return Step("abs", {})


def square() -> Step:
    """``t * t``.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.square()).round(3)
    array([1., 4.])
    """
    return Step("square", {})


def round() -> Step:
    """The integer nearest to ``t``, ties to even.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.round()).round(3)
    array([-1.,  2.])
    """
    return Step("round", {})


def silu(alpha: float = 1) -> Step:
    """``t * sigmoid(alpha * t)``.

    Parameters
    ----------
    alpha : float, default 1

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.silu()).round(3)
    array([-0.269,  1.762])
    """
    return Step("silu", _numbers(alpha=alpha))


def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> Step:
    """``clip(alpha * t + beta, 0, 1)``.

    Parameters
    ----------
    alpha : float, default 1/6
    beta : float, default 0.5

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.hardsigmoid()).round(3)
    array([0.333, 0.833])
    """
    return Step("hardsigmoid", _numbers(alpha=alpha, beta=beta))


def hardswish(alpha: float = 1 / 6, beta: float = 0.5) -> Step:
    """``t * clip(alpha * t + beta, 0, 1)``.

    Parameters
    ----------
    alpha : float, default 1/6
    beta : float, default 0.5

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.hardswish()).round(3)
    array([-0.333,  1.667])
    """
    return Step("hardswish", _numbers(alpha=alpha, beta=beta))


def linear(alpha: float, beta: float) -> Step:
    """``alpha * t + beta``.

    Parameters
    ----------
    alpha, beta : float

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.linear(2, 1)).round(3)
    array([-1.,  5.])
    """
    return Step("linear", {"alpha": _unrounded(alpha, "alpha"), "beta": _unrounded(beta, "beta")})


def clip(lo: float | None, hi: float | None) -> Step:
    """``t``, held between two bounds.

    Parameters
    ----------
    lo, hi : float or None
        None leaves that side open.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.clip(0, 3)).round(3)
    array([0., 2.])
    """
    low = -math.inf if lo is None else _unrounded(lo, "lo", infinite=True)
    high = math.inf if hi is None else _unrounded(hi, "hi", infinite=True)
    return Step("clip", {"lo": low, "hi": high})


def pow(exponent: float, alpha: float = 1) -> Step:
    """``alpha * t ** exponent``.

    Parameters
    ----------
    exponent : float
    alpha : float, default 1

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.pow(2)).round(3)
    array([1., 4.])
    """
    arguments = _numbers(exponent=exponent, alpha=alpha)
    exponent, alpha = arguments.values()
    if exponent in (0, 0.5, 2, 3):
        return Step("pow", arguments, f"pow_{exponent + 0:g}", (alpha,))
    of_minus_one = math.nan if exponent % 1 else -1.0 if exponent % 2 else 1.0
    return Step("pow", arguments, "pow", (alpha, exponent, of_minus_one))


def add(v: ArrayLike) -> Step:
    """``t + v``.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.add(2)).round(3)
    array([1., 4.])
    """
    return _taking("add", "v")._with((v,))


def sub(v: ArrayLike) -> Step:
    """``t - v``.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.sub(2)).round(3)
    array([-3.,  0.])
    """
    return _taking("sub", "v")._with((v,))


def mul(v: ArrayLike) -> Step:
    """``t * v``.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.mul(2)).round(3)
    array([-2.,  4.])
    """
    return _taking("mul", "v")._with((v,))


def div(v: ArrayLike) -> Step:
    """``t / v``.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.div(2)).round(3)
    array([-0.5,  1. ])
    """
    return _taking("div", "v")._with((v,))


def maximum(v: ArrayLike) -> Step:
    """The larger of ``t`` and ``v``, or NaN if either is.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.maximum(2)).round(3)
    array([2., 2.])
    """
    return _taking("maximum", "v")._with((v,))


def minimum(v: ArrayLike) -> Step:
    """The smaller of ``t`` and ``v``, or NaN if either is.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.minimum(2)).round(3)
    array([-1.,  2.])
    """
    return _taking("minimum", "v")._with((v,))


def ge(v: ArrayLike) -> Step:
    """1 where ``t >= v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.ge(2)).round(3)
    array([0., 1.])
    """
    return _comparison("ge", v)


def gt(v: ArrayLike) -> Step:
    """1 where ``t > v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.gt(2)).round(3)
    array([0., 0.])
    """
    return _comparison("gt", v)


def le(v: ArrayLike) -> Step:
    """1 where ``t <= v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.le(2)).round(3)
    array([1., 1.])
    """
    return _comparison("le", v)


def lt(v: ArrayLike) -> Step:
    """1 where ``t < v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.lt(2)).round(3)
    array([1., 0.])
    """
    return _comparison("lt", v)


def eq(v: ArrayLike) -> Step:
    """1 where ``t == v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.eq(2)).round(3)
    array([0., 1.])
    """
    return _comparison("eq", v)


def ne(v: ArrayLike) -> Step:
    """1 where ``t != v``, else 0.

    Parameters
    ----------
    v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.ne(2)).round(3)
    array([1., 0.])
    """
    return _comparison("ne", v)


def where(cond: ArrayLike, v: ArrayLike) -> Step:
    """``t`` where ``cond``, else ``v``.

    Parameters
    ----------
    cond, v : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.where([1, 0], 7)).round(3)
    array([-1.,  7.])
    """
    return _taking("where", "cond", "v")._with((cond, v))


def custom(function: Callable[..., Any], *operands: ArrayLike) -> Step:
    """``function(t, *operands)``, element by element: vectorised, fused and differentiated.

    Parameters
    ----------
    function : callable
        It is traced now, and may use numbers, arrays that it captures, and the elementwise
        operations that `fuse` takes, with NumPy's types. Anything else raises `TypeError`.
    *operands : array_like
        Held by reference, and broadcast against the result.

    Examples
    --------
    >>> pn.apply([-1.0, 2.0], pn.post.custom(lambda t, v: np.where(t > 0, t * v, 0), [5, 10]))
    array([ 0., 20.])
    """
    return traced_step(function, operands)


def _needs_no_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return all(parameter.default is not parameter.empty for parameter in parameters)


BY_NAME.update(
    {name: globals()[name]() for name in __all__ if _needs_no_arguments(globals()[name])}
)
