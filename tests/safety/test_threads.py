"""Calls from many threads at once, under each of Numba's threading layers."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

import primnorm as pn
from primnorm._call.program_cache import program_cache
from primnorm._plan import tuning
from primnorm._runtime import os_threads
from tests.safety import pages
from tests.safety.calls import FAMILIES, make, threaded
from tests.safety.isolation import PATIENCE, isolated
from tests.support import every_worker, missing_peer

CALLERS = 8


def in_threads(function):
    """The results of `function(number)`, in threads that start together."""
    barrier = threading.Barrier(CALLERS)

    def start(number):
        barrier.wait(PATIENCE)
        return function(number)

    with ThreadPoolExecutor(CALLERS) as pool:
        return list(pool.map(start, range(CALLERS)))


@numba.njit(parallel=True, nogil=True)
def users_sum(count):
    total = 0
    for i in numba.prange(count):
        total += i % 7
    return total


def crowd():
    """The first calls, which load kernels and start the layer, are concurrent too."""
    calls = [*map(threaded, FAMILIES), *map(make, FAMILIES)]
    first = in_threads(lambda _: [call.results() for call in calls])
    for call, *results in zip(calls, *first, strict=True):
        call.verify(results[0])
        for each in results:
            call.assert_gives(each)

    def work(number):
        rng = np.random.default_rng(number)
        for index in rng.permutation(2 * len(calls)) % len(calls):
            if number == 0:  # one thread only: `workqueue` forbids the user a second
                assert users_sum(7_000_000) == 21_000_000
            pn.set_num_threads(int(rng.integers(1, 7)))
            calls[index].assert_gives(first[0][index])

    in_threads(work)
    with every_worker():
        in_threads(work)
    return numba.threading_layer(), numba.get_num_threads()


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_eight_callers_beside_a_users_prange(layer):
    if layer == "omp":
        try:
            import numba.np.ufunc.omppool  # noqa: F401
        except ImportError as error:
            missing_peer(f"Numba has no OpenMP layer: {error}")
    variables = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": 4}
    assert isolated(crowd, **variables) == [layer, 4]


def test_plans_are_evicted_while_other_threads_use_them(monkeypatch):
    monkeypatch.setattr(tuning, "PROGRAM_CACHE_BYTES", 40_000)

    def work(number):
        for n in range(2, 60):  # each size of a blocked dimension has a plan of its own
            x = np.arange(n * (number + 2), dtype=np.float32).reshape(n, -1)
            np.testing.assert_array_equal(
                pn.reorder(x, "ab", "bA2a").reshape(x.shape[1], -1)[:, :n], x.T
            )
        return True

    assert all(in_threads(work))
    assert 0 < sum(recipe.total_bytes for recipe in program_cache.programs()) <= 40_000


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("recipe", FAMILIES)
def test_kernels_release_the_gil(recipe, count):
    """Python code sees `out` half written, which it can only while a kernel runs."""
    call = threaded(recipe).with_out()
    blank = call.arguments["out"]
    current, seen, done = [blank.ravel()], threading.Event(), threading.Event()

    def watch():
        while not (done.is_set() or seen.is_set()):
            out = current[0]
            if (out[0] == 9) != (out[-1] == 9):
                seen.set()

    watcher = threading.Thread(target=watch)
    with pages.threads(count), every_worker() if count > 1 else contextlib.nullcontext():
        watcher.start()
        try:
            for _ in range(5000):
                current[0] = blank.flatten()
                call.but(out=current[0].reshape(blank.shape)).run()
                if seen.is_set():
                    break
        finally:
            done.set()
            watcher.join()
    assert seen.is_set()


def small_call_before_workers_are_seated():
    start_thread = os_threads.start

    def start_late(function, *arguments):
        return start_thread(lambda: (time.sleep(0.2), function(*arguments)))

    with mock.patch.object(os_threads, "start", start_late), pages.planning_for("64 cores"):
        call = make("layer_norm", 33, 63)
        with every_worker():
            call.check()


def test_a_shared_call_lets_new_workers_have_the_gil():
    isolated(small_call_before_workers_are_seated)
