"""Stages that move raw elements: plain copies, and transpositions through register tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from primnorm._planning.elementwise import elementwise_stage
from primnorm._planning.nest import Nest, View, memory_order
from primnorm._planning.plan import Builder
from primnorm._planning.stage import Stage, make_stage
from primnorm._planning.target import Target
from primnorm._runtime.dtypes import INT64, UINT8, unsigned
from primnorm._runtime.frame import ZERO_ROW

LONGEST_GROUP = 32  # bytes; a shared run under this moves as one element of a transposition
_LONGEST_ZEROS = 1024
_LOOKAHEAD = 2048  # bytes
_ENOUGH = 64  # elements along a side of a transposition

# The target's last axis, and how much of it the source has. The rest is zeroed.
Real = tuple[str, int]
ALL_REAL = "", 0


def raw(view: View) -> View:
    return view.but(stored=unsigned(view.stored.bits), loaded=None, slack="none")


class Fetch(NamedTuple):
    """Of the next tile of `source`, what a stage fetches: all, or the first or second half."""

    source: View
    half: int | None = None


def convert_stage(
    target: Target,
    views: Mapping[str, View],
    nest: Nest,
    is_block: bool = True,
    stream: bool = False,
    saturate: bool = False,
    fetch: Fetch | None = None,
) -> Stage:
    """The accesses of `x` and `y` are decided at run time: one kernel serves all strides."""
    ends = {name: views[name].but(access="any", slack="none") for name in "xy"}
    size = max(view.in_registers.size for view in ends.values())
    ends["ahead"], parameters = _ahead(fetch or Fetch(ends["x"]), nest, stream)
    return elementwise_stage(
        target,
        "convert",
        {**views, **ends},
        nest,
        size,
        is_block=is_block,
        with_period=False,
        parameters=parameters,
        stream=stream,
        saturate=saturate or None,
    )


def _ahead(fetch: Fetch, nest: Nest, is_wanted: bool) -> tuple[View, dict[str, int]]:
    """The operand and the parameters with which a kernel fetches."""
    source, half = fetch
    # With no strides of its own, it does not keep other operands' axes from merging.
    ahead = source.but(stored=UINT8, loaded=None, access="dense", slack="none")
    jump = source.jump(nest.walks[-1]) if nest.walks else None
    length, pitch = source.stored.size, 0
    if isinstance(jump, int):
        for axis in reversed(memory_order(nest.sizes, source)):
            if nest.extent(axis) > 1 and source.stride(axis) != length:
                pitch = source.stride(axis)
                jump += nest.extent(axis) // 2 * pitch * bool(half)
                break
            length *= nest.extent(axis)
        else:
            jump += length // 2 * bool(half)
        ahead = ahead.pinned(nest.walks).but(offset=source.offset + jump, strides={})
    else:
        ahead, length = ahead.but(offset=source.offset + _LOOKAHEAD), 1 << 60
    halves = int(half is not None)
    return ahead, {"ahead_length": length * is_wanted, "ahead_pitch": pitch, "ahead_halves": halves}


def copy_stage(
    target: Target,
    x: View,
    y: View,
    nest: Nest,
    is_block: bool = True,
    stream: bool = False,
    fetch: Fetch | None = None,
) -> Stage:
    return convert_stage(target, {"x": raw(x), "y": raw(y)}, nest, is_block, stream, fetch=fetch)


def zeros_stage(builder: Builder, y: View, nest: Nest, is_block: bool = True) -> Stage:
    """Copy from a short row of zeros, which stays in L1."""
    nest = nest.merged([y])
    if nest.axes and nest.extent(row := nest.axes[-1]) <= _LONGEST_ZEROS:
        zeros = builder.constant(np.zeros(nest.extent(row)), raw(y).stored, [row]).within(
            nest.walks
        )
    else:
        zeros = builder.constant(0, raw(y).stored)
    return copy_stage(builder.target, zeros, y, nest, is_block)


def contiguous_axis(nest: Nest, view: View, element: int, taken: list[str]) -> str | None:
    """The axis along which pieces of `element` bytes follow each other."""
    free = (axis for axis in nest.axes if axis not in taken and nest.extent(axis) > 1)
    return next((axis for axis in free if view.stride(axis) == element), None)


def transposition_stage(
    builder: Builder,
    x: View,
    y: View,
    nest: Nest,
    stream: bool = False,
    fetch: Fetch | None = None,
    real: Real = ALL_REAL,
) -> Stage:
    """Move each tile of `nest`, whose walks leave at most two axes in tiles."""
    ahead, parameters = _ahead(fetch or Fetch(x), nest, fetch is not None)
    group = size = x.stored.size
    taken: list[str] = []
    shared = contiguous_axis(nest, x, size, [])
    if shared and y.stride(shared) == size:
        taken, group = [shared], size * nest.sizes[shared]
        if nest.is_walked(shared) or group >= LONGEST_GROUP:  # plain runs after all
            return copy_stage(builder.target, x, y, nest)
    # Each side grows through its contiguous axes, the shorter side first.
    columns, rows = list[str](), list[str]()
    growing = [(columns, x), (rows, y)]
    while growing:
        chain, view = shorter = min(growing, key=lambda side: nest.volume(side[0]))
        axis = contiguous_axis(nest, view, group * nest.volume(chain), taken)
        if axis:
            chain.insert(0, axis)
            taken.append(axis)
        if not axis or nest.is_walked(axis) or nest.volume(chain) >= _ENOUGH:
            growing = [side for side in growing if side is not shorter]
    others = [axis for axis in nest.axes if axis not in taken]
    sizes, walks = {axis: nest.sizes[axis] for axis in others}, nest.walks
    views = {"x": raw(x).pinned(walks), "y": raw(y).pinned(walks)}
    views = {name: view.but(access="dense") for name, view in views.items()}
    views["ahead"], is_packed = ahead.pinned(walks).but(strides={}), {}
    for name, chain, other, across in (("column", columns, y, rows), ("row", rows, x, columns)):
        offsets = np.zeros(1, np.int64)
        for axis in chain:
            steps = np.arange(nest.extent(axis)) * other.stride(axis)
            offsets = (offsets[:, None] + steps).ravel()
        if real[0] in chain:
            offsets.reshape(-1, nest.extent(real[0]))[:, real[1] :] = ZERO_ROW
        table = builder.constant(offsets, INT64, [name]).within(walks)
        views[f"{name}_offset"] = table.but(access="dense" if name == "row" else "uniform")
        is_whole = not any(map(nest.is_walked, across))
        packed = np.arange(offsets.size) * size * nest.volume(across)
        is_packed[name] = int(is_whole and np.array_equal(offsets, packed))
        inner = nest.volume(chain[1:])
        sizes[name] = nest.sizes[chain[0]] * inner if chain else 1
        walks = tuple(w.scaled(name, inner) if w.axis in chain[:1] else w for w in walks)
    nest = Nest(sizes, walks)
    zeros = np.zeros(nest.extent("column") if real[0] else 1)
    views["zeros"] = builder.constant(zeros, raw(x).stored, [""]).but(strides={}, access="dense")
    parameters |= {
        "streams": int(stream),
        "group": group,
        "source_is_packed": is_packed["row"],
        "target_is_packed": is_packed["column"],
    }
    levels = [*nest.pick(others, 2), "column", "row"]
    stage = make_stage(
        "transpose", views, nest, levels, builder.target.widths(size), None, parameters
    )
    return stage.streaming() if stream else stage
