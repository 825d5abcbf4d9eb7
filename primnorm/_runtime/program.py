"""How a plan is laid out for native code: records of 64-bit words, in one array of values.

A call copies the array. Tapes then fill in the words that depend on its sizes and addresses. A
field named `…_at` is a distance in bytes from the array's start, and a tape is two addresses.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._runtime.native import record_view

ANY_SIZE = -1  # in the expected shape of an input: any size but 0

# How an output comes about.
GIVEN, NEW_ARRAY, INTEGER, TALLY, COMPUTED = range(5)

ALWAYS = -1  # the key of a stage that runs for every tile


class Header(NamedTuple):
    values_bytes: int
    host: int  # the address of the `Host`
    last_used: int
    inputs_at: int
    inputs: int
    outputs_at: int
    outputs: int
    phases_at: int
    phases: int
    size_tape: int  # from the inputs to every size. It fails if the plan does not fit them
    address_tape: int  # from new arrays to the operands' addresses
    address_tape_end: int
    # Set by the size tape.
    overlaps: int
    threads: int  # the most that any phase has work for
    releases_gil: int
    workspace_bytes: int
    zeroed_offset: int  # of the workspace's second part, which starts as zeros
    scratch_offset: int  # of its third, which is the calling thread's scratch
    # Set by the address tape.
    doubt: int  # the address of a word that a kernel sets if it has left its type's range; or 0
    # The variables, which the executor sets.
    workspace: int
    zeroed_workspace: int
    scratch: int
    chunk: int
    tile: int
    call: int


class Input(NamedTuple):
    """What one of the call's arrays has to be. With a `dtype` of 0, it has to be None."""

    dtype: int
    rank: int
    flags_mask: int
    flags: int
    slots_at: int  # for its address, then its shape, then its strides


class Output(NamedTuple):
    kind: int
    source: int  # an object: the dtype of a new array, or the function that computes one
    value: int  # an integer, or the number of a given array; -1 stands for None
    rank: int
    shape_at: int  # the strides follow it
    nbytes: int
    aligned_from: int  # bytes from which it starts a cache line, and may be recycled
    address: int  # set when it is made


class Phase(NamedTuple):
    tiles: int
    chunks: int
    threads: int
    scratch_bytes: int
    tape: int  # for each tile
    tape_end: int
    stages_at: int
    stages: int


class Stage(NamedTuple):
    kernel: int
    calls: int  # for this tile
    key: int  # a thread skips the stage if this is the same as for its last tile
    last_key: int
    tape: int  # for each call
    tape_end: int
    args_at: int


class Host(NamedTuple):
    """Addresses of the objects and functions that every call needs."""

    none: int
    true: int
    serial: int  # the context variable
    lent_team: int  # and another
    ndarray: int
    new_array: int
    set_base: int
    equivalent_types: int
    take_memory: int
    run_share: int
    team: int
    clock: int  # counts calls


INPUT_BYTES, OUTPUT_BYTES, PHASE_BYTES, STAGE_BYTES = (
    8 * len(record._fields) for record in (Input, Output, Phase, Stage)
)
header_at, input_at, output_at, phase_at, stage_at, host_at = map(
    record_view, (Header, Input, Output, Phase, Stage, Host)
)
