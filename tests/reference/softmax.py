"""Softmax and its gradient, with the bounds that are promised for them."""

import numpy as np

from tests.reference.narrowing import widen

TOLERANCE = 4e-6
SMALLEST = 1e-37  # below this, a probability's error is absolute


@np.errstate(all="ignore")
def forward(x, axis=-1, scale=1.0, mask=None, is_log=False):
    """The result, and how far off it may be."""
    logits = widen(x) * scale
    if mask is not None:
        is_bool = np.asarray(mask).dtype == bool
        logits = np.where(mask, logits, -np.inf) if is_bool else logits + widen(mask)
    top = logits.max(axis, keepdims=True, initial=-np.inf)
    is_empty = top == -np.inf
    distance = logits - np.where(is_empty, 0, top)
    logarithm = distance - np.log(np.exp(distance).sum(axis, keepdims=True) + is_empty)
    # A logit itself is a float64, which a product or a sum rounds.
    is_rounded = scale != 1 or (mask is not None and not is_bool)
    bound = TOLERANCE * (1 - distance) + is_rounded * 2.0**-51 * abs(top)
    bound = np.where(np.isfinite(distance), bound, 0)
    if is_log:
        return logarithm, bound
    y = np.exp(logarithm)
    return y, y * bound + np.where((y < SMALLEST) & (distance > -np.inf), SMALLEST, 0)


def backward(dy, y, axis=-1, scale=1.0, is_log=False):
    """dx, and the size of its terms."""
    dy, y = widen(dy), widen(y)
    weights, probabilities = (1, np.exp(y)) if is_log else (y, y)
    terms = dy * weights
    dx = terms - probabilities * terms.sum(axis, keepdims=True)
    size = abs(terms) + abs(probabilities) * abs(terms).sum(axis, keepdims=True)
    return scale * dx, abs(scale) * size
