"""The statistics of a norm, and its gradients."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from primnorm._args.coerce import (
    Array,
    as_array,
    as_flag,
    as_float,
    as_int,
    as_out,
    as_real,
    mark_written,
)
from primnorm._args.display import html_table, summary
from primnorm._args.keys import keyed
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm._simd.formats import format_of


def as_eps(value: Any) -> float:
    if (eps := as_float(value, "eps")) < 0:
        raise ValueError(f"eps must be finite and at least 0; got {eps}")
    return eps


def check_variance(var: Array, eps: float = 0.0) -> None:
    """NaN passes: it spoils only its own row or channel."""
    # `argmin` is several times quicker than any reduction on a small array.
    if var.size and not var.item(var.argmin()) >= 0 and (var.astype(np.float64) + eps < 0).any():
        least = np.nanmin(var.astype(np.float64))
        what = f"var + eps, with eps={eps}," if eps else "var"
        raise ValueError(f"{what} cannot be negative; got a var of {least}")


def _as_count(count: Any, shape: tuple[int, ...]) -> Any:
    if not np.ndim(count) and (shape or not isinstance(count, np.ndarray)):
        return as_int(count, "count")
    if (counts := as_array(count, "count")).dtype.kind not in "iu":
        raise TypeError(f"count must hold integers; got dtype {counts.dtype}")
    if counts.shape != shape:
        raise ValueError(f"count has shape {counts.shape}, but var has shape {shape}")
    return counts.astype(np.int64, copy=False)


@keyed
class Stats:
    """Means and biased variances, as the norms and `moments` return them.

    Parameters
    ----------
    mean : array_like or None
        None for RMS norm, whose `var` is the mean square.
    var : array_like
        Of the shape of `mean`. Both are kept as float64.
    count : int or array of int
        The elements behind each statistic. An array has the shape of `var`.
    fixed : bool, default False
        True if they were constants, through which no gradient flows.
    eps : float, optional
        That of the norm which returned them. Its backward pass then uses it too.

    Examples
    --------
    >>> pn.moments([1.0, 3.0]).merge(pn.moments([5.0, 7.0]))
    Stats(mean=4, var=5, count=4)
    """

    __module__ = "primnorm"
    __slots__ = "count", "eps", "fixed", "mean", "var"

    mean: Array | None
    var: Array
    count: Any  # an int, or an array of int64
    fixed: bool
    eps: float | None

    def __init__(
        self,
        mean: ArrayLike | None,
        var: ArrayLike,
        count: ArrayLike,
        fixed: bool = False,
        eps: float | None = None,
    ) -> None:
        self.eps = None if eps is None else as_eps(eps)
        self.var = as_real(var, "var").astype(np.float64, copy=False)
        self.mean = None if mean is None else as_real(mean, "mean").astype(np.float64, copy=False)
        self.count, self.fixed = _as_count(count, self.var.shape), as_flag(fixed, "fixed")
        if not self.fixed:  # a constant may lie below 0 by up to the eps that it is used with
            check_variance(self.var)
        if self.mean is not None and self.mean.shape != self.var.shape:
            raise ValueError(
                f"mean has shape {self.mean.shape}, but var has shape {self.var.shape}"
            )
        if np.any(self.count < 0):
            raise ValueError(f"count cannot be negative; got {np.min(self.count)}")

    _key_parts = property(attrgetter("mean", "var", "fixed", "eps"))  # it needs no Python frame

    @property
    def std(self) -> Array:
        """The standard deviations: the square roots of `var`, without any eps."""
        with DefaultArithmetic():
            return np.asarray(np.sqrt(self.var))

    def merge(self, other: Stats) -> Stats:
        """The statistics of both sets of data together.

        Parameters
        ----------
        other : Stats
            Of the same shape and kind. Neither may be fixed. The result keeps their `eps`, unless
            they have two different ones.

        Returns
        -------
        Stats

        Examples
        --------
        >>> pn.moments([0.0]).merge(pn.moments([2.0])).var
        array(1.)
        """
        if not isinstance(other, Stats):
            raise TypeError(f"other must be a Stats; got {type(other).__name__}")
        if self.fixed or other.fixed:
            raise ValueError("fixed statistics describe no data, so they cannot be merged")
        if self.var.shape != other.var.shape or (self.mean is None) != (other.mean is None):
            raise ValueError(f"other must be of the same shape and kind as {self!r}; got {other!r}")
        count = self.count + other.count
        if isinstance(count, np.generic):  # which the sum of arrays without axes is
            count = np.asarray(count)

        def unless_one_is_empty(merged: Any, own: Any, others: Any) -> Array:
            return np.where(self.count == 0, others, np.where(other.count == 0, own, merged))

        with DefaultArithmetic():
            mine, theirs = (np.float64(each.count) / np.float64(count) for each in (self, other))
            mean, var = None, mine * self.var + theirs * other.var
            if self.mean is not None and other.mean is not None:
                distance = other.mean - self.mean
                mean = unless_one_is_empty(self.mean + theirs * distance, self.mean, other.mean)
                var = var + (mine * distance) * (theirs * distance)
        known = {self.eps, other.eps} - {None}
        eps = known.pop() if len(known) == 1 else None
        return Stats(mean, unless_one_is_empty(var, self.var, other.var), count, eps=eps)

    def update_running(
        self, running_mean: Any, running_var: Any, momentum: float = 0.1, unbiased: bool = True
    ) -> None:
        """Move running statistics towards these, in place, as PyTorch does.

        Parameters
        ----------
        running_mean, running_var : ndarray or tensor
            Floats of the statistics' shape, or (C,) for (N, C) statistics, which are then
            averaged over N. `running_mean` is None for RMS statistics.
            Statistics of no elements move nothing.
        momentum : float, default 0.1
            The weight of these statistics.
        unbiased : bool, default True
            Whether to scale the variance by ``count / (count - 1)``.

        Examples
        --------
        >>> mean, var = np.zeros(1), np.ones(1)
        >>> pn.moments([[1.0], [3.0]], axis=0).update_running(mean, var, momentum=0.5)
        >>> mean, var
        (array([1.]), array([1.5]))
        """
        momentum, unbiased = as_float(momentum, "momentum"), as_flag(unbiased, "unbiased")
        if self.fixed:
            raise ValueError("fixed statistics describe no data, so they cannot move running ones")
        if (self.mean is None) != (running_mean is None):
            raise ValueError("running_mean must be None exactly when the statistics have no mean")
        updates = [(self._running(running_var, "running_var"), self.var)]
        if self.mean is not None:
            updates.append((self._running(running_mean, "running_mean"), self.mean))
        has_data = np.broadcast_to(self.count > 0, self.var.shape)
        if not has_data.any():
            return
        if unbiased and np.any(self.count == 1):
            raise ValueError("one value has no unbiased variance; pass unbiased=False")
        factors = self.count / (self.count - 1) if unbiased else 1, 1
        with DefaultArithmetic():
            for (running, new), factor in zip(updates, factors, strict=False):
                new, samples = np.where(has_data, momentum * factor * new, 0), has_data
                if new.ndim > running.ndim:
                    samples = has_data.sum(axis=0)
                    new = (new / np.maximum(samples, 1)).sum(axis=0)
                old = running.astype(np.float64)
                running[...] = np.where(samples, (1 - momentum) * old + new, old)
        mark_written(running_mean)
        mark_written(running_var)

    def _running(self, value: Any, name: str) -> Array:
        running, shape = as_out(value, name), self.var.shape
        if not ((stored := format_of(running.dtype)) and stored.is_float):
            raise TypeError(f"{name} must hold floats; got dtype {running.dtype}")
        if running.shape != shape and (len(shape) != 2 or running.shape != shape[1:]):
            raise ValueError(f"{name} has shape {running.shape}, but the statistics have {shape}")
        return running

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (self.mean, self.var, self.count, self.fixed, self.eps)

    @property
    def _shown_count(self) -> str:
        return summary(self.count) if np.ndim(self.count) else str(self.count)

    def __repr__(self) -> str:
        fixed = ", fixed=True" if self.fixed else ""
        moments = f"mean={summary(self.mean)}, var={summary(self.var)}"
        return f"Stats({moments}, count={self._shown_count}{fixed})"

    def _repr_html_(self) -> str:
        rows = ("mean", summary(self.mean)), ("var", summary(self.var))
        options = ("count", self._shown_count), ("fixed", self.fixed), ("eps", self.eps)
        return html_table("Stats", [*rows, *options])


def trusted_stats(
    mean: Array | None, var: Array, count: Any, fixed: bool, eps: float | None = None
) -> Stats:
    """Skips the checks, for float64 arrays that a kernel made."""
    stats = object.__new__(Stats)
    stats.mean, stats.var = mean, var
    stats.count, stats.fixed, stats.eps = count, fixed, eps
    return stats


class Grads(NamedTuple):
    """The gradients of a norm: of its input, and of its weight and bias if it has them."""

    dx: Array
    dweight: Array | None
    dbias: Array | None


Grads.__module__ = "primnorm"
