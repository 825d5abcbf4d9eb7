"""The graph of a norm: one pass if every chunk holds whole sets, else statistics first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array, as_int
from primnorm._simd.formats import FLOAT32, FORMATS, arithmetic_for, format_of
from primnorm.dask._arguments import axes_of, letters_of, result_dtype, with_numbered_quants
from primnorm.dask._chunks import Along, map_chunks
from primnorm.dask._conversions import dynamic_quantize
from primnorm.dask._lazy_values import LazyStats
from primnorm.dask._sources import as_chunked, lazy_or_array
from primnorm.dask._statistics import mean_and_var, of_groups

Function = Callable[..., Any]


def over_axes(function: Function, x: Any, **options: Any) -> Any:
    """Layer or RMS norm."""
    dtype = result_dtype(function, x := as_chunked(x), **options)
    reduced = sorted(axes_of(x, options["axis"]))
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    if isinstance(options["dst_quant"], str):  # "dynamic"
        wide = arithmetic_for(format_of(x.dtype) or FLOAT32).dtype
        y = over_axes(function, x, **options | {"dst_quant": None, "dtype": wide})
        y, *stats = y if options["return_stats"] else [y]
        q, quant = dynamic_quantize(y, dtype, axis=kept[0] if len(kept) == 1 else kept or None)
        return q, *stats, quant
    y, stats = _NormGraph(x, with_numbered_quants(x, options), dtype, reduced, kept).build(function)
    return y if stats is None else (y, stats)


def over_channels(function: Function, x: Any, **options: Any) -> Any:
    """Batch, instance or group norm."""
    dtype = result_dtype(function, x := as_chunked(x), **options)
    letters = letters_of(x, options["layout"])
    options = with_numbered_quants(x, options, letters)
    if lacks_channels := "c" not in letters:  # the parameters and statistics still have that axis
        x, letters = x[None], "c" + letters
    options["layout"] = letters
    kept = [letters.index(a) for a in ("c" if function is pn.batch_norm else "nc") if a in letters]
    kind = _GroupNormGraph if function is pn.group_norm else _NormGraph
    y, stats = kind(x, options, dtype, kept[-1:], kept).build(function)
    y = y[0] if lacks_channels else y
    return y if stats is None else (y, stats)


class _NormGraph:
    """A checked call, whose parameters and statistics lie along these axes of `x`."""

    def __init__(
        self,
        x: da.Array,
        options: dict[str, Any],
        dtype: np.dtype[Any],
        parameter_axes: list[int],
        kept: list[int],
    ) -> None:
        self.x, self.options, self.dtype, self.kept = x, options, dtype, kept
        self.reduced = [axis for axis in range(x.ndim) if axis not in kept]
        for name in ("weight", "bias"):
            if options[name] is not None:
                options[name] = Along(lazy_or_array(options[name], name), parameter_axes)

    def build(self, function: Function) -> tuple[da.Array, LazyStats | None]:
        return_stats, is_fixed = self.options.pop("return_stats"), self.options["var"] is not None
        if not (is_fixed or return_stats) and self.has_whole_sets():
            return self.in_one_pass(function), None
        mean: Any  # None for RMS norm
        if is_fixed:
            mean, var = self._given("mean"), self._given("var")
        else:
            mean, var = self.statistics()
            is_centered, eps = function is not pn.rms_norm, self.options["eps"]
            var = var if is_centered else var + mean**2
            var = da.map_blocks(_in_range, var, mean.rechunk(var.chunks), eps, meta=var._meta)
            mean = mean if is_centered else None
        y = self.with_constants(function, mean, var)
        if not return_stats:
            return y, None
        return y, LazyStats(mean, var, self.count(), is_fixed, self.options["eps"])

    def _given(self, name: str) -> Any:
        if (values := self.options.get(name)) is None:
            return None
        return as_chunked(values, name).astype(np.float64)

    def has_whole_sets(self) -> bool:
        return all(self.x.numblocks[axis] == 1 for axis in self.reduced)

    def count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.reduced)

    def in_one_pass(self, function: Function) -> da.Array:
        return map_chunks(function, self.x, self.options, self.dtype)

    def statistics(self) -> tuple[Any, Any]:
        is_wide = FORMATS[self.dtype.name].is_wide
        mean, var = mean_and_var(self.x, self.reduced, self.options["src_quant"], is_wide)
        order = [sorted(self.kept).index(axis) for axis in self.kept]  # (N, C) in any layout
        return mean.transpose(order), var.transpose(order)

    def with_constants(self, function: Function, mean: da.Array | None, var: da.Array) -> da.Array:
        given = {"mean": mean, "var": var}
        constants = {name: Along(a, self.kept) for name, a in given.items() if a is not None}
        return map_chunks(function, self.x, self.options | constants, self.dtype)


class _GroupNormGraph(_NormGraph):
    """Where chunks may split groups, each channel is a group, with its group's statistics."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.groups = as_int(self.options.pop("groups"), "groups")
        self.members = self.x.shape[self.kept[-1]] // self.groups

    def has_whole_sets(self) -> bool:
        channels = self.x.chunks[self.kept[-1]]
        return super().has_whole_sets() and all(n and n % self.members == 0 for n in channels)

    def count(self) -> int:
        return super().count() * self.members

    def in_one_pass(self, function: Function) -> da.Array:
        options = self.options | {"members": self.members}
        return map_chunks(_group_norm, self.x, options, self.dtype)

    def statistics(self) -> tuple[Any, Any]:
        if not self.x.size:
            unknown = da.full((*(self.x.shape[a] for a in self.kept[:-1]), self.groups), np.nan)
            return unknown, unknown
        return of_groups(*super().statistics(), self.groups)

    def with_constants(self, function: Function, mean: Any, var: da.Array) -> da.Array:
        if not self.x.size:
            return self.x.astype(self.dtype)
        chunks = *var.chunks[:-1], tuple(n * self.members for n in var.chunks[-1])
        mean, var = (
            a.rechunk(var.chunks).map_blocks(
                np.repeat, self.members, -1, chunks=chunks, meta=a._meta
            )
            for a in (mean, var)
        )
        return super().with_constants(_of_each_channel, mean, var)


def _group_norm(chunk: Array, members: int, **options: Any) -> Array:
    return pn.group_norm(chunk, chunk.shape[options["layout"].index("c")] // members, **options)


def _of_each_channel(chunk: Array, **options: Any) -> Array:
    return _group_norm(chunk, 1, **options)


def _in_range(var: Array, mean: Array, eps: float) -> Array:
    """In memory a kernel rescales such data. Chunks have only the variance to go by."""
    may_have_spread = (var > 0) | ((mean != 0) & (abs(mean) < 1e-138))  # whose squares underflow
    if ((var == np.inf) | (may_have_spread & (var + eps < np.finfo(np.float64).tiny))).any():
        raise ValueError(
            "x has a variance beyond the range of float64; scale it first, or rechunk it so that"
            " each normalized set lies in one chunk"
        )
    return var
