"""Neither the host's floating-point modes nor NumPy's error state change a result."""

import contextlib
import sys

import numba
import numpy as np
import pytest

import primnorm as pn
from primnorm._call.program_cache import program_cache
from primnorm._runtime import cpu
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from tests.safety.calls import FAMILIES, RECIPES, make
from tests.safety.isolation import isolated
from tests.support import F32, assert_same_bits, every_worker, need, slow_but_for

slow = pytest.mark.slow
TINY = np.full((600, 1024), 3e-20, F32)  # whose squares are subnormal

# MXCSR on x86, and FPCR on ARM.
IS_X86 = "sse2" in cpu.features()
MODES = {
    "flush to zero": 0x9FC0 if IS_X86 else 1 << 24,
    "round up": 0x5F80 if IS_X86 else 1 << 22,
}


@contextlib.contextmanager
def in_mode(name):
    before = DefaultArithmetic._switch(False, 0)
    DefaultArithmetic._switch(True, MODES[name])
    try:
        assert not has_default_modes()
        yield
        assert not has_default_modes(), "the host's modes have not been restored"
    finally:
        DefaultArithmetic._switch(False, 0)
        DefaultArithmetic._switch(True, before)


def has_default_modes(least=sys.float_info.min, small=1e-20):
    return least / 2 > 0 and 1 + small == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, RECIPES))
def test_plans_and_kernels_ignore_the_modes(recipe, mode):
    call = make(recipe)
    expected = call.results()
    program_cache.shrink_to(0)
    with in_mode(mode):
        got = call.results()
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


def largest_mx_code_of_zeros(flushes):
    if flushes:
        assert need("torch").set_flush_denormal(True)
    options = {"dtype": "float8_e4m3fn", "block_size": 32, "scale_dtype": "float8_e8m0fnu"}
    return int(pn.dynamic_quantize(np.zeros((2, 64), F32), **options)[0].view(np.uint8).max())


@slow
def test_a_kernel_compiled_while_flushing_is_right_then_and_later(tmp_path):
    need("torch")
    for flushes in (True, False):
        assert isolated(largest_mx_code_of_zeros, flushes, PRIMNORM_CACHE_DIR=tmp_path) == 0


def wrong_squares(*flushes):
    expected, counts = TINY * TINY, []
    pn.set_num_threads(3)
    for does_flush in flushes:
        with in_mode("flush to zero") if does_flush else contextlib.nullcontext(), every_worker():
            squares = pn.apply(TINY, "square")
        counts.append(int((squares != expected).sum()))
    return counts


@slow
@pytest.mark.parametrize("first", [False, True], ids=["switched on", "switched off"])
def test_workers_ignore_the_mode_that_they_started_in(first):
    assert isolated(wrong_squares, first, not first) == [0, 0]


@slow
def test_calls_within_njit_ignore_the_modes():
    compiled, x = numba.njit(lambda x: pn.rms_norm(x, eps=0.0)), np.full((2, 40), 1e-40, F32)
    expected = compiled(x)
    with in_mode("flush to zero"):
        got = compiled(x)
    assert_same_bits(got, expected)
    np.testing.assert_allclose(got, 1, 1e-5)


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, RECIPES))
def test_no_call_trips_numpys_error_state(recipe):
    call = make(recipe)
    program_cache.shrink_to(0)
    with np.errstate(all="raise"):
        result = call.run()
        assert set(np.geterr().values()) == {"raise"}
    call.verify(result)


X = np.float32([[0, 1e-42, 3e38, np.nan]])
EXTREME_ARGUMENTS = {
    "tiny scale": lambda: pn.quantize(X, 1e-42),
    "tiny scales": lambda: pn.quantize(X, [1e-42, 1e-300, 1e300, 1], axis=1),
    "huge constant": lambda: pn.apply(X, pn.post.linear(1e300, 1e-300)),
    "tiny eps": lambda: pn.layer_norm(X, eps=1e-300),
    "tiny softmax scale": lambda: pn.softmax(X, scale=1e-60),
    "long doubles": lambda: pn.layer_norm(np.longdouble([[1e-320, 1]]) / 1e3),
}


@slow
@pytest.mark.parametrize("case", EXTREME_ARGUMENTS)
def test_nor_do_extreme_arguments(case):
    program_cache.shrink_to(0)
    with np.errstate(all="raise"):
        got = EXTREME_ARGUMENTS[case]()
    assert_same_bits(got, EXTREME_ARGUMENTS[case]())


def test_nor_do_statistics():
    stats, (mean, var) = pn.Stats([1e-200], [1e-300], 4), np.zeros((2, 1), F32)
    with np.errstate(all="raise"):
        stats.merge(pn.Stats([0.0], [0.0], 4)).update_running(mean, var)
    assert mean == var == 0
