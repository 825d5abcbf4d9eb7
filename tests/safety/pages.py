"""Arrays that touch a protected page, so that one byte too far ends the process."""

import contextlib
import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

import primnorm as pn
from primnorm import dispatch
from primnorm._call.program_cache import program_cache
from primnorm._plan.sizes import value_of
from primnorm._runtime import jit
from primnorm._runtime.threads import launcher
from tests.safety.calls import make
from tests.support import assert_same_bits, every_worker

CANARY, PROT_NONE, PAGE_NOACCESS = 0xA5, 0, 1

# Both sides of 2 to 256 lanes, which covers each variant's vectors, unrolled steps and tiles.
SIZES = sorted({n + side for n in (2, 4, 8, 16, 24, 32, 48, 64, 128, 256) for side in (-1, 0, 1)})

# With these, small arrays are tiled, blocked, shared among threads and streamed.
MACHINES = {
    "one core": {"l1": 1024, "l2": 2048, "l3": 2048, "l3_cores": 1, "cores": 1},
    "64 cores": {"l1": 1024, "l2": 2048, "l3": 2048, "l3_cores": 64, "cores": 64},
    "64 larger cores": {"l1": 4096, "l2": 16384, "l3": 16384, "l3_cores": 64, "cores": 64},
}
TILED_SHAPES = [(5, 37), (2, 1100), (33, 63), (32, 64), (31, 65), (67, 128), (130, 19)]

# Large enough for the size classes that small arrays are not in.
LARGER_SHAPES = [(8192 // n + 2, n) for n in (3, 65, 8, 17)]


def protect_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(*page, PAGE_NOACCESS, before)
    else:
        assert ctypes.CDLL(None).mprotect(*page, PROT_NONE) == 0


class Fence:
    """Places arrays at the start or the end of their pages, and fills the rest with canaries."""

    def __init__(self, at_end):
        self._at_end, self._margins = at_end, []

    def __call__(self, array):
        page, size = mmap.PAGESIZE, array.nbytes
        room = size + -size % page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for offset in (0, page + room):
            protect_page(memory.ctypes.data + offset)
        usable, start = memory[page:-page], (room - size) * self._at_end
        usable[:] = CANARY
        self._margins += usable[:start], usable[start + size :]
        placed = usable[start : start + size].view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed

    def is_intact(self):
        return all((margin == CANARY).all() for margin in self._margins)


def check_between_pages(call):
    """The call is right, and touches nothing but `out`, with all its arrays at either end."""
    expected = call.check()
    for at_end in (False, True):
        fence = Fence(at_end)
        fenced = call.with_out().placed(fence)
        is_shared = any(
            launcher.shares(value_of(phase.threads)) > 1 for phase in fenced.plan().phases
        )
        with every_worker() if is_shared else contextlib.nullcontext():
            fenced.assert_gives(expected)
        assert fence.is_intact()
        for key, array in call.arrays.items():
            assert_same_bits(fenced.arguments[key], array)


def sweep(recipe, shapes=tuple((3, n) for n in SIZES)):
    """Returns the plans of the calls that it checked."""
    plans = []
    for shape in shapes:
        print(recipe, shape, flush=True)  # the last line tells what crashed
        check_between_pages(call := make(recipe, *shape))
        plans.append(call.plan())
    return plans


@contextlib.contextmanager
def threads(count):
    before = pn.get_num_threads()
    pn.set_num_threads(count)
    try:
        yield
    finally:
        pn.set_num_threads(before)


@contextlib.contextmanager
def planning_for(machine):
    target = dispatch.target()._replace(**MACHINES[machine])
    program_cache.shrink_to(0)
    try:
        with mock.patch.object(dispatch, "target", lambda: target), threads(target.cores):
            yield
    finally:
        program_cache.shrink_to(0)


@contextlib.contextmanager
def no_compiling():
    before = set(jit._compiled)
    yield
    assert set(jit._compiled) == before
