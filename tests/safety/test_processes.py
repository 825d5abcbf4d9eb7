"""Forked and spawned children. Each parent is a new interpreter, so that its history is known."""

import contextlib
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numba
import pytest

import primnorm as pn
from primnorm._runtime import jit, numba_layer
from tests.safety.calls import FAMILIES, make, threaded
from tests.safety.isolation import PATIENCE, isolated, linux_only, needs_fork, python
from tests.safety.test_threads import users_sum
from tests.support import every_worker, need

slow = pytest.mark.slow


def check_families(threads=None):
    if threads:
        pn.set_num_threads(threads)
    for recipe in FAMILIES:
        with every_worker() if threads else contextlib.nullcontext():
            threaded(recipe).check()
    return len(FAMILIES)


def in_child(method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


def children_after_use(*methods):
    counts = [check_families(2)]
    multiprocessing.set_start_method("spawn")  # raises if starting the threads has fixed it
    counts += [in_child(method, check_families, threads) for method, threads in methods]
    return counts


@needs_fork
@pytest.mark.parametrize("layer", ["default", "workqueue"])
@slow
def test_fork_after_use(layer):
    counts = isolated(children_after_use, ("fork", None), ("fork", 2), NUMBA_THREADING_LAYER=layer)
    assert counts == [len(FAMILIES)] * 3


@slow
def test_spawn():
    assert isolated(children_after_use, ("spawn", None)) == [len(FAMILIES)] * 2


def large_call():
    pn.set_num_threads(2)
    with every_worker():
        threaded("layer_norm").check()


def own_loop():
    assert users_sum(7000) == 21_000


def exit_code_of_fork(*steps):
    if (child := os.fork()) == 0:
        code = 1
        try:
            for step in steps:
                step()
            code = 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def own_loop_in_a_child():
    assert exit_code_of_fork(own_loop) == 0


def own_loops_in_children(*history):
    for name in history:
        globals()[name]()
    assert exit_code_of_fork(own_loop, large_call, own_loop_in_a_child, own_loop) == 0
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(users_sum, [7, 70]).get(PATIENCE) == [21, 210]
    own_loop()
    large_call()
    return pn.show_config("dicts")["threading_layer"]


@linux_only
@pytest.mark.parametrize(
    ("history", "layer"),
    [
        ("large_call", "omp"),
        ("large_call own_loop", "omp"),
        pytest.param("own_loop large_call", "python", marks=slow),
    ],
)
def test_a_forked_child_runs_its_own_prange(history, layer):
    variables = {"NUMBA_NUM_THREADS": 2, "NUMBA_THREADING_LAYER": "omp"}
    assert isolated(own_loops_in_children, *history.split(), **variables) == layer


def layer_after_a_large_call(can_pause):
    with contextlib.ExitStack() as stack:
        if not can_pause:
            stack.enter_context(mock.patch.object(numba_layer, "_pause", return_value=None))
        large_call()
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()
    return pn.show_config("dicts")["threading_layer"]


@linux_only
@pytest.mark.parametrize(("layer", "can_pause"), [("omp", False), ("workqueue", True)])
def test_a_layer_that_cannot_serve_us_is_not_started(layer, can_pause):
    assert isolated(layer_after_a_large_call, can_pause, NUMBA_THREADING_LAYER=layer) == "python"


def thread_counts_of_a_child():
    before = pn.get_num_threads(), pn.show_config("dicts")["threads"]
    pn.set_num_threads(3)
    return *before, pn.get_num_threads()


def thread_counts_across_a_fork():
    pn.set_num_threads(2)
    return *in_child("fork", thread_counts_of_a_child), pn.get_num_threads()


@needs_fork
def test_a_forked_child_says_that_it_is_serial():
    assert isolated(thread_counts_across_a_fork) == [1, 1, 3, 2]


FIRST_IMPORT = """
import os, sys, torch
torch.set_num_threads(2)
torch.ones(4_000_000).exp().sum()  # starts OpenMP's threads
assert "primnorm" not in sys.modules
if os.fork() == 0:
    from tests.safety.test_processes import check_families
    print(check_families(), check_families(2), flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@needs_fork
@slow
def test_first_import_in_a_forked_child():
    need("torch")
    assert python("-c", FIRST_IMPORT).split() == [str(len(FAMILIES))] * 2


def check_transpose(recipe):
    return len(make(recipe).check())


def fork_during_a_compile():
    compiling, compile_ = threading.Event(), jit._compile

    def announced(*arguments):
        compiling.set()
        return compile_(*arguments)

    with mock.patch.object(jit, "_compile", announced):
        thread = threading.Thread(target=check_transpose, args=["transpose_float32"])
        thread.start()
        assert compiling.wait(PATIENCE)
        count = in_child("fork", check_transpose, "transpose_float64")
        thread.join()
    return count + check_transpose("transpose_float32")


@needs_fork
@slow
def test_fork_during_a_compile(tmp_path):
    assert isolated(fork_during_a_compile, PRIMNORM_CACHE_DIR=tmp_path) == 2


def check_layer_norm():
    pn.set_num_threads(2)
    with every_worker():
        return len(threaded("layer_norm").check())


def fork_during_calls():
    call, done = threaded("batch_norm"), threading.Event()
    pn.set_num_threads(2)
    expected = call.check()

    def keep_calling():
        with every_worker():
            call.run()
            while not done.is_set():
                call.run()

    thread = threading.Thread(target=keep_calling)
    thread.start()
    try:
        return sum(in_child("fork", check_layer_norm) for _ in range(8))
    finally:
        done.set()
        thread.join()
        call.assert_gives(expected)


@needs_fork
@slow
def test_fork_while_another_thread_is_in_a_call():
    assert isolated(fork_during_calls) == 8


class Results:
    """A data set whose items are the results of calls."""

    def __len__(self):
        return len(FAMILIES)

    def __getitem__(self, index):
        return threaded(list(FAMILIES)[index]).results()


def load_data():
    torch = need("torch")
    pn.set_num_threads(2)
    with every_worker():
        expected = [threaded(recipe).check() for recipe in FAMILIES]
    loader = torch.utils.data.DataLoader(Results(), batch_size=None, num_workers=2)
    return [
        all(torch.equal(a, torch.from_numpy(b)) for a, b in zip(got, wanted, strict=True))
        for got, wanted in zip(loader, expected, strict=True)
    ]


@slow
def test_a_data_loader_with_workers():
    need("torch")
    assert isolated(load_data) == [True] * len(FAMILIES)
