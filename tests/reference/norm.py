"""The five norms as one formula over different sets of elements.

Batch, group and instance norm take logical (N, C, spatial...) arrays. Beside each result comes
its size: the magnitude that the promised accuracy is a fraction of.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.reference.narrowing import widen

KINDS = ("layer", "rms", "batch", "group", "instance")


class Forward(NamedTuple):
    y: np.ndarray
    size: np.ndarray
    mean: np.ndarray | None
    var: np.ndarray


class Gradients(NamedTuple):
    dx: np.ndarray
    dweight: np.ndarray
    dbias: np.ndarray


class Norm:
    """One kind of norm for one shape, seen as an array `view` with some axes `reduced`."""

    def __init__(self, kind, shape, axis=-1, groups=None):
        self.shape, self.centred = tuple(shape), kind != "rms"
        if kind in ("layer", "rms"):
            self.view = self.shape
            self.reduced = tuple(sorted(int(a) % len(shape) for a in np.atleast_1d(axis)))
            self.parameter_axes = self.reduced
            self.parameter_shape = tuple(shape[a] for a in self.reduced)
        else:
            batch, channels, *spatial = shape
            groups = groups if kind == "group" else channels
            self.view = (batch, groups, channels // groups, math.prod(spatial))
            self.reduced = (0, 2, 3) if kind == "batch" else (2, 3)
            self.parameter_axes = (1, 2)
            self.parameter_shape = (channels,)
        self.stats_shape = tuple(n for a, n in enumerate(self.view) if a not in self.reduced)
        self.count = math.prod(self.view[a] for a in self.reduced)

    def _mean(self, values):
        return values.mean(self.reduced, keepdims=True)

    def _statistic(self, values):
        return np.expand_dims(widen(values).reshape(self.stats_shape), self.reduced)

    def _parameter(self, values, default):
        shape = [n if a in self.parameter_axes else 1 for a, n in enumerate(self.view)]
        return default if values is None else widen(values).reshape(shape)

    def _standardize(self, x, eps, mean, var):
        """x̂, 1/sqrt(var + eps), mean and var, all broadcasting against the view."""
        x = widen(x).reshape(self.view)
        if not self.centred:
            deviation = x
        elif var is not None:
            mean = self._statistic(mean)
            deviation = x - mean
        else:
            # Shifting by an element is exact when the mean dwarfs the spread.
            pivot = x[tuple(slice(1 if a in self.reduced else None) for a in range(x.ndim))]
            offset = self._mean(x - pivot)
            deviation, mean = x - pivot - offset, pivot + offset
        var = self._mean(deviation**2) if var is None else self._statistic(var)
        rstd = 1 / np.sqrt(var + eps)
        return deviation * rstd, rstd, mean, var

    @np.errstate(all="ignore")
    def forward(self, x, weight=None, bias=None, eps=1e-5, mean=None, var=None):
        normalized, _, mean, var = self._standardize(x, eps, mean, var)
        weight, bias = self._parameter(weight, 1), self._parameter(bias, 0)
        return Forward(
            (normalized * weight + bias).reshape(self.shape),
            (np.abs(weight) * (1 + np.abs(normalized)) + np.abs(bias)).reshape(self.shape),
            mean.reshape(self.stats_shape) if self.centred else None,
            var.reshape(self.stats_shape),
        )

    @np.errstate(all="ignore")
    def backward(self, dy, x, weight=None, eps=1e-5, mean=None, var=None, dy_size=None):
        """The gradients, and the size of the terms that each sums. Given statistics are fixed.

        As in the forward bound, the size of x̂ is 1 + |x̂|.
        """
        normalized, rstd, _, _ = self._standardize(x, eps, mean, var)
        weight, fixed = self._parameter(weight, 1), var is not None
        shared = tuple(a for a in range(len(self.view)) if a not in self.parameter_axes)

        def gradients(dy, weight, normalized, sign):
            dy = widen(dy).reshape(self.view)
            u = dy * weight
            through_stats = self.centred * self._mean(u) + normalized * self._mean(u * normalized)
            return Gradients(
                (rstd * (u if fixed else u + sign * through_stats)).reshape(self.shape),
                (dy * normalized).sum(shared).reshape(self.parameter_shape),
                dy.sum(shared).reshape(self.parameter_shape),
            )

        dy_size = np.abs(widen(dy)) if dy_size is None else dy_size
        sizes = gradients(dy_size, np.abs(weight), 1 + np.abs(normalized), +1)
        return gradients(dy, weight, normalized, -1), sizes
