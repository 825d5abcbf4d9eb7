"""A *program*: a plan as native code reads it, in records of 64-bit words within one array.

Tapes fill in the words that depend on a call's sizes and addresses. They stay, so that a call with
the same sizes finds most of them done. A field named `…_at` is a distance in bytes from the start.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._runtime.native import record_view

ANY_SIZE = -1  # in the expected shape of an input: any size but 0

# How an output comes about. The last is None if a given array has no negative float.
GIVEN, NEW_ARRAY, INTEGER, TALLY, COMPUTED, COMPUTED_IF_NEGATIVE = range(6)

ALWAYS = -1  # the key of a stage that runs for every tile


class Header(NamedTuple):
    is_busy: int  # first, so that the program's address is this word's. Others then use a copy
    version: int  # of the sizes. It changes with them, and is negative in a copy
    nbytes: int
    host: int  # the address of the `Host`
    last_used: int
    inputs_at: int
    inputs: int
    outputs_at: int
    outputs: int
    phases_at: int
    phases: int
    input_tape_at: int  # from the inputs to every size. It fails if the plan does not fit them
    output_tape_at: int  # from new arrays to the operands' addresses
    # Set by the input tape.
    overlaps: int
    threads: int  # the most that any phase has work for
    releases_gil: int
    workspace_bytes: int
    zeroed_offset: int  # of the workspace's second part, which starts as zeros
    scratch_offset: int  # of its third, which is the calling thread's scratch
    # Set by the output tape.
    retry: int  # the address of a word that a kernel sets if the data is too extreme; or 0
    # The variables, which the executor sets.
    workspace: int
    zeroed_workspace: int
    scratch: int
    chunk: int
    tile: int
    invocation: int


class InputWords(NamedTuple):
    """What one of the call's arrays has to be. With a `dtype` of 0, it has to be None."""

    dtype: int
    rank: int
    flags_mask: int
    flags: int
    shape_at: int
    slots_at: int  # for its address, then its shape, then its strides


class OutputWords(NamedTuple):
    kind: int
    source: int  # an object: the dtype of a new array, or the function that computes one
    value: int  # an integer, or the number of a given array; -1 stands for None
    rank: int
    shape_at: int  # the strides follow it
    nbytes: int
    aligned_from: int  # bytes from which it starts a cache line
    placed_from: int  # and from which it is recycled, and placed by the first input's address
    address: int  # set when it is made


class PhaseWords(NamedTuple):
    tiles: int
    chunks: int
    threads: int
    descends: int  # whether each thread starts at the end of its share
    scratch_bytes: int
    tape_at: int  # for each tile
    stages_at: int
    stages: int


class StageWords(NamedTuple):
    kernel: int
    invocations: int  # for this tile
    key: int  # a thread skips the stage if this is the same as for its last tile
    last_key: int
    tape_at: int  # for each invocation
    args_at: int


class Host(NamedTuple):
    """Addresses of the objects and functions that every call needs."""

    none: int
    true: int
    false: int
    serial: int  # the context variable
    lent_team: int  # and another
    int_type: int
    float_type: int
    str_type: int
    tuple_type: int
    type_type: int
    dtype_type: int
    ndarray: int
    encodings: int  # see `repeating`
    key_parts: int  # the name of an attribute
    programs: int  # and of two others
    careful_programs: int
    retried_errors: int
    new_array: int
    set_base: int
    equivalent_types: int
    take_memory: int
    recent_leases: int
    find_and_run: int
    run_share: int
    workspaces: int  # the first slot
    team: int
    clock: int  # counts calls


INPUT_BYTES, OUTPUT_BYTES, PHASE_BYTES, STAGE_BYTES = (
    8 * len(record._fields) for record in (InputWords, OutputWords, PhaseWords, StageWords)
)
header_at, input_at, output_at, phase_at, stage_at, host_at = map(
    record_view, (Header, InputWords, OutputWords, PhaseWords, StageWords, Host)
)
