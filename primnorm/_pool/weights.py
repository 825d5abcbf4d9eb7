"""The weights of a filter, from its arguments."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primnorm._args.coerce import Array, as_float, as_real, brief
from primnorm._family.geometry import LARGEST_PADDING

Weights = Array | list[Array]  # for all axes, or for each

_MOST_WEIGHTS = 2 * LARGEST_PADDING + 1
_ALONE = np.ones(1)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or bool(getattr(value, "ndim", 0))


def given_weights(weights: Any) -> Weights:
    if not _is_sequence(weights):
        raise TypeError(
            f"weights must have a 1-D array or None for each axis; got {brief(weights)}"
        )
    if getattr(weights, "ndim", 1) > 1:  # which its caller may take for a 2-D kernel
        raise ValueError(
            "weights must be a list of 1-D arrays, one for each axis, and not a kernel of shape"
            f" {weights.shape}"
        )
    if not any(each is None or _is_sequence(each) for each in weights):
        return _checked(weights)
    return [_ALONE if each is None else _checked(each) for each in weights]


def _checked(weights: Any) -> Array:
    array = as_real(weights, "weights").astype(np.float64)
    if array.ndim != 1 or not 1 <= array.size <= _MOST_WEIGHTS:
        raise ValueError(
            f"the weights of an axis must be a 1-D array of 1 to {_MOST_WEIGHTS} numbers;"
            f" got shape {array.shape}"
        )
    return array


def gaussian_weights(sigma: Any, truncate: Any) -> Weights:
    if not 0 <= (truncate := as_float(truncate, "truncate")) < math.inf:
        raise ValueError(f"truncate must be finite and not negative; got {truncate}")
    if _is_sequence(sigma):
        return [_bell(each, truncate) for each in sigma]
    return _bell(sigma, truncate)


def _bell(given: Any, truncate: float) -> Array:
    if given is None:
        raise TypeError("sigma must be a number, which is 0 to leave an axis alone; got None")
    sigma = as_float(given, "sigma")
    if not 0 <= sigma * max(truncate, 1e-300) <= LARGEST_PADDING or sigma < 0:
        raise ValueError(
            f"sigma must be 0 or more, and sigma * truncate at most {LARGEST_PADDING}; got {sigma}"
        )
    if not (radius := int(truncate * sigma + 0.5)):
        return _ALONE
    with np.errstate(under="ignore", over="ignore"):
        bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        return bell / bell.sum()  # type: ignore[no-any-return]
