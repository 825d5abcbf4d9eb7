"""The loop that runs one thread's share of a phase.

A *phase* is cut into *tiles*. A thread runs all *stages* on one tile before the next, so the tile
stays in its cache. A *chunk* is consecutive tiles that one thread takes in order.

Each thread starts on its own *share* of the chunks, a portion at a time. When it is through it
takes portions from the far end of its neighbours' shares, so a slow or late core holds nobody up.
"""

from __future__ import annotations

from primnorm._runtime.float_modes import reset_modes, restore_modes
from primnorm._runtime.native import fence, fetch_and_add, helper, invoke
from primnorm._runtime.program import ALWAYS, STAGE_BYTES, header_at, phase_at, stage_at
from primnorm._runtime.tape import evaluate

# Each share has a word of claims, which counts the portions taken from its start and from its end.
CLAIMS_PITCH = 128  # bytes, so that no two are fetched together
_FROM_START, _FROM_END = 1, 1 << 32
_MOST_PORTIONS = 16


@helper
def _run_chunks(values: int, address: int, first: int, stop: int) -> int:
    header, phase = header_at(values), phase_at(address)
    tally, chunk = 0, first
    tile = chunk if phase.chunks == phase.tiles else phase.tiles * chunk // phase.chunks
    while chunk < stop:
        header.chunk, header.tile = chunk, tile
        evaluate(values, phase.tape, phase.tape_end)
        for number in range(phase.stages):
            stage = stage_at(values + phase.stages_at + number * STAGE_BYTES)
            if stage.key == ALWAYS or stage.key != stage.last_key:
                stage.last_key = stage.key
                for call in range(stage.calls):
                    header.call = call
                    evaluate(values, stage.tape, stage.tape_end)
                    tally += invoke(stage.kernel, (values + stage.args_at,))
        tile += 1
        if phase.chunks == phase.tiles or tile == phase.tiles * (chunk + 1) // phase.chunks:
            chunk += 1
    return tally


def run_share(
    values: int, phase_offset: int, share: int, shares: int, claims: int, helps: int
) -> int:
    """After its own share, the thread steals work from up to `helps` others.

    `values` are this thread's own. With several shares, the `claims` must start at 0.
    Returns the sum of the kernels' tallies.
    """
    address = values + phase_offset
    phase = phase_at(address)
    for number in range(phase.stages):
        stage_at(values + phase.stages_at + number * STAGE_BYTES).last_key = ALWAYS
    hosts_modes = reset_modes()
    if shares == 1:
        tally = _run_chunks(values, address, 0, phase.chunks)
        restore_modes(hosts_modes)
        return tally
    portions = phase.chunks // shares if phase.chunks < _MOST_PORTIONS * shares else _MOST_PORTIONS
    tally = helped = 0
    while helped <= helps:
        owner = (share + helped) % shares
        taken = fetch_and_add(claims + owner * CLAIMS_PITCH, _FROM_END if helped else _FROM_START)
        from_start, from_end = taken % _FROM_END, taken // _FROM_END
        if from_start + from_end >= portions:
            helped += 1
            continue
        portion = owner * portions + (portions - 1 - from_end if helped else from_start)
        first = phase.chunks * portion // (shares * portions)
        stop = phase.chunks * (portion + 1) // (shares * portions)
        tally += _run_chunks(values, address, first, stop)
    restore_modes(hosts_modes)
    fence()  # streaming stores are weakly ordered
    return tally
