"""The row norms and softmax inside a user's `@njit` function."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import primnorm as pn
from tests.safety.calls import Call
from tests.safety.isolation import python
from tests.support import F32, F64, assert_same_bits, sample

slow = pytest.mark.slow


@numba.njit
def layer_norm(x, weight, bias, eps, out):
    return pn.layer_norm(x, weight, bias, eps=eps, out=out)


@numba.njit
def with_defaults(x):
    return pn.layer_norm(x), pn.rms_norm(x), pn.softmax(x)


@numba.njit
def softmax(x, axis, scale, out):
    return pn.softmax(x, axis, scale=scale, out=out)


def test_layer_norm(rng):
    for length in (1, 7, 64, 768, 5000):
        x, (weight, bias) = sample(rng, (3, length)) + 100, sample(rng, (2, length))
        call = Call("layer_norm", {"x": x, "weight": weight, "bias": bias, "eps": 0.1})
        call.verify(y := layer_norm(x, weight, bias, 0.1, np.empty_like(x)))
        assert layer_norm(x, weight, bias, 0.1, x) is x
        assert_same_bits(x, y)


def test_wrong_shapes_raise_before_anything_is_written():
    x, row, out = np.ones((2, 3), F32), np.ones(3, F32), np.zeros((2, 3), F32)
    for named, arguments in (
        ("weight", (row[:2], row, 0.1, out)),
        ("bias", (row, row[:2], 0.1, out)),
        ("out", (row, row, 0.1, out[:1])),
        ("eps", (row, row, -0.1, out)),
    ):
        with pytest.raises(ValueError, match=named):
            layer_norm(x, *arguments)
    assert not out.any()


@slow
@pytest.mark.parametrize(("dtype", "shape"), [(F32, (37,)), (F64, (2, 11, 70))])
def test_defaults_give_the_bits_of_a_plain_call(rng, dtype, shape):
    x = sample(rng, shape, dtype)
    for got, expected in zip(with_defaults(x), with_defaults.py_func(x), strict=True):
        assert_same_bits(got, expected)
    assert [y.size for y in with_defaults(x[:0])] == [0] * 3


@slow
def test_softmax_with_any_scale(rng):
    for length in (1, 49, 300, 3000):
        x = sample(rng, (19, length))
        for scale in (1.0, 0.125, -2.0, 0.0):
            assert_same_bits(softmax(x, -1, scale, None), pn.softmax(x, scale=scale))
    for named, axis, scale in (("axis", 0, 1.0), ("scale", 1, np.nan)):
        with pytest.raises(ValueError, match=named):
            softmax(x, axis, scale, None)


@slow
def test_out_may_overlap_the_inputs(rng):
    memory = sample(rng, (5, 40))
    expected = layer_norm(memory[:4], memory[1], memory[2], 1e-5, np.empty((4, 40), F32))
    assert_same_bits(layer_norm(memory[:4], memory[1], memory[2], 1e-5, memory[1:]), expected)


@slow
def test_other_arrays_are_refused():
    x = np.ones((4, 6), F32)
    for other in (x.T, x.astype(int)):
        with pytest.raises(TypingError, match="C-contiguous array of float32 or float64"):
            softmax(other, -1, 1.0, None)
    with pytest.raises(ValueError, match="contiguous"):
        softmax(x[:, ::2], -1, 1.0, None)
    with pytest.raises(ValueError, match="weight"):
        layer_norm(x, x, None, 1, None)


CACHED = """
import numba, numpy as np, primnorm as pn

@numba.njit(parallel=True, cache=True, fastmath=True)
def rows(x, weight, y):
    for i in numba.prange(len(x)):
        pn.softmax(pn.rms_norm(x[i], weight), out=y[i])

x = np.random.default_rng(0).standard_normal((50, 99), np.float32)
rows(x, x[0], y := np.empty_like(x))
print(len(rows.stats.cache_hits), np.array_equal(y, pn.softmax(pn.rms_norm(x, x[0]))))
"""


@slow
def test_in_a_cached_parallel_loop(tmp_path):
    (script := tmp_path / "user.py").write_text(CACHED)
    printed = [python("-W", "error", script, NUMBA_CACHE_DIR=None) for _ in range(2)]
    assert printed == ["0 True\n", "1 True\n"]


TWO_CACHED = """
import sys, numba, numpy as np, primnorm as pn

@numba.njit(cache=True)
def layer(x):
    return pn.layer_norm(x, eps=0.0)

@numba.njit(cache=True)
def rms(x):
    return pn.rms_norm(x, eps=0.0)

for name in sys.argv[1:]:
    print(*(f"{value:.3f}" for value in globals()[name](np.float32([[1, 3]]))[0]))
"""


@slow
def test_functions_that_were_cached_apart_keep_their_own_code(tmp_path):
    (script := tmp_path / "user.py").write_text(TWO_CACHED)
    runs = ["layer"], ["rms"], ["layer", "rms"]
    printed = [python(script, *names, NUMBA_CACHE_DIR=None).split() for names in runs]
    assert printed[2] == printed[0] + printed[1] == ["-1.000", "1.000", "0.447", "1.342"]
