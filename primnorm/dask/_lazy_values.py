"""A `Stats` and a `Quant` that are yet to be computed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph

import primnorm as pn
from primnorm._args.coerce import Array
from primnorm.dask._graphs import blank_like, has_query_planning, keys_of, tasks_of, with_graph


class _LazyValue(Delayed):
    """What a function makes of some Dask arrays, each as a whole, and of other arguments.

    A subclass has a slot for each argument, named as the attribute of the computed value.
    """

    __slots__: tuple[str, ...] = ()

    # Dask then optimizes it together with any arrays. Apart, each would read the source anew.
    __dask_optimize__ = staticmethod(da.Array.__dask_optimize__)

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        name = f"{type(self).__name__}-{tokenize(*arguments)}"
        joined = [a.rechunk(-1) if isinstance(a, da.Array) else a for a in arguments]
        arrays = [a for a in joined if isinstance(a, da.Array)]
        layer = {name: (make, *(keys_of(a)[0] if isinstance(a, da.Array) else a for a in joined))}
        if has_query_planning():  # such arrays have plain graphs, without layers
            super().__init__(name, tasks_of(*arrays) | layer)
        else:
            super().__init__(name, HighLevelGraph.from_collections(name, layer, arrays))  # type: ignore[arg-type]

    def _rebuild(self, dsk: Any, *, rename: Any = None) -> Any:
        """After `persist` or `optimize`. Its arrays are then taken from the value."""
        value, rebuilt = super()._rebuild(dsk, rename=rename), object.__new__(type(self))
        Delayed.__init__(rebuilt, value.key, value.dask, layer=value._layer)
        for name in self.__slots__:
            own = getattr(self, name)
            if isinstance(own, da.Array):
                own = _attribute(value, name, own)
            setattr(rebuilt, name, own)
        return rebuilt


def _attribute(value: Delayed, name: str, like: da.Array) -> da.Array:
    """`da.from_delayed`, which query planning lacks: a new array is given another graph."""
    blank = blank_like(like.rechunk(-1), f"{name}-{tokenize(value, name)}")
    graph = {**value.dask, keys_of(blank)[0]: (operator.attrgetter(name), value.key)}
    return with_graph(blank, graph).rechunk(like.chunks)  # type: ignore[no-any-return]


class LazyStats(_LazyValue):
    """Its `mean`, `var` and `std` are Dask arrays, and so is its `count` if that varies."""

    __slots__ = "count", "eps", "fixed", "mean", "var"

    def __init__(
        self, mean: da.Array | None, var: da.Array, count: Any, fixed: bool, eps: Any = None
    ) -> None:
        super().__init__(pn.Stats, mean, var, count, fixed, eps)
        self.mean, self.var, self.count, self.fixed, self.eps = mean, var, count, fixed, eps

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyStats, (self.mean, self.var, self.count, self.fixed, self.eps)

    def __repr__(self) -> str:
        count = "" if isinstance(self.count, da.Array) else f", count={self.count}"
        return f"LazyStats(shape={self.var.shape}{count}{', fixed=True' * self.fixed})"

    @property
    def std(self) -> da.Array:
        return self.var.map_blocks(_std, meta=self.var._meta)  # type: ignore[no-any-return]

    def merge(self, other: LazyStats | pn.Stats) -> LazyStats:
        """`primnorm.Stats.merge`, lazily."""
        eps = _blank_stats(self).merge(_blank_stats(other)).eps  # it raises what it would later
        merged, count = delayed(pn.Stats.merge, pure=True)(self, other), self.count + other.count
        mean = None if self.mean is None else _attribute(merged, "mean", self.mean)
        return LazyStats(mean, _attribute(merged, "var", self.var), count, False, eps)

    def update_running(self, *args: Any, **kwargs: Any) -> NoReturn:
        """As a delayed call it would update nothing, or a worker's copy."""
        raise TypeError("these statistics are lazy; use stats.compute().update_running(...)")


@np.errstate(invalid="ignore")  # a fixed variance may be negative
def _std(var: Array) -> Array:
    return np.asarray(np.sqrt(var))


def _blank_stats(stats: Any) -> Any:
    if not isinstance(stats, LazyStats):
        return stats
    zeros = np.broadcast_to(0.0, stats.var.shape)
    eps = None if isinstance(stats.eps, da.Array) else stats.eps
    return pn.Stats(None if stats.mean is None else zeros, zeros, 0, stats.fixed, eps)


def _quant(scale: Any, zero_point: Any, axis: Any, block_size: Any, dtype: Any) -> pn.Quant:
    arrays = (np.array(each, order="C") for each in (scale, zero_point))
    return pn.Quant._computed(next(arrays), next(arrays), axis, block_size, dtype)


class LazyQuant(_LazyValue):
    """Its `scale` and `zero_point` are Dask arrays."""

    __slots__ = "axis", "block_size", "dtype", "scale", "zero_point"

    def __init__(
        self, scale: da.Array, zero_point: da.Array, axis: Any, block_size: Any, dtype: Any = None
    ) -> None:
        super().__init__(_quant, scale, zero_point, axis, block_size, dtype)
        self.scale, self.zero_point = scale, zero_point
        self.axis, self.block_size, self.dtype = axis, block_size, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyQuant, (self.scale, self.zero_point, self.axis, self.block_size, self.dtype)

    def __repr__(self) -> str:
        return (
            f"LazyQuant(shape={self.scale.shape}, axis={self.axis}, block_size={self.block_size})"
        )
