"""Runs a function on every chunk, each with its own part of the other arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize

from primnorm._core.quant import Quant
from primnorm._fusion.arguments import as_steps
from primnorm._fusion.steps import Step
from primnorm._runtime.threads import serial
from primnorm.dask._arguments import QUANTS

Chunks = tuple[tuple[int, ...], ...]


class Along(NamedTuple):
    """An argument that lies along these axes of the result, or is 1 long and broadcast."""

    values: Any
    axes: Sequence[int]

    def cut(self, chunks: Chunks) -> tuple[da.Array, tuple[int, ...]]:
        values = self.values
        axes = tuple(axis % len(chunks) for axis in self.axes[: values.ndim])
        own = tuple((1,) if n == 1 else chunks[a] for n, a in zip(values.shape, axes, strict=True))
        is_lazy = isinstance(values, da.Array)
        return values.rechunk(own) if is_lazy else da.from_array(values, own), axes


class PerChunk(NamedTuple):
    """An argument with a row of numbers for each chunk along one axis."""

    rows: Sequence[Sequence[int]]
    axis: int

    def cut(self, chunks: Chunks) -> tuple[da.Array, tuple[int, ...]]:
        return da.from_array(np.ravel(self.rows), len(self.rows[0])), (self.axis,)


class _Made(NamedTuple):
    """An argument that each task makes from its parts of others."""

    make: Callable[..., Any]
    parts: Sequence[Any]


class _Slot(NamedTuple):
    """Stands for a task's part of the cut array with this number."""

    number: int


class _Task:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def __call__(self, chunk: Any, *parts: Any) -> Any:
        def fill(value: Any) -> Any:
            if isinstance(value, _Made):
                return value.make(*map(fill, value.parts))
            return parts[value.number] if isinstance(value, _Slot) else value

        # Dask already runs a task on every core.
        token = serial.set(True)
        try:
            return self._function(chunk, **{k: fill(value) for k, value in self._options.items()})
        finally:
            serial.reset(token)


def _gather(*parts: Any) -> tuple[Any, ...]:
    return parts


def each_of(arguments: Iterable[Any]) -> _Made:
    """An argument that reaches a task as a tuple of its parts of these."""
    return _Made(_gather, list(arguments))


def _cuttable_step(step: Step) -> Any:
    operands = [Along(a, range(-a.ndim, 0)) if a.ndim else a for a in step._operands]
    return _Made(Step, [step._name, {}, *step._kind[:2], each_of(operands)])


def _cuttable(name: str, value: Any) -> Any:
    """Opens up post-ops, and a `Quant` with numbered axes, to show the arrays inside."""
    if name == "post_ops" and value is not None:
        return each_of(map(_cuttable_step, as_steps(value)))
    if name in QUANTS and value is not None and value.axis is not None:
        arrays = [Along(a, value.axis) if a.ndim else a for a in (value.scale, value.zero_point)]
        return _Made(Quant, [*arrays, value.axis])
    return value


def map_chunks(
    function: Callable[..., Any],
    x: da.Array,
    options: dict[str, Any],
    dtype: np.dtype[Any],
    chunks: Chunks | None = None,
    cut_as: Chunks | None = None,
) -> da.Array:
    """``function(chunk, **options)`` for every chunk of `x`, on one thread each.

    The result has `chunks`, by default those of `x`. Arguments are cut to match the result, unless
    `cut_as` says otherwise.
    """
    result_chunks = x.chunks if chunks is None else chunks
    axes: tuple[Hashable, ...] = tuple(range(x.ndim))
    cut: list[Any] = []

    def place(value: Any) -> Any:
        if isinstance(value, _Made):
            return _Made(value.make, [place(part) for part in value.parts])
        if isinstance(value, Along | PerChunk):
            cut.append(value.cut(cut_as or result_chunks))
            return _Slot(len(cut) - 1)
        return value

    task = _Task(function, {name: place(_cuttable(name, v)) for name, v in options.items()})
    arguments = [x, axes, *(item for pair in cut for item in pair)]
    return da.blockwise(
        task,
        axes,
        *arguments,
        name=f"{function.__name__.lstrip('_')}-{tokenize(task, result_chunks, *arguments)}",
        align_arrays=False,
        adjust_chunks=dict(enumerate(result_chunks)),
        meta=np.empty((0,) * x.ndim, dtype),
    )
