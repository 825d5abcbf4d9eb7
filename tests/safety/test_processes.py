"""Forked and spawned children. Each parent is a new interpreter, so that its history is known."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import primnorm as pn
from primnorm._runtime import jit
from tests.safety.calls import FAMILIES, make, threaded
from tests.safety.isolation import PATIENCE, isolated, needs_fork, python
from tests.support import every_worker, need

pytestmark = pytest.mark.slow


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
def test_fork_after_use(layer):
    counts = isolated(children_after_use, ("fork", None), ("fork", 2), NUMBA_THREADING_LAYER=layer)
    assert counts == [len(FAMILIES)] * 3


def test_spawn():
    assert isolated(children_after_use, ("spawn", None)) == [len(FAMILIES)] * 2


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


def test_a_data_loader_with_workers():
    need("torch")
    assert isolated(load_data) == [True] * len(FAMILIES)
