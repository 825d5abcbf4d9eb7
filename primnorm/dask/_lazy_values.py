"""A `Stats` and a `Quant` that are yet to be computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

import primnorm as pn


class _LazyValue(Delayed):
    """What a function makes of some Dask arrays, each as a whole, and of other arguments."""

    __slots__ = ()

    # Dask then optimizes it together with any arrays. Apart, each would read the source anew.
    __dask_optimize__ = staticmethod(da.optimize)

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        name = f"{type(self).__name__}-{tokenize(*arguments)}"
        joined = [a.rechunk(-1) if isinstance(a, da.Array) else a for a in arguments]
        arrays = [a for a in joined if isinstance(a, da.Array)]
        task = make, *((a.name, *[0] * a.ndim) if isinstance(a, da.Array) else a for a in joined)
        super().__init__(name, HighLevelGraph.from_collections(name, {name: task}, arrays))  # type: ignore[arg-type]


class LazyStats(_LazyValue):
    """Its `mean` and `var` are Dask arrays, and so is its `count` if that varies."""

    __slots__ = "count", "fixed", "mean", "var"

    def __init__(self, mean: da.Array | None, var: da.Array, count: Any, fixed: bool) -> None:
        super().__init__(pn.Stats, mean, var, count, fixed)
        self.mean, self.var, self.count, self.fixed = mean, var, count, fixed

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyStats, (self.mean, self.var, self.count, self.fixed)

    def __repr__(self) -> str:
        count = "" if isinstance(self.count, da.Array) else f", count={self.count}"
        return f"LazyStats(shape={self.var.shape}{count}{', fixed=True' * self.fixed})"

    def update_running(self, *args: Any, **kwargs: Any) -> NoReturn:
        """As a delayed call it would update nothing, or a worker's copy."""
        raise TypeError("these statistics are lazy; use stats.compute().update_running(...)")


def _quant(scale: Any, zero_point: Any, axis: Any, block_size: Any) -> pn.Quant:
    arrays = (np.array(each, order="C") for each in (scale, zero_point))
    return pn.Quant._computed(next(arrays), next(arrays), axis, block_size)


class LazyQuant(_LazyValue):
    """Its `scale` and `zero_point` are Dask arrays."""

    __slots__ = "axis", "block_size", "scale", "zero_point"

    def __init__(self, scale: da.Array, zero_point: da.Array, axis: Any, block_size: Any) -> None:
        super().__init__(_quant, scale, zero_point, axis, block_size)
        self.scale, self.zero_point, self.axis, self.block_size = (
            scale,
            zero_point,
            axis,
            block_size,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyQuant, (self.scale, self.zero_point, self.axis, self.block_size)

    def __repr__(self) -> str:
        return (
            f"LazyQuant(shape={self.scale.shape}, axis={self.axis}, block_size={self.block_size})"
        )
