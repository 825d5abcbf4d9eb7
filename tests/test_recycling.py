"""The memory of a large result serves a later one, but only when nothing refers to it any more."""

import threading
import time
from unittest import mock

import numpy as np
import psutil
import pytest

import primnorm as pn
from primnorm._runtime import recycling
from tests.safety.isolation import isolated, resident_bytes
from tests.safety.test_threads import in_threads
from tests.support import assert_refused, need

SIZE = 1 << 18


def result(value, size=SIZE):
    return pn.cast(np.full(size, value, np.float64), np.float32)


@pytest.fixture(autouse=True)
def empty_pool():
    pn.free_memory()


def test_a_dead_results_memory_serves_one_of_a_similar_size():
    address = result(1).ctypes.data
    assert recycling.idle_bytes() >= 4 * SIZE
    assert abs(result(2, SIZE - 1000).ctypes.data - address) < 4096
    pn.free_memory()
    assert recycling.idle_bytes() == 0


def test_a_repeated_call_takes_its_memory_without_the_pool():
    x = np.ones(SIZE)
    addresses = {pn.cast(x, np.float32).ctypes.data for _ in range(3)}
    with mock.patch.object(recycling, "_idle_block", wraps=recycling._idle_block) as search:
        assert {pn.cast(x, np.float32).ctypes.data for _ in range(100)} == addresses
    assert search.call_count <= (1 if recycling._MOST_RECENT else 100)  # a sweep may come between


@pytest.mark.parametrize("start", [0, 4, 500])
def test_a_large_result_starts_half_a_page_from_its_input(start):
    x = np.ones(SIZE + start, np.float32)[start:]
    assert 2048 - 64 < (pn.apply(x, "relu").ctypes.data - x.ctypes.data) % 4096 <= 2048


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y[5:].reshape(-1, 1).T,
        lambda y: y.view(np.recarray)[1:],
        memoryview,
        lambda y: np.frombuffer(y, np.float32),
        np.from_dlpack,
        lambda y: y.base[y.ctypes.data - y.base.ctypes.data :][: y.nbytes].view(np.float32),
        lambda y: need("torch").from_numpy(y)[1:],
    ],
)
def test_any_view_keeps_it(hold):
    held = hold(result(1))
    other = result(2)
    assert recycling.idle_bytes() == 0
    assert not np.shares_memory(other, result(3))
    assert (np.asarray(held) == 1).all()


def test_a_result_is_an_ordinary_array():
    y = result(1)
    y.flags.writeable = False
    y.flags.writeable = True
    assert (type(y), y.ctypes.data % 64) == (np.ndarray, 0)


@pytest.mark.parametrize("limit", [0, 5 << 20])
def test_idle_memory_is_bounded(monkeypatch, limit):
    monkeypatch.setattr(recycling, "keep_bytes", lambda: limit)
    results = [result(number) for number in range(12)]
    assert [y[-1] for y in results] == list(range(12))
    del results
    assert limit // 2 <= recycling.idle_bytes() <= limit


@pytest.mark.parametrize(("setting", "expected"), [("0", 0), ("12345", 12345), ("", 1 << 27)])
def test_the_bound_comes_from_the_environment(monkeypatch, setting, expected):
    monkeypatch.setenv("PRIMNORM_KEEP_BYTES", setting)
    monkeypatch.setattr(recycling.cpu, "usable_memory", lambda: 1 << 30)
    assert recycling.keep_bytes.__wrapped__() == expected
    monkeypatch.setenv("PRIMNORM_KEEP_BYTES", "lots")
    assert_refused(recycling.keep_bytes.__wrapped__, "PRIMNORM_KEEP_BYTES")


def test_a_failed_allocation_frees_the_pool_and_is_tried_again():
    result(1)
    block = recycling._Block

    def only_without_idle_memory(*arguments):
        if recycling.idle_bytes():
            raise MemoryError
        return block(*arguments)

    with mock.patch.object(recycling, "_Block", side_effect=only_without_idle_memory) as allocate:
        assert (result(2, 8 * SIZE) == 2).all()
    assert (
        allocate.call_count == 3
    )  # the repeated call, and then in Python before and after freeing


def test_threads_never_get_the_same_memory():
    def work(number):
        return all((result(100 * number + i) == 100 * number + i).all() for i in range(40))

    assert all(in_threads(work))


def test_a_dask_task_recycles_nothing():
    pnd, da = need("primnorm.dask"), need("dask.array")
    assert pnd.cast(da.ones(4 * SIZE, chunks=SIZE), np.float32).sum().compute() == 4 * SIZE
    assert not recycling._pool


def memory_and_threads_after_a_rest():
    """And the seconds that the sweeper has asked to sleep. Here it waits for the test instead."""
    pn.set_num_threads(1)
    x, may_wake, slept = np.ones(1 << 25, np.uint8), threading.Event(), []
    recycling.os_threads.sleep = lambda seconds: (may_wake.wait(), slept.append(seconds))
    pn.cast(x[:1000], np.float32)
    before, threads = resident_bytes(), psutil.Process().num_threads()
    pn.cast(x, np.float32)
    held, deadline = resident_bytes() - before, time.monotonic() + 60
    may_wake.set()
    while psutil.Process().num_threads() > threads and time.monotonic() < deadline:
        time.sleep(0.01)
    more_threads = psutil.Process().num_threads() - threads
    return held >> 20, (resident_bytes() - before) >> 20, more_threads, sum(slept)


@pytest.mark.slow
def test_idle_memory_goes_back_within_eight_seconds_and_no_thread_is_left():
    held, kept, more_threads, seconds = isolated(memory_and_threads_after_a_rest)
    assert kept < 32 < 120 < held
    assert more_threads <= 0
    assert 0 < seconds <= 8


def bytes_for_each_byte_kept():
    x, kept = np.ones(1 << 22, np.uint8), []
    pn.cast(x, np.float32)
    before = resident_bytes()
    for _ in range(30):
        pn.cast(x, np.float32)  # whose memory the next result may get
        kept.append(pn.cast(x[: len(x) // 3], np.float32))
    return (resident_bytes() - before) / sum(y.nbytes for y in kept)


@pytest.mark.slow
def test_kept_results_take_little_more_than_their_bytes():
    assert isolated(bytes_for_each_byte_kept) < 1.3
