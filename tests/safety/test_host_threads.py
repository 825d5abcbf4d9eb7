"""Calls work whatever the host has done to its threads, and idle workers cost it nothing."""

import ctypes
import os
import shutil
import threading
import time
from unittest import mock

import numba
import numpy as np
import psutil
import pytest
import threadpoolctl
from numba import _helperlib

import primnorm as pn
from primnorm._runtime import openmp, workers
from primnorm._runtime.threads import launcher
from tests.safety import pages
from tests.safety.calls import make, threaded
from tests.safety.isolation import isolated, linux_only, python
from tests.safety.test_host import threaded_call
from tests.support import every_worker, need

slow = pytest.mark.slow

CALLS_IN_GREENLETS = """
from tests.safety.test_host import threaded_call
import threading, time
ticks = []
ticker = threading.Thread(target=lambda: [ticks.append(time.sleep(0.01)) for _ in range(5)])
ticker.start()
threaded_call(3)
ticker.join()
threaded_call(3)
print(len(ticks))
"""
PATCHES = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@slow
@pytest.mark.parametrize("before", ["", "import primnorm"], ids=["patched first", "imported first"])
@pytest.mark.parametrize("library", PATCHES)
def test_workers_are_real_threads_among_greenlets(library, before):
    patch = f"{before}\n{PATCHES[library]}\n"
    assert python("-c", patch + CALLS_IN_GREENLETS).split()[-1] == "5"


def first_call_with_small_stacks():
    threading.stack_size(64 << 10)
    layers = []
    caller = threading.Thread(target=lambda: layers.append(threaded_call(3)))
    caller.start()
    caller.join()
    return len(layers), threading.stack_size()


@slow
def test_a_small_stack_size_stays_the_hosts_own(tmp_path):
    assert isolated(first_call_with_small_stacks, PRIMNORM_CACHE_DIR=tmp_path) == [1, 64 << 10]


def threads_at_work_and_at_rest():
    pn.set_num_threads(4)
    call, counts = threaded("layer_norm").with_out(), []
    for _ in range(2):
        with every_worker():
            call.run()
        counts.append(at_work := psutil.Process().num_threads())
        deadline = time.monotonic() + 60
        while psutil.Process().num_threads() > at_work - 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        counts.append(psutil.Process().num_threads())
    return threaded_call(4), counts


@slow
@linux_only
def test_an_openmp_team_ends_when_idle_and_comes_back():
    """Or the runtime would count its threads against those of the user's own loops."""
    variables = {"NUMBA_NUM_THREADS": 4, "PRIMNORM_KEEP_BYTES": 0}
    layer, (first, rest, second, last) = isolated(threads_at_work_and_at_rest, **variables)
    assert layer == "omp"
    assert rest <= first - 2
    assert last <= second - 2


def longest_poll():
    threaded_call()
    return int(launcher._team.longest_poll[0])


@slow
def test_passive_workers_do_not_poll():
    assert isolated(longest_poll, OMP_WAIT_POLICY="PASSIVE") == 0
    assert isolated(longest_poll, OMP_WAIT_POLICY=None) == workers.LONGEST_POLL


@pytest.mark.parametrize(
    ("name", "value", "is_passive"),
    [
        ("OMP_WAIT_POLICY", " Passive", True),
        ("OMP_WAIT_POLICY", "ACTIVE", False),
        ("GOMP_SPINCOUNT", "0", True),
        ("KMP_BLOCKTIME", "0", True),
        ("KMP_BLOCKTIME", "200", False),
    ],
)
def test_each_runtimes_way_to_forbid_polling(name, value, is_passive):
    with mock.patch.dict(os.environ, {name: value}, clear=True):
        assert openmp.forbids_polling() == is_passive


def test_polling_shortens_while_it_fails_and_recovers_at_once():
    next_poll = workers._next_poll  # which is plain Python too
    poll = longest = workers.LONGEST_POLL
    for _ in range(20):
        poll = next_poll(poll, 2 * longest, longest)
    assert 0 < poll < longest / 30
    assert next_poll(poll, 1000, longest) == poll  # between the phases of one call
    assert next_poll(poll, longest // 2, longest) == longest


def test_threadpoolctl_limits_the_threads():
    call = threaded("layer_norm")
    with pages.threads(3):
        with threadpoolctl.threadpool_limits(1), launcher.waiting_for_all():
            before = launcher.shares_by_workers
            call.check()
            assert (pn.get_num_threads(), launcher.shares_by_workers) == (1, before)
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            assert pn.get_num_threads() == 3


LIMITS = """
import {}
with threadpoolctl.threadpool_limits(5, user_api="primnorm"):
    print(primnorm.get_num_threads())
"""


@pytest.mark.parametrize("modules", ["primnorm, threadpoolctl", "threadpoolctl, primnorm"])
def test_threadpoolctl_knows_us_whichever_is_imported_first(modules):
    assert python("-c", LIMITS.format(modules)) == "5\n"


SAME_ENVIRONMENT = """
import os, subprocess, sys
def environment():
    child = subprocess.check_output([sys.executable, "-c", "import os; print(os.environ)"])
    return dict(os.environ), child
before = environment()
import numpy, primnorm
primnorm.set_num_threads(2)
primnorm.layer_norm(numpy.ones((1024, 1024), "float32"))
print(environment() == before)
"""


@pytest.mark.parametrize("value", [None, "FALSE"])
def test_an_import_and_a_call_leave_the_environment_alone(value):
    assert python("-c", SAME_ENVIRONMENT, KMP_DUPLICATE_LIB_OK=value) == "True\n"


def threaded_call_beside(folder, library):
    """With a library loaded from a path that is not UTF-8."""
    os.mkdir(folder := os.fsencode(folder) + b"/caf\xe9")
    ctypes.CDLL(os.fsdecode(shutil.copy(_helperlib.__file__, folder + b"/" + library.encode())))
    # Some releases of threadpoolctl search in a way that deadlocks with another thread's import.
    with mock.patch.object(threadpoolctl, "ThreadpoolController", side_effect=AssertionError):
        return threaded_call()


@linux_only
@pytest.mark.parametrize(
    ("library", "layer"), [("libompanion.so", "omp"), ("libgomp-a34b3233.so.1", "python")]
)
def test_the_search_for_openmp_takes_any_path_and_no_lock(tmp_path, library, layer):
    assert isolated(threaded_call_beside, str(tmp_path), library) == layer


BOUND = """
import ctypes
import os
import shutil
cores = os.sched_getaffinity(0)
import torch, primnorm as pn
from primnorm._runtime import cpu
from tests.safety.test_host import threaded_call
assert len(os.sched_getaffinity(0)) == 1
assert pn.get_num_threads() == min(len(cores), cpu.cgroup_quota())
before = set(os.listdir("/proc/self/task"))
threaded_call()
print(cores in [os.sched_getaffinity(int(n)) for n in set(os.listdir("/proc/self/task")) - before])
"""


@slow
@linux_only
def test_workers_are_not_pinned_with_the_thread_that_openmp_has_bound():
    need("torch")
    caps = dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
    assert python("-c", BOUND, OMP_PROC_BIND="close", PRIMNORM_KEEP_BYTES=0, **caps) == "True\n"


@slow
@pytest.mark.parametrize("setting", ["OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "OMP_STACKSIZE=16K"])
def test_variables_that_limit_openmp_do_not_limit_the_workers(setting):
    variables = dict([setting.split("=")], NUMBA_NUM_THREADS=4)
    assert isolated(threaded_call, 4, **variables) == "python"


def is_a_users_loop_vectorized_after_a_call():
    make("layer_norm").check()

    @numba.njit
    def double(x, y):
        for i in range(len(x)):
            y[i] = 2 * x[i]

    double(*np.ones((2, 5), np.float32))
    return " x float>" in double.inspect_llvm(double.signatures[0])


@slow
def test_our_compiler_settings_do_not_reach_the_users_loops():
    assert isolated(is_a_users_loop_vectorized_after_a_call)
