"""How a caller hands a phase to waiting worker threads, in native code.

Each worker has a *seat*. The caller invites the seats that it has work for, and starts at once.
When no work is left it withdraws the invitations that were not taken, and waits only for workers
that are at work. So a worker that is late, asleep or missing costs nothing but its help.

All of it happens within one native call, which no exception can leave half done.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import prange, types
from numba.extending import intrinsic

from primnorm._runtime import workspace
from primnorm._runtime.executor import CLAIMS_PITCH
from primnorm._runtime.native import (
    acquire_lock,
    acquire_lock_within,
    call_c,
    compare_and_swap,
    exchange,
    fetch_and_add,
    load_atomically,
    memcpy,
    nanoseconds,
    pause,
    record_view,
    release_lock,
    store_atomically,
    yield_cpu,
)
from primnorm._runtime.program import header_at, host_at, phase_at

# A seat's states. Only the caller invites, and only the worker works or falls asleep.
POLLING, INVITED, WORKING, ASLEEP = range(4)

SEAT_BYTES = CLAIMS_PITCH
_MOST_VICTIMS = 3  # neighbours that a worker steals from; the caller steals from all

# Nanoseconds for which a worker polls before it sleeps.
LONGEST_POLL = 2_000_000  # bridges the other work between a program's calls
_SHORTEST_POLL = 50_000  # bridges the phases of a call

_PAUSES_PER_YIELD = 256  # a system call would delay most hand-overs by half a microsecond

_FOREVER, _CREW_IDLE_MICROSECONDS = -1, 500_000


class Seat(NamedTuple):
    """Seat 0 is the caller's, and `WORKING` while one has the team.

    A cache line can take a quarter of a microsecond from core to core. So all that passes between
    the caller and a worker is in the seat's first line.
    """

    state: int  # first, so that the seat's address is this word's
    lock: int  # the worker sleeps by acquiring it
    is_dismissed: int
    # The phase on offer.
    program: int
    phase_offset: int
    shares: int
    claims: int  # of its share's portions
    tally: int  # of what its thread has done
    shares_done: int  # for tests


_DISMISSED_AT, _CLAIMS_AT = (8 * Seat._fields.index(name) for name in ("is_dismissed", "claims"))


class Team(NamedTuple):
    members: int  # the caller, and the workers that have started
    allowed: int  # threads for one call
    longest_poll: int
    seats: int
    waits_for_all: int  # for tests: every share is done by its own worker, however late
    thread_number: int  # as in `LentTeam`


class LentTeam(NamedTuple):
    """The OpenMP threads of a host such as PyTorch. They are awake, and would fight ours."""

    threads: int
    # C functions. Without them, only the number counts, as a limit on our own workers.
    parallel: int  # GOMP_parallel
    thread_number: int  # omp_get_thread_num
    work: int  # `work_on_lent_thread`


seat_at, team_at, lent_team_at = record_view(Seat), record_view(Team), record_view(LentTeam)


def launch(program: int, phase_offset: int, shares: int, lent: int) -> int:
    """Run a phase with the help of our team, or a `lent` one; alone, if another caller has it."""
    host = host_at(header_at(program).host)
    team = team_at(host.team)
    if shares == 1 or not compare_and_swap(team.seats, POLLING, WORKING):
        return call_c(host.run_share, program, phase_offset, 0, 1, 0, 0)
    for share in range(shares):
        seat = seat_at(team.seats + share * SEAT_BYTES)
        seat.program, seat.phase_offset, seat.shares = program, phase_offset, shares
        seat.claims = seat.tally = 0
    if lent:
        own = lent_team_at(lent)
        team.thread_number = own.thread_number
        # All of its threads, since OpenMP ends those that a smaller team leaves out.
        call_c(own.parallel, own.work, host.team, own.threads, 0)
    else:
        _run_with_workers(host.team, program, shares)
    tally = 0
    for share in range(shares):
        tally += seat_at(team.seats + share * SEAT_BYTES).tally
    store_atomically(team.seats, POLLING)
    return tally


def _run_with_workers(address: int, program: int, shares: int) -> None:
    team = team_at(address)
    for share in range(1, shares):
        if exchange(team.seats + share * SEAT_BYTES, INVITED) == ASLEEP:
            release_lock(seat_at(team.seats + share * SEAT_BYTES).lock)
    _run_share(address, program, 0, 0 if team.waits_for_all else shares - 1)
    for share in range(1, shares):
        seat = team.seats + share * SEAT_BYTES
        if not team.waits_for_all:
            compare_and_swap(seat, INVITED, POLLING)
        state = load_atomically(seat)
        while INVITED <= state <= WORKING:
            state = _poll(seat, state)


def _poll(seat: int, state: int) -> int:
    """Returns the seat's state as soon as it is another, or after a few microseconds."""
    for _ in range(_PAUSES_PER_YIELD):
        if load_atomically(seat) != state:
            return load_atomically(seat)  # type: ignore[no-any-return]
        pause()
    yield_cpu()
    return state


def _work(address: int, share: int) -> None:
    """Do a share on a copy of the caller's program. Without memory, leave it to the caller."""
    team = team_at(address)
    seat = seat_at(team.seats + share * SEAT_BYTES)
    header = header_at(seat.program)
    slot = workspace.workers_slot(host_at(header.host).workspaces, share)
    scratch_bytes = phase_at(seat.program + seat.phase_offset).scratch_bytes
    program = workspace.take(slot, header.nbytes + 64 + scratch_bytes)
    if program:
        nbytes = header.nbytes
        memcpy(program, seat.program, nbytes)
        header_at(program).version = -2  # the caller is running its tapes meanwhile
        header_at(program).scratch = (program + nbytes + 63) & -64
        victims = 0 if team.waits_for_all else min(_MOST_VICTIMS, seat.shares - 1)
        _run_share(address, program, share, victims)
        seat.shares_done += 1
        workspace.give_back(slot, program)


def _run_share(address: int, program: int, share: int, victims: int) -> None:
    seats, function = team_at(address).seats, host_at(header_at(program).host).run_share
    seat, claims = seat_at(seats + share * SEAT_BYTES), seats + _CLAIMS_AT
    tally = call_c(function, program, seat.phase_offset, share, seat.shares, claims, victims)
    if tally:
        seat.tally = tally


def work_on_lent_thread(address: int) -> None:
    team = team_at(address)
    share = call_c(team.thread_number) & 0xFFFFFFFF  # a C int
    callers = seat_at(team.seats)
    if share == 0:
        _run_share(address, callers.program, 0, callers.shares - 1)
    elif share < callers.shares:
        _work(address, share)


def _sleep(seat: int, microseconds: int) -> bool:
    """Until the worker is invited or dismissed. False if the time ran out first."""
    if not compare_and_swap(seat, POLLING, ASLEEP):
        return True
    is_dismissed = fetch_and_add(seat + _DISMISSED_AT, 0)  # unlike a load, it cannot come early
    if not is_dismissed and acquire_lock_within(seat_at(seat).lock, microseconds, 0):
        return True
    if compare_and_swap(seat, ASLEEP, POLLING):
        return bool(is_dismissed)
    acquire_lock(seat_at(seat).lock, 1)  # it has been woken at this very moment
    return True


def _dismiss(seat: int) -> int:
    exchange(seat + _DISMISSED_AT, 1)
    if compare_and_swap(seat, ASLEEP, POLLING):
        release_lock(seat_at(seat).lock)
    return 0


def _next_poll(poll: int, pause: int, longest: int) -> int:
    """How long to poll next, after a `pause` between invitations: less, while it keeps failing."""
    if pause > longest:
        return poll - poll // 4 if poll > _SHORTEST_POLL else poll
    return longest if pause > _SHORTEST_POLL else poll


def serve(address: int, share: int, crew: int) -> int:
    """A worker's life, until it is dismissed.

    With a `crew` of more than 1, it is the first of so many workers, and dismisses them all once
    they are idle. Seats are invited from the first on, so the others are idle whenever it is.
    """
    team = team_at(address)
    seat, poll, idle_since = team.seats + share * SEAT_BYTES, team.longest_poll, nanoseconds()
    while not load_atomically(seat + _DISMISSED_AT):
        if load_atomically(seat) == INVITED and compare_and_swap(seat, INVITED, WORKING):
            poll = _next_poll(poll, nanoseconds() - idle_since, team.longest_poll)
            _work(address, share)
            exchange(seat, POLLING)
            idle_since = nanoseconds()
        elif nanoseconds() - idle_since < poll:
            _poll(seat, POLLING)
        elif _sleep(seat, _CREW_IDLE_MICROSECONDS if crew > 1 else _FOREVER):
            poll = _next_poll(poll, nanoseconds() - idle_since, team.longest_poll)
            idle_since = nanoseconds()
        else:
            for member in range(crew):
                _dismiss(seat + member * SEAT_BYTES)
    return 0


def wait_for_invitation(address: int, share: int) -> int:
    return _sleep(team_at(address).seats + share * SEAT_BYTES, _FOREVER)


@intrinsic
def _call_server(_: Any, server: Any, address: Any, share: Any, crew: Any) -> Any:
    signature = types.intp(*[types.intp] * 4)
    return signature, lambda context, builder, _, values: call_c.emit(builder, *values)


def serve_on_numba_threads(server: int, address: int, first: int, count: int) -> int:
    """The one `parallel=True` function: each of Numba's threads becomes a worker."""
    for number in prange(count):
        _call_server(server, address, first + int(number), count if number == 0 else 0)
    return 0
