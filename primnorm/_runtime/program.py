"""How work is described to native code, and the loop that carries it out.

A *phase* is a list of *stages* that threads run without waiting for each other. A stage calls one
kernel on many *tasks*. The phase is cut into *blocks*, each with an equal part of every stage's
tasks; a thread runs all stages of one block before the next, so a block stays in its cache.

Each thread starts on its own *share* of the blocks, a portion at a time. When it is through it
takes portions from the far end of its neighbours' shares, so a slow or late core holds nobody up.

A kernel gets a *frame*: the sizes of the box that it is to cover, then the address of each
operand. A task's frame is the stage's first frame plus one row for each of its *walks*, the loops
outside the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primnorm._runtime import abi
from primnorm._runtime.frame import ABSOLUTE, SCRATCH, Guard
from primnorm._runtime.native import (
    fetch_and_add,
    flush_streaming_stores,
    free,
    invoke,
    malloc,
    words,
)

# A share's failures. Kernels return nothing negative, so these show in the sum of all shares.
OVERLAP, NO_MEMORY = -1, -1 << 50

FRAME_BYTES = 4096

# Each share has a word on the *board*, which counts the portions taken from its start and its end.
BOARD_PITCH = 128  # bytes, so that no two are fetched together
_FROM_START, _FROM_END = 1, 1 << 32
_MOST_PORTIONS = 16

_SCRATCH_BYTES, _BLOCKS, _RUNS, _SHARED, _STAGES, _GUARDS, _PHASE_HEADER = range(7)
_KERNEL, _BATCHES, _GRAIN, _LEVELS, _WIDTH, _WALKS, _DETAILS, _STAGE_HEADER = range(8)
_COUNT, _IS_TABLE, _ROWS, _WALK_SIZE = range(4)
_GUARD_SIZE = 5

Words = NDArray[np.int64]


class Encoder:
    """Lays out phases in memory, and keeps that memory alive."""

    def __init__(self) -> None:
        self._kept: list[NDArray[Any]] = []

    def keep(self, values: Any) -> int:
        """The address of an array, or of a list of integers."""
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        self._kept.append(array)
        return int(array.__array_interface__["data"][0])

    def stage(
        self,
        kernel: int,
        first_frame: Sequence[int],
        limits: Sequence[int],
        buffers: Sequence[int],
        run_row: Sequence[int],
        walks: Sequence[tuple[int, Words]],
        details: Sequence[int],
        grain: int,
    ) -> int:
        """`limits` caps the sizes. A walk is a count with one row to multiply, or one for each.

        A block takes whole batches of `grain` tasks.
        """
        tasks, encoded = 1, []
        for count, rows in reversed(walks):
            tasks *= count
            encoded += [count, rows.ndim == 2, self.keep(np.ascontiguousarray(rows))]
        counts = tasks // grain, grain, len(limits), len(first_frame), len(walks)
        header = kernel, *counts, self.keep(details)
        return self.keep([*header, *first_frame, *limits, *buffers, *run_row, *encoded])

    def phase(
        self,
        stages: Sequence[int],
        blocks: int,
        runs: int,
        scratch: int,
        shared: int,
        guards: Sequence[Guard],
    ) -> int:
        """Threads get whole runs of blocks. A frame moves by its stage's `run_row` for each run.

        The array in the slot `shared` is used from its first whole cache line.
        """
        header = scratch, blocks, runs, shared, len(stages), len(guards)
        return self.keep([*header, *stages, *(word for guard in guards for word in guard)])


def run_share_function() -> Any:
    at = abi.offsets()

    def run_share(
        arrays: int, address: int, share: int, shares: int, board: int, neighbours: int
    ) -> int:
        """Run one thread's share of a phase on the tuple with id `arrays`; sum the results.

        With several shares, `board` is the address of their counts, which must start at 0. The
        thread then helps so many `neighbours`.
        """
        phase, items = words(address), words(arrays + at.tuple_items)
        for index in range(phase[_GUARDS]):
            guard = words(address + 8 * (_PHASE_HEADER + phase[_STAGES] + index * _GUARD_SIZE))
            distance = (
                words(items[guard[0]] + at.array_data)[0]
                - words(items[guard[1]] + at.array_data)[0]
            )
            if guard[2] < distance < guard[3] and not (distance == 0 and guard[4]):
                return OVERLAP
        memory = malloc(FRAME_BYTES + 64 + phase[_SCRATCH_BYTES])
        if memory == 0:
            return NO_MEMORY
        frame, scratch = words(memory + 8), (memory + FRAME_BYTES + 63) & -64
        blocks, runs, total = phase[_BLOCKS], phase[_RUNS], 0
        portions = runs // shares if runs < _MOST_PORTIONS * shares else _MOST_PORTIONS
        run, block, end, helped = 0, 0, blocks if shares == 1 else 0, 0
        while block < end or (shares > 1 and helped <= neighbours):
            if block == end:
                owner = (share + helped) % shares
                taken = fetch_and_add(
                    board + owner * BOARD_PITCH, _FROM_END if helped else _FROM_START
                )
                from_start, from_end = taken % _FROM_END, taken // _FROM_END
                if from_start + from_end >= portions:
                    helped += 1
                    continue
                portion = owner * portions + (portions - 1 - from_end if helped else from_start)
                run = runs * portion // (shares * portions)
                block = blocks * run // runs
                end = blocks * (runs * (portion + 1) // (shares * portions)) // runs
            if runs == blocks:
                run = block
            elif block == blocks * (run + 1) // runs:
                run += 1
            for index in range(phase[_STAGES]):
                stage = words(phase[_PHASE_HEADER + index])
                batches, grain = stage[_BATCHES], stage[_GRAIN]
                levels, width = stage[_LEVELS], stage[_WIDTH]
                first = words(phase[_PHASE_HEADER + index] + 8 * _STAGE_HEADER)
                words(memory)[0] = stage[_DETAILS]
                start, stop = batches * block // blocks, batches * (block + 1) // blocks
                for task in range(start * grain, stop * grain):
                    for word in range(width):
                        buffer = first[width + word] if word >= levels else ABSOLUTE
                        base = scratch if buffer == SCRATCH else 0
                        if buffer >= 0:
                            base = words(items[buffer] + at.array_data)[0]
                            base += -base & 63 if buffer == phase[_SHARED] else 0
                        frame[word] = base + first[word] + run * first[2 * width + word]
                    rest = task
                    for walk in range(
                        3 * width, 3 * width + stage[_WALKS] * _WALK_SIZE, _WALK_SIZE
                    ):
                        outer = rest // first[walk + _COUNT]
                        rest, turn = outer, rest - outer * first[walk + _COUNT]
                        row = words(
                            first[walk + _ROWS] + first[walk + _IS_TABLE] * turn * 8 * width
                        )
                        times = 1 if first[walk + _IS_TABLE] else turn
                        for word in range(width):
                            frame[word] += times * row[word]
                    for level in range(levels):
                        if frame[level] > first[width + level]:
                            frame[level] = first[width + level]
                    total += invoke(stage[_KERNEL], (memory,))
            block += 1
        flush_streaming_stores()
        free(memory)
        return total

    return run_share
