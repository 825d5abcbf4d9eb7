"""The loop that runs one thread's share of a phase.

A *phase* is cut into *tiles*. A thread runs all *stages* on one tile before the next, so the tile
stays in its cache. A *chunk* is consecutive tiles that one thread takes in order.

Each thread starts on its own *share* of the chunks, a portion at a time. When it is through it
takes portions from the far end of its neighbours' shares, so a slow or late core holds nobody up.
"""

from __future__ import annotations

from primnorm._runtime.float_modes import reset_modes, restore_modes
from primnorm._runtime.native import call_kernel, fence, fetch_and_add, load_atomically
from primnorm._runtime.program import ALWAYS, STAGE_BYTES, header_at, phase_at, stage_at
from primnorm._runtime.tape import run_tape

# Each share has a word of claims, which counts the portions taken from its start and from its end.
CLAIMS_PITCH = 128  # bytes, so that no two are fetched together
_FROM_START, _FROM_END = 1, 1 << 32
_MOST_PORTIONS = 16


def wants_retry(program: int) -> bool:
    """Whether the call will be made again by a careful plan, so that its other work is in vain."""
    flag = header_at(program).retry
    return bool(flag != 0 and load_atomically(flag) != 0)


def _run_chunks(program: int, address: int, first: int, stop: int) -> int:
    header, phase = header_at(program), phase_at(address)
    tally, chunk = 0, first
    tile = chunk if phase.chunks == phase.tiles else phase.tiles * chunk // phase.chunks
    while chunk < stop and not wants_retry(program):
        header.chunk, header.tile = chunk, tile
        run_tape(program, phase.tape_at, header.version, tile, 0)
        for number in range(phase.stages):
            stage = stage_at(program + phase.stages_at + number * STAGE_BYTES)
            if stage.key == ALWAYS or stage.key != stage.last_key:
                stage.last_key = stage.key
                for invocation in range(stage.invocations):
                    header.invocation = invocation
                    run_tape(program, stage.tape_at, header.version, tile, invocation)
                    tally += call_kernel(stage.kernel, program + stage.args_at)
        tile += 1
        if phase.chunks == phase.tiles or tile == phase.tiles * (chunk + 1) // phase.chunks:
            chunk += 1
    return tally


def run_share(
    program: int, phase_offset: int, share: int, shares: int, claims: int, victims: int
) -> int:
    """After its own share, the thread steals work from up to so many `victims`.

    The `program` is written to, so each worker brings a copy of the caller's. With several shares,
    the `claims` must start at 0. Returns the sum of the kernels' tallies.
    """
    address = program + phase_offset
    phase = phase_at(address)
    for number in range(phase.stages):
        stage_at(program + phase.stages_at + number * STAGE_BYTES).last_key = ALWAYS
    hosts_modes = reset_modes()
    if shares == 1:
        tally = _run_chunks(program, address, 0, phase.chunks)
        restore_modes(hosts_modes)
        return tally
    portions = phase.chunks // shares if phase.chunks < _MOST_PORTIONS * shares else _MOST_PORTIONS
    tally = distance = 0  # from this thread's own share to the one that it works on
    while distance <= victims:
        owner, is_own = (share + distance) % shares, distance == 0
        taken = fetch_and_add(claims + owner * CLAIMS_PITCH, _FROM_START if is_own else _FROM_END)
        from_start, from_end = taken % _FROM_END, taken // _FROM_END
        if from_start + from_end >= portions:  # that share is used up
            # A worker that has been helped is a slow one, so it leaves the rest to the others.
            # The caller, which has share 0, always goes on.
            if is_own and from_end and share:
                break
            distance += 1
            continue
        own = from_start if is_own else portions - 1 - from_end
        portion = owner * portions + (portions - 1 - own if phase.descends else own)
        first = phase.chunks * portion // (shares * portions)
        stop = phase.chunks * (portion + 1) // (shares * portions)
        tally += _run_chunks(program, address, first, stop)
    restore_modes(hosts_modes)
    fence()  # streaming stores are weakly ordered
    return tally
