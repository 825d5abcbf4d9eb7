"""The signatures and docstrings of the pools."""

from primnorm._pool.api.adaptive import adaptive_avg_pool, adaptive_max_pool
from primnorm._pool.api.backward import (
    adaptive_avg_pool_backward,
    adaptive_max_pool_backward,
    avg_pool_backward,
    max_pool_backward,
)
from primnorm._pool.api.filters import gaussian_filter, median_pool, mode_pool, separable_filter
from primnorm._pool.api.forward import avg_pool, lp_pool, max_pool, min_pool, var_pool

__all__ = [
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "avg_pool",
    "avg_pool_backward",
    "gaussian_filter",
    "lp_pool",
    "max_pool",
    "max_pool_backward",
    "median_pool",
    "min_pool",
    "mode_pool",
    "separable_filter",
    "var_pool",
]
