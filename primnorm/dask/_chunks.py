"""Runs a function on every chunk, each with its own part of the other arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize

from primnorm._args.quant import Quant
from primnorm._fusion.arguments import as_steps
from primnorm._fusion.steps import Step
from primnorm._plan.sizes import ceil_div
from primnorm._runtime.threads import serial
from primnorm.dask._arguments import QUANTS
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._second_pass import Placed, for_second_pass
from primnorm.dask._sources import as_operand, lazy_or_array

Chunks = tuple[tuple[int, ...], ...]


def in_blocks(sizes: Sequence[int], block: int) -> tuple[int, ...]:
    """How many blocks of scales each chunk along an axis has."""
    return tuple(ceil_div(size, block) for size in sizes)


def reduced_chunks(x: da.Array, axes: Sequence[int]) -> Chunks:
    """Those of `x`, but each 1 long along these axes."""
    return tuple((1,) * len(sizes) if a in axes else sizes for a, sizes in enumerate(x.chunks))


class Along(NamedTuple):
    """An argument that lies along these axes of the result, or is 1 long and broadcast."""

    values: Any
    axes: Sequence[int]
    blocks: Mapping[int, int] = {}  # along these axes, one value serves so many elements

    def cut(self, chunks: Chunks) -> Placed:
        values, rank = self.values, len(chunks)
        axes = tuple(axis % rank for axis in self.axes[: values.ndim])
        blocks = {axis % rank: block for axis, block in self.blocks.items()}
        own = tuple(
            (1,) if n == 1 else in_blocks(chunks[a], blocks.get(a, 1))
            for n, a in zip(values.shape, axes, strict=True)
        )
        is_lazy = isinstance(values, da.Array)
        return values.rechunk(own) if is_lazy else da.from_array(values, own), axes


def broadcast(values: Any) -> Along:
    return Along(values, range(-values.ndim, 0))


def of_quant(values: Any, axes: Sequence[int], blocks: Mapping[int, int]) -> Along:
    """Scales or zero points, in any of the shapes that a `Quant` takes."""
    if blocks:
        return broadcast(values)._replace(blocks=blocks)
    if values.size == 1:
        return Along(values[(0,) * values.ndim + (...,)], ())
    return Along(values, axes) if values.ndim == len(axes) else broadcast(values)


class PerChunk(NamedTuple):
    """An argument with a row of numbers for each chunk along one axis."""

    rows: Sequence[Sequence[int]]
    axis: int

    def cut(self, chunks: Chunks) -> Placed:
        return da.from_array(np.ravel(self.rows), len(self.rows[0])), (self.axis,)


class _Composite(NamedTuple):
    """An argument that each task makes from its parts of others."""

    make: Callable[..., Any]
    parts: Sequence[Any]


class _PartNumber(NamedTuple):
    """Stands for a task's part of the cut array with this number."""

    number: int


class _Task:
    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], chunks: Chunks
    ) -> None:
        """`chunks` are those of the result."""
        self._function, self._options = function, options
        self._token = tokenize(function, options, chunks)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, chunk: Any, *parts: Any) -> Any:
        def fill(value: Any) -> Any:
            if isinstance(value, _Composite):
                return value.make(*map(fill, value.parts))
            return parts[value.number] if isinstance(value, _PartNumber) else value

        # Dask already runs a task on every core, and could not free the memory of idle results.
        token = serial.set(True)
        try:
            return self._function(chunk, **{k: fill(value) for k, value in self._options.items()})
        finally:
            serial.reset(token)


def _gather(*parts: Any) -> tuple[Any, ...]:
    return parts


def each_of(arguments: Iterable[Any]) -> _Composite:
    """An argument that reaches a task as a tuple of its parts of these."""
    return _Composite(_gather, list(arguments))


def _cuttable_step(step: Step) -> Any:
    operands = [
        each if isinstance(each, np.ndarray) and not each.ndim else broadcast(each)
        for each in map(as_operand, step._operands)
    ]
    return _Composite(
        Step, [step._name, {}, step._kind.formula, step._constants, each_of(operands)]
    )


def _cuttable(name: str, value: Any) -> Any:
    """Opens up post-ops, and a `Quant` with numbered axes, to show the arrays inside."""
    if name == "post_ops" and value is not None:
        return each_of(map(_cuttable_step, as_steps(value)))
    if name in QUANTS and value is not None:
        axes = value.axis or ()
        if not axes and not isinstance(value, LazyQuant):
            return value
        arrays = [of_quant(a, axes, {}) for a in (value.scale, value.zero_point)]
        return _Composite(Quant, [*arrays, value.axis, value.block_size, value.dtype])
    if isinstance(value, da.Array):  # one number, such as eps
        return Along(lazy_or_array(value, name)[(0,) * value.ndim], ())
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
    `cut_as` says otherwise. If some are statistics of `x`, it is read again after them.
    """
    result_chunks = x.chunks if chunks is None else chunks
    cut_as, axes = cut_as or result_chunks, tuple(range(x.ndim))
    inputs: list[Placed] = [(x, axes)]
    lazy = [0]  # the positions in `inputs` of those that were given as Dask arrays

    def place(value: Any) -> Any:
        if isinstance(value, _Composite):
            return _Composite(value.make, [place(part) for part in value.parts])
        if not isinstance(value, Along | PerChunk):
            return value
        if isinstance(value, Along) and isinstance(value.values, da.Array):
            lazy.append(len(inputs))
        inputs.append(value.cut(cut_as))
        return _PartNumber(len(inputs) - 2)

    placed = {name: place(_cuttable(name, value)) for name, value in options.items()}
    passed = for_second_pass([inputs[n] for n in lazy], math.prod(map(sum, cut_as)))
    for number, each in zip(lazy, passed, strict=True):
        inputs[number] = each
    return da.blockwise(
        _Task(function, placed, result_chunks),
        axes,
        *(item for pair in inputs for item in pair),
        token=function.__name__.lstrip("_"),
        align_arrays=False,
        adjust_chunks=dict(enumerate(result_chunks)),
        meta=np.empty((0,) * x.ndim, dtype),
    )


def reduce_chunks(
    function: Callable[..., Any],
    merge: Callable[..., Any],
    x: da.Array,
    axes: tuple[int, ...],
    options: dict[str, Any],
    dtype: np.dtype[Any],
    keepdims: bool = False,
) -> da.Array:
    """``function(chunk, axes, **options)`` makes those axes 1 long; `merge` joins its results.

    That happens in a tree, by ``merge(results, axis, keepdims)``.
    """
    chunks = reduced_chunks(x, axes)
    parts = map_chunks(function, x, options | {"axes": axes}, dtype, chunks, x.chunks)
    if not axes:
        return parts
    name = f"merge{function.__name__}"
    return da.reduction(parts, _unchanged, merge, axes, keepdims, dtype, name=name)  # type: ignore[no-any-return]


def _unchanged(part: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    return part


def unzip(tuples: da.Array, dtypes: Sequence[Any]) -> tuple[da.Array, ...]:
    """The arrays of one whose chunks are tuples of arrays of one shape."""
    return tuple(
        tuples.map_blocks(operator.getitem, number, meta=np.empty((0,) * tuples.ndim, dtype))
        for number, dtype in enumerate(dtypes)
    )
