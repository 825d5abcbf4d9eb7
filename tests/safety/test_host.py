"""A call leaves the process as it found it, and works in one that is limited or interrupted."""

import contextlib
import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import numba
import psutil
import pytest
import threadpoolctl
from llvmlite.binding.ffi import register_lock_callback

import primnorm as pn
from primnorm._runtime import threads
from primnorm._runtime.jit import compiler_lock
from tests.safety.calls import make, threaded
from tests.safety.isolation import isolated, linux_only, needs_fork, needs_signals
from tests.safety.test_processes import in_child
from tests.safety.test_threads import users_sum
from tests.support import assert_refused, every_worker, need

pytestmark = pytest.mark.slow


def threaded_call(count=2):
    """Check a call that the workers share, and return whose threads they are."""
    pn.set_num_threads(count)
    with every_worker():
        threaded("layer_norm").check()
    return pn.show_config("dicts")["threading_layer"]


def what_the_host_sees():
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    loggers = [logging.getLogger(name) for name in ("", "numba")]
    return {
        "torch": sys.modules["torch"].get_num_threads(),
        "logging": [(logger.level, len(logger.handlers)) for logger in loggers],
        "environment": dict(os.environ),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "interrupt": repr(signal.getsignal(signal.SIGINT)),
        **pools,
    }


def around_the_first_call():
    need("torch").set_num_threads(1)
    pn.set_num_threads(4)
    logging.basicConfig(level=logging.DEBUG, stream=(log := io.StringIO()))
    before, layer = what_the_host_sees(), threaded_call(4)
    after = what_the_host_sees()
    return layer, before, {name: after[name] for name in before}, log.getvalue()


@linux_only
def test_the_first_call_changes_nothing_and_logs_nothing(tmp_path):
    need("torch")
    layer, before, after, log = isolated(around_the_first_call, PRIMNORM_CACHE_DIR=tmp_path)
    assert (layer, after["torch"], after, log) == ("python", 1, before, "")


def a_users_prange():
    return users_sum(7000)


def python_threads_then_a_forked_prange():
    layer = threaded_call()
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()
    return layer, in_child("fork", a_users_prange)


@needs_fork
def test_python_threads_never_start_numbas_layer():
    outcome = isolated(python_threads_then_a_forked_prange, PRIMNORM_THREADING="python")
    assert outcome == ["python", 21_000]


def test_an_unknown_kind_of_threads_names_the_known_ones(monkeypatch):
    monkeypatch.setenv("PRIMNORM_THREADING", "tbb")
    assert_refused(threads.threading_choice, "PRIMNORM_THREADING.*tbb.*numba or python")


def threaded_call_after_importing(module):
    need(module)
    return threaded_call()


@linux_only
@pytest.mark.parametrize(("imported_first", "layer"), [("numpy", "omp"), ("torch", "python")])
def test_numbas_threads_unless_openmp_has_another_user(imported_first, layer):
    need(imported_first)
    assert isolated(threaded_call_after_importing, imported_first) == layer


def compile_after_changing_numbas_variable():
    threaded_call()
    os.environ["NUMBA_NUM_THREADS"] = "1"
    return len(make("cast_float32_to_float8_e4m3fn").check())


def test_a_changed_numba_num_threads_does_not_stop_a_compile(tmp_path):
    variables = {"PRIMNORM_CACHE_DIR": tmp_path, "NUMBA_NUM_THREADS": 2}
    assert isolated(compile_after_changing_numbas_variable, **variables) == 1


@contextlib.contextmanager
def address_space_to_spare(size):
    import resource

    used = psutil.Process().memory_info().vms
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def calls_without_room_for_a_thread(count):
    pn.set_num_threads(1)
    call = threaded("layer_norm").with_out()
    expected = call.check()[0].copy()
    pn.set_num_threads(count)
    threading.stack_size(64 << 20)  # so that no stack of an ended thread is reused
    call.arguments["out"][...] = 0
    shares_before = threads.launcher.shares_by_workers
    with address_space_to_spare(4 << 20):
        call.run()
    assert threads.launcher.shares_by_workers == shares_before
    assert (call.arguments["out"] == expected).all()
    threaded("max_pool").check()
    return threaded_call(count)


def the_same_in_a_forked_child(count):
    threaded_call()
    return in_child("fork", calls_without_room_for_a_thread, count)


@linux_only
@pytest.mark.parametrize(
    ("function", "layer"),
    [(calls_without_room_for_a_thread, "omp"), (the_same_in_a_forked_child, "python")],
)
def test_a_thread_that_cannot_start_costs_only_speed(function, layer):
    assert isolated(function, 4, NUMBA_NUM_THREADS=4) == layer


def call_under_interrupts(call, interval, wanted):
    """Repeat a call until a signal handler has raised in it so many times."""
    is_armed, interrupts = False, 0

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, interval, interval)
    while interrupts < wanted:
        try:
            is_armed = True
            call.run()
            is_armed = False
        except KeyboardInterrupt:
            interrupts += 1
    signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_the_table_of_ufuncs():
    from numba.np import ufunc_db

    fill, calls = ufunc_db._fill_ufunc_db, []

    def interrupted(table):
        calls.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        time.sleep(0.1)
        fill(table)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(ufunc_db, "_fill_ufunc_db", interrupted):
        with pytest.raises(KeyboardInterrupt):
            make("layer_norm").run()
        make("layer_norm").check()
    return len(calls)


@needs_signals
def test_an_interrupt_while_numba_fills_its_tables(tmp_path):
    assert isolated(interrupt_the_table_of_ufuncs, PRIMNORM_CACHE_DIR=tmp_path) == 1


def callers_of_llvm():
    """Those that a fork does not wait for, or that an interrupt can reach."""
    unguarded = set()

    def note():
        if threading.current_thread() is threading.main_thread() or not compiler_lock.is_locked():
            unguarded.add("".join(traceback.format_stack(limit=8)))

    register_lock_callback(note, lambda: None)
    threaded_call()
    make("transpose_float32").check()
    gc.collect()
    return sorted(unguarded)


def test_llvm_is_only_called_on_our_thread_and_under_the_compiler_lock(tmp_path):
    """llvmlite's own lock would otherwise stay held, and the next compile would hang."""
    for _ in ("compiled", "loaded"):
        assert isolated(callers_of_llvm, PRIMNORM_CACHE_DIR=tmp_path) == []


def interrupt_calls():
    pn.set_num_threads(2)
    call_under_interrupts(threaded("layer_norm"), 0.03, 60)  # while all that it needs compiles
    call_under_interrupts(threaded("layer_norm"), 0.00017, 5000)
    return threaded_call()


@needs_signals
def test_threads_still_work_after_thousands_of_interrupts(tmp_path):
    assert isolated(interrupt_calls, PRIMNORM_CACHE_DIR=tmp_path) in ("omp", "python")


def switches_of_an_idle_process():
    def count():
        import resource

        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_nvcsw + usage.ru_nivcsw, usage.ru_utime + usage.ru_stime

    threaded_call(4)
    for _ in range(100):  # however busy the machine is, the workers run out of polls
        before = count()
        time.sleep(0.5)
        switches, seconds = (now - then for now, then in zip(count(), before, strict=True))
        if switches < 20 and seconds < 0.01:
            return threaded_call(4)
    return "never idle"


@linux_only
@pytest.mark.parametrize("choice", ["numba", "python"])
def test_idle_workers_fall_asleep_and_wake_again(choice):
    assert isolated(switches_of_an_idle_process, PRIMNORM_THREADING=choice) != "never idle"
