"""The sweep with AVX-512 kernels: a child process compiles them, and Bochs runs them.

Bochs works on this process's own memory, so a kernel that touches a protected page still ends it.
Everything but the kernels runs natively.

Bochs doubles the short displacement of an EVEX `vpinsrb`. So if a few bytes of a result are wrong
here alone, look in the assembly for a vector that LLVM has taken apart.
"""

import ctypes
import mmap
import multiprocessing
import os
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import cloudpickle
import numpy as np

import primnorm as pn
from primnorm._call import linking as recipe
from primnorm._runtime import cache, jit
from tests.platforms import sweep

FEATURES = "sse4.1 sse4.2 avx avx2 fma f16c avx512f avx512bw avx512vl avx512dq avx512cd avx512vbmi"
GUEST = {
    "NUMBA_CPU_NAME": "icelake-server",
    # Ice Lake also has GFNI, which LLVM takes for shifts of bytes, and Bochs's CPU lacks.
    "NUMBA_CPU_FEATURES": ",".join([*(f"+{feature}" for feature in FEATURES.split()), "-gfni"]),
    "PRIMNORM_ISA": "avx512",
}

PAGE, GIGABYTE = 1 << 12, 1 << 30
PAGE_TABLES = 0x100000  # their physical address; the first gigabyte holds nothing else
TABLE_FLAGS, GIGABYTE_FLAGS = 0x27, 0xE7  # present, writeable, user, accessed; dirty and huge
HALT = b"\xf4"

# Numba's convention: where to put the result and an exception, then the arguments.
Kernel = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 3)


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Emulator:
    """A 64-bit CPU whose virtual addresses are this process's."""

    def __init__(self):
        import bochscpu.cpu
        import bochscpu.memory

        self._bochs, self.calls = bochscpu, 0
        self._stack, self._halt, tables = (mmap.mmap(-1, 256 * PAGE) for _ in range(3))
        self._halt[:1] = HALT
        self._tables = np.frombuffer(tables, np.uint64).reshape(-1, 512)
        self._gigabytes, self._directories = [None], {}
        for offset in range(0, len(tables), PAGE):
            bochscpu.memory.page_insert(PAGE_TABLES + offset, address_of(tables) + offset)
        self._session, self._hook, self._faults = bochscpu.Session(), bochscpu.Hook(), []
        self._session.missing_page_handler = self._lend_page
        self._hook.exception = self._stop_at_fault
        self._hook.hlt = lambda session, _: session.stop()
        self._state = self._long_mode()
        self._map_process()

    def _long_mode(self):
        state = self._bochs.State()
        self._bochs.cpu.set_long_mode(state)
        state.cr4 |= 1 << 9 | 1 << 10 | 1 << 18  # SSE, its exceptions, and XSAVE
        state.xcr0 = 0xE7  # all registers up to AVX-512's
        state.cr3, state.rflags, state.mxcsr, state.mxcsr_mask = PAGE_TABLES, 2, 0x1F80, 0xFFFF
        state.cs = self._segment(0x10, 0x229B)
        state.ds = state.ss = state.es = state.fs = state.gs = self._segment(0x18, 0xC93)
        return state

    def _segment(self, selector, attributes):
        segment = self._bochs.Segment()
        segment.present, segment.selector, segment.attr = True, selector, attributes
        segment.base, segment.limit = 0, 0xFFFFFFFF
        return segment

    def _map_process(self):
        """Map every gigabyte in use, and its neighbours, which the process may grow into."""
        with open("/proc/self/maps") as maps:
            ranges = [[int(end, 16) // GIGABYTE for end in m.split()[0].split("-")] for m in maps]
        wanted = {g for first, last in ranges for g in range(max(0, first - 8), last + 9)}
        for gigabyte in sorted(wanted - set(self._gigabytes)):
            if gigabyte < 1 << 17:
                upper, lower = divmod(gigabyte, 512)
                table = self._directories.setdefault(upper, len(self._directories) + 1)
                self._tables[0, upper] = PAGE_TABLES + table * PAGE | TABLE_FLAGS
                self._tables[table, lower] = len(self._gigabytes) * GIGABYTE | GIGABYTE_FLAGS
                self._gigabytes.append(gigabyte)

    def _lend_page(self, physical):
        number, offset = divmod(physical - physical % PAGE, GIGABYTE)
        host = self._gigabytes[number] * GIGABYTE + offset
        self._bochs.memory.page_insert(number * GIGABYTE + offset, host)

    def _stop_at_fault(self, session, _, vector, error):
        self._faults.append(f"exception {int(vector)} at {session.cpu.rip:#x}")
        session.stop()

    def wrap(self, entry):
        """A native function that runs the one at `entry` in Bochs."""
        self._map_process()

        def call(result, exception, frame):
            top, state = len(self._stack) - 264, self._state
            struct.pack_into("<Q", self._stack, top, address_of(self._halt))
            state.rip, state.rsp = entry, address_of(self._stack) + top
            state.rdi, state.rsi, state.rdx = result, exception, frame
            self._session.cpu.state = state
            self._session.run([self._hook])
            self.calls += 1
            if self._faults:  # no exception can pass through the executor
                print(*self._faults, file=sys.stderr, flush=True)
                os.abort()
            return 0

        return Kernel(call)


def compile_for_guest(pickled_spec):
    compiled = recipe.compile_kernel(cloudpickle.loads(pickled_spec))
    assert cache.load(compiled.key), "the kernels come through the cache, which must be writeable"
    return compiled.key


def main():
    ctypes.CDLL(os.environ["BOCHS_GLIBC_SHIM"], ctypes.RTLD_GLOBAL)
    os.environ["PRIMNORM_ISA"] = "avx512"
    pn.set_num_threads(1)  # there is one emulated CPU
    emulator, loaded = Emulator(), {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as compiler:
        with mock.patch.dict(os.environ, GUEST):
            compiler.submit(int).result()  # starts it

        def entry_point(spec):
            if spec not in loaded:
                pickled = cloudpickle.dumps(spec)  # a pool's reducer holds lambdas
                code = jit.load(compiler.submit(compile_for_guest, pickled).result())
                loaded[spec] = code, emulator.wrap(code.address())
            return ctypes.cast(loaded[spec][1], ctypes.c_void_p).value

        recipe.redirect_kernels(entry_point)
        sweep.main("avx512", threaded=())
    assert emulator.calls
    print(f"{len(loaded)} kernels ran {emulator.calls} times in Bochs", flush=True)
    os._exit(0)  # Bochs does not survive its own clean-up


if __name__ == "__main__":
    main()
