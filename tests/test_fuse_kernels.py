"""The kernels of fused functions: their accuracy, their tiles, and the memory that they touch."""

import numpy as np
import pytest
from scipy import special

import primnorm as pn
from primnorm import dispatch
from primnorm._fuse.program import program_for
from tests.generated import programs
from tests.safety.isolation import isolated
from tests.safety.pages import MACHINES, SIZES, Fence, planning_for, threads
from tests.support import F32, F64, U8, assert_same_bits, sample, slow_but_for

FUNCTIONS = {
    **{name: getattr(np, name) for name in "exp exp2 tanh sin cos log10 trunc reciprocal".split()},
    "erf": special.erf,
    "expit": special.expit,
    "gamma": lambda x: x**2.25,
    "root": lambda x: x**-0.5,
}


def assert_near(got, exact, ulps):
    info = np.finfo(got.dtype)
    exact = exact.astype(got.dtype)
    np.testing.assert_allclose(got, exact, rtol=ulps * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64]))
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_functions_over_their_whole_range(name, dtype):
    info = np.finfo(dtype)
    sizes = [*np.geomspace(info.tiny, info.max / 2, 4001), *np.arange(0, 800, 0.03), np.inf, np.nan]
    x = np.array([sizes, np.negative(sizes)], dtype)
    ulps = 2000 if (name, dtype) == ("gamma", F64) else 8  # its logarithm has no spare digits
    assert_near(pn.fuse(FUNCTIONS[name])(x), FUNCTIONS[name](x.astype(F64)), ulps)


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64]))
@pytest.mark.parametrize("function", [np.arctan2, np.hypot, np.logaddexp])
@np.errstate(all="ignore")
def test_functions_of_two(rng, function, dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        np.inf,
        np.nan,
        info.max,
        *np.geomspace(info.tiny, info.max / 2, 80),
        *rng.random(80),
    ]
    a, b = np.array(np.meshgrid(*[[*sizes, *np.negative(sizes)]] * 2), dtype)
    got, exact = pn.fuse(function)(a, b), function(a.astype(F64), b.astype(F64))
    shift = 1 if function is np.logaddexp else 0  # near 0 it cancels, in NumPy too
    assert_near(abs(got) + shift, abs(exact) + shift, 8)
    assert (np.signbit(got) == np.signbit(exact))[abs(exact) >= shift].all()


@pytest.mark.parametrize("dtype", [F32, F64])
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    exponents = np.arange(11 if dtype == F32 else 23, dtype=dtype)
    powers = np.array([10 ** int(n) for n in exponents], dtype)
    assert_same_bits(pn.apply(powers, lambda t: np.floor(np.log10(t))), exponents)
    assert_same_bits(pn.apply(exponents, lambda t: 2**t), 2**exponents)
    assert_same_bits(pn.apply(exponents[:11], lambda t: 10**t), powers[:11])


def test_sums_and_variances_keep_their_digits(rng):
    x = sample(rng, (70_000, 33)) + np.float32(1000)
    for axis in (0, 1, None):
        got = pn.fuse(lambda x: (x.sum(axis), x.var(axis)))(x)  # noqa: B023
        exact = x.sum(axis, F64), x.var(axis, F64)
        np.testing.assert_allclose(got, exact, rtol=4e-6)


def rotary(x, w):
    a, b = np.split(pn.rms_norm(np.concatenate([x, x * w], -1)), 2, -1)
    return np.stack([a - b, a * b], -1)


CHAINS = [
    lambda x, w: (x * w - x.max(-1, keepdims=True), (x > w).sum(0), x.argmin(-1)),
    lambda x, w: (x[:, ::-1] + x[:, :1], x[:, 1::2] * 2, x[:, ::3].astype(U8) // 1),
    lambda x, w: np.stack([x, x + 1, w * x], -1) * x[..., None],
    lambda x, w: x.__isub__(x.min(-1, keepdims=True) * w),
    lambda x, w: pn.max_pool(x * w, 3, 1, 1, axes=-1) - x,
    lambda x, w: pn.softmax(x + w) * w,
    rotary,
]


def sweep_between_pages(shapes=tuple((3, n) for n in SIZES)):
    rng = np.random.default_rng(0)
    program_for.cache_clear()
    for chain in CHAINS:
        fused = pn.fuse(chain)
        for shape in shapes:
            x, w = abs(sample(rng, shape)), sample(rng, shape[-1])
            expected = chain(x.copy(), w)
            for fence in map(Fence, (False, True)):
                got = fused(fence(x), fence(w))
                for pair in zip(got, expected, strict=True):
                    np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)
                assert fence.is_intact()


@pytest.mark.slow
@pytest.mark.parametrize("isa", dispatch.VARIANTS)
def test_each_variant_stays_in_its_arrays(isa):
    isolated(sweep_between_pages, PRIMNORM_ISA=isa)


@pytest.mark.parametrize("machine", slow_but_for(["64 cores"], MACHINES))
def test_small_caches_and_many_cores(machine):
    with planning_for(machine):
        sweep_between_pages([(5, 37), (2, 1100), (67, 128), (130, 19)])
        for seed in range(20):
            programs.check(seed)
    program_for.cache_clear()


def test_the_same_bits_for_any_thread_count(rng):
    x = sample(rng, (3000, 300))
    fused = pn.fuse(lambda x: (np.exp(x - x.mean(-1, keepdims=True)).sum(0), x.sum(), x.std(0)))
    with threads(1):
        expected = fused(x)
    with threads(5):
        for pair in zip(fused(x), expected, strict=True):
            assert_same_bits(*map(np.asarray, pair))
