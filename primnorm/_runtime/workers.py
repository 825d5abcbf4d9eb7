"""How a caller hands a phase to waiting worker threads, in native code.

Each worker has a *seat*. The caller invites the seats that it has work for, and starts at once.
When no work is left it withdraws the invitations that were not taken, and waits only for workers
that are at work. So a worker that is late, asleep or missing costs nothing but its help.

All of it happens within one native call, which no exception can leave half done.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import prange

from primnorm._runtime.native import (
    acquire_lock,
    compare_and_swap,
    exchange,
    fetch_and_add,
    invoke,
    load_atomically,
    record_view,
    release_lock,
    words,
    yield_cpu,
)

# A seat's states. Only the caller invites, and only the worker works or falls asleep.
POLLING, INVITED, WORKING, ASLEEP = range(4)

SEAT_BYTES = 128  # so that no two seats are fetched together
POLLS = 6000  # a few milliseconds, which bridge the other work between a program's calls


class Seat(NamedTuple):
    """Seat 0 is the caller's."""

    state: int  # first, so that the seat's address is this word's
    lock: int  # the worker sleeps by acquiring it


class Team(NamedTuple):
    is_busy: int  # first, so that the team's address is this word's
    seats: int
    claims: int  # for each share, `SEAT_BYTES` apart, the portions that threads have taken
    run_share: int
    waits_for_all: int  # for tests: every share is done by its own worker, however late
    shares_by_workers: int  # the address of their count
    tally: int  # the address of the sum of their results
    # The phase on offer.
    arrays: int
    phase: int
    shares: int


seat_at, team_at = record_view(Seat), record_view(Team)


def launch(address: int, arrays: int, phase: int, shares: int) -> int:
    """Run a phase with the team's help; or alone, if another caller has the team."""
    team = team_at(address)
    if not compare_and_swap(address, 0, 1):
        return invoke(team.run_share, (arrays, phase, 0, 1, 0, 0))
    team.arrays, team.phase, team.shares = arrays, phase, shares
    for share in range(shares):
        words(team.claims + share * SEAT_BYTES)[0] = 0
    for seat in range(team.seats + SEAT_BYTES, team.seats + shares * SEAT_BYTES, SEAT_BYTES):
        if exchange(seat, INVITED) == ASLEEP:
            release_lock(seat_at(seat).lock)
    helped = 0 if team.waits_for_all else shares - 1
    total = invoke(team.run_share, (arrays, phase, 0, shares, team.claims, helped))
    for seat in range(team.seats + SEAT_BYTES, team.seats + shares * SEAT_BYTES, SEAT_BYTES):
        if not team.waits_for_all:
            compare_and_swap(seat, INVITED, POLLING)
        while INVITED <= load_atomically(seat) <= WORKING:
            yield_cpu()
    total += exchange(team.tally, 0)
    exchange(address, 0)
    return total


def serve(address: int, share: int) -> int:
    """A worker's whole life."""
    team, polls = team_at(address), 0
    seat = team.seats + share * SEAT_BYTES
    while share:
        if load_atomically(seat) == INVITED and compare_and_swap(seat, INVITED, WORKING):
            helped = 0 if team.waits_for_all else min(team.shares - 1, 3)
            arguments = team.arrays, team.phase, share, team.shares, team.claims, helped
            # A worker that fails has taken no portion, and the caller does its share.
            fetch_and_add(team.tally, max(0, invoke(team.run_share, arguments)))
            fetch_and_add(team.shares_by_workers, 1)
            exchange(seat, POLLING)
            polls = 0
        elif polls < POLLS:
            yield_cpu()
            polls += 1
        elif compare_and_swap(seat, POLLING, ASLEEP):
            acquire_lock(seat_at(seat).lock, 1)
            polls = 0
    return 0


def serve_on_numba_threads(server: int, address: int, first: int, count: int) -> int:
    """The one `parallel=True` function: each of Numba's threads becomes a worker."""
    for number in prange(count):
        invoke(server, (address, first + int(number)))
    return 0
