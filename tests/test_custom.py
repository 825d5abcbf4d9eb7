"""Steps from users' functions. Each function, run on float64 arrays, is its own reference."""

import math
import operator
import pickle

import numpy as np
import pytest
from scipy import special

import primnorm as pn
from primnorm._call.public import described
from tests.safety.calls import Call
from tests.support import F32, F64, assert_close, assert_same_bits, sample, slow_but_for

slow = pytest.mark.slow

FUNCTIONS = {
    "silu": lambda t, v: v * t / (1 + np.exp(-t)),
    "powers": lambda t, v: t**2 - t**3 / 8 + (1 + v * v) ** -1.5 + abs(t) ** 0.5 + 2**v + t**0,
    "traced power": lambda t, v: (1 + np.square(t)) ** np.tanh(v) + (v * v + 1) ** -2,
    "guarded": lambda t, v: np.where((t > 0) & ~(v <= 0), np.log(t) * np.sqrt(v), -t),
    "bounded": lambda t, v: np.clip(t, v, 2) + np.clip(v, None, t) * np.maximum(t, 0.5),
    "indicators": lambda t, v: ((t >= v) + (v != 1)) * +t - ((t < 0) | (v == 0)) * np.abs(v),
    "scalars": lambda t, v: np.float32(2) - (np.float64(1) < t) * np.minimum(3, v) * np.pi,
    "logarithms": lambda t, v: (
        np.log1p(t * t) + np.expm1(v) * np.log2(1 + v * v) - np.log10(9 + t * t)
    ),
    "steps": lambda t, v: np.floor(t) * v + np.ceil(v) * t + np.rint(t) * np.sign(v),
    "tests": lambda t, v: (
        np.where(np.isfinite(np.log(t)) & ~np.isinf(v), t, v) + np.isnan(np.sqrt(v))
    ),
    "angles": lambda t, v: np.sin(t) * np.cos(v) + np.arctan2(t, 9 + v) + np.hypot(t, v),
    "special": lambda t, v: special.erf(t) * special.expit(v) + np.logaddexp(t, v) + np.exp2(v),
    "constant": lambda t, v: 3,
    "operand": lambda t, v: v,
}

FURTHER = "isnan", "isinf", "isfinite", "log1p", "expm1", "log2", "log10"
FURTHER += "floor", "ceil", "rint", "sign"


@np.errstate(all="ignore")
def exactly(function, t, v):
    return np.broadcast_to(function(np.float64(t), np.float64(v)), t.shape)


@pytest.mark.parametrize("name", slow_but_for(["silu"], FUNCTIONS))
def test_values_and_gradients(rng, name):
    function, (t, v, dy) = FUNCTIONS[name], sample(rng, (3, 203))
    step, exact = pn.post.custom(function, v), exactly(function, t, v)
    assert_close(pn.apply(t, step), exact, 1e-5 * (1 + abs(exact)))
    dt, (dv,) = pn.apply_backward(dy, t, step, return_operand_grads=True)
    for got, change in ((dt, np.array([1e-7, 0])), (dv, np.array([0, 1e-7]))):
        high, low = (exactly(function, t + a, v + b) for a, b in (change, -change))
        slope = (high - low) / 2e-7
        assert_close(got, dy * slope, 2e-5 * abs(dy) * (1 + abs(slope)))


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64]))
@pytest.mark.parametrize("name", slow_but_for(["log1p", "expm1"], FURTHER))
def test_further_functions_over_their_whole_range(name, dtype):
    info, function = np.finfo(dtype), getattr(np, name)
    sizes = [*np.geomspace(info.tiny, info.max / 2, 4001), *np.arange(0, 800, 0.25), np.inf, np.nan]
    sizes += [1 - info.epsneg, 0.5 - info.epsneg, 2**info.nmant - 0.5, info.smallest_subnormal]
    t = np.array([sizes, np.negative(sizes)], dtype)
    exact, y = exactly(lambda t, _: 1.0 * function(t), t, 0), pn.apply(t, pn.post.custom(function))
    is_exact = not name.startswith(("log", "exp"))
    assert_close(y, exact, 0 if is_exact else 8 * info.eps * abs(exact))
    np.testing.assert_array_equal(np.signbit(y[exact == 0]), np.signbit(exact[exact == 0]))
    if name == "log2":
        powers = np.arange(info.minexp - 9, info.maxexp, dtype=dtype)
        assert_same_bits(pn.apply(2**powers, pn.post.custom(function)), powers)


@slow
def test_special_powers():
    values = [-np.inf, -2, -1, -0.5, 0, 0.5, 1, 2, 3, np.inf, np.nan]
    t, v = np.array(np.meshgrid(values, values))
    exact = exactly(np.power, t, v)
    assert_close(pn.apply(t, pn.post.custom(np.power, v)), exact, 1e-14 * abs(exact))


@slow
def test_a_flat_side_has_no_gradient_even_beside_an_infinite_slope():
    t = np.float32([-200, -1])
    for function in (lambda t: np.sqrt(np.maximum(t, 0)), lambda t: t / (1 + np.exp(-t))):
        assert pn.apply_backward(np.ones(2, F32), t, pn.post.custom(function))[0] == 0


@slow
def test_in_a_norm_and_a_pool(rng):
    x, gate, dy = sample(rng, (3, 2, 5, 40), F64)
    step, built_in = pn.post.custom(FUNCTIONS["silu"], gate), ["silu", pn.post.mul(gate)]

    def results(steps):
        gradients, (operand,) = pn.layer_norm_backward(
            dy, x, None, None, post_ops=steps, return_operand_grads=True
        )
        forward = pn.layer_norm(x, post_ops=steps), pn.avg_pool(x, (3,), 1, 1, post_ops=steps)
        return *forward, gradients.dx, operand

    np.testing.assert_allclose(results(step), results(built_in), rtol=1e-10, atol=1e-12)


@slow
def test_bool_operands_and_several_gradients(rng):
    (t, a, b), keep = sample(rng, (3, 4, 9)), rng.random(9) < 0.5
    step = pn.post.custom(lambda t, keep, a, b: np.where(~keep, t * a, b), keep, a, b[0])
    np.testing.assert_array_equal(pn.apply(t, step), np.where(~keep, t * a, b[0]))
    _, gradients = pn.apply_backward(np.ones_like(t), t, step, return_operand_grads=True)
    for got, exact in zip(gradients, (0 * keep, t * ~keep, 4 * keep), strict=True):
        np.testing.assert_array_equal(got, exact)


def test_a_lambda_pickles(rng):
    t, v = sample(rng, (2, 203))
    step = pn.post.custom(FUNCTIONS["silu"], v)
    copy = pickle.loads(pickle.dumps(step))
    assert repr(copy) == repr(step) and repr(step).startswith("custom(function='<lambda>'")
    assert_same_bits(pn.apply(t, copy), pn.apply(t, step))


def test_a_kernel_is_known_by_what_it_computes():
    def spec(function):
        return (
            pn.explain(pn.apply, np.ones(9), pn.post.custom(function))
            ._plan.phases[0]
            .stages[0]
            .spec
        )

    def roundabout(x):
        np.exp(x)
        return x * 3 + 1

    assert spec(lambda t: t * 2 + 5) == spec(roundabout) != spec(lambda t: t * 2 - 5)


FACTOR = 1


def test_what_a_function_captures_is_read_each_time(monkeypatch):
    seen = []
    for number in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", number)
        for function in (lambda t: t * FACTOR, lambda t, n=number: t * n):
            seen.append(pn.apply(np.float32(1), pn.post.custom(function)))
    assert seen == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("named", "function"),
    [
        ("np.tan", np.tan),
        ("np.sum", np.sum),
        ("np.add.reduce", np.add.reduce),
        ("math", math.exp),
        ("truth value", lambda t: t if t > 0 else 0),
        ("truth value", lambda t: max(t, 0)),
        ("%", lambda t: t % 2),
        ("//", lambda t: 2 // t),
        ("& of anything", lambda t: t & 1),
        ("mean", lambda t: t - t.mean()),
        ("index", lambda t: t[0]),
        ("pn.fuse", lambda t: np.exp(t, out=np.ones(3))),
        ("complex", lambda t: t * 1j),
        ("None", lambda t: None),
        ("tuple", lambda t: (t, t)),
        ("argument", lambda t, v: t),
        ("callable", "relu"),
    ],
)
def test_anything_else_is_named(named, function):
    with pytest.raises(TypeError, match=named):
        pn.post.custom(function)


def test_an_endless_function_is_refused():
    def endless(t):
        while True:
            t = t * t

    with pytest.raises(ValueError, match="too large"):
        pn.post.custom(endless)


def test_exponents_share_a_kernel(rng):
    t, specs = abs(sample(rng, 40)) * np.float32(1e10), set()
    for gamma in np.linspace(1.05, 2.85, 10).tolist():
        step = pn.post.custom(lambda t, gamma=gamma: t**gamma)
        np.testing.assert_allclose(pn.apply(t, step), np.float64(t) ** gamma, 4e-6)
        specs.update(Call("apply", {"x": t, "post_ops": step}).specs())
    assert len(specs) == 1


@slow
@pytest.mark.parametrize(
    ("stored", "fill", "dtype"), [(F32, -3.4e38, F64), ("float16", -9999, F32), (F32, 0.1, F64)]
)
def test_a_python_number_is_compared_in_the_arrays_type(stored, fill, dtype):
    x = np.array([fill, 1, 0], stored)
    for function in (lambda t: np.where(t == fill, np.nan, t), lambda t: t * (fill >= t)):
        got = pn.apply(x, pn.post.custom(function), dtype=dtype)
        np.testing.assert_array_equal(got, function(x))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        got = pn.apply(x, getattr(pn.post, name)(fill), dtype=dtype)
        np.testing.assert_array_equal(got, getattr(operator, name)(x, fill))
    assert not pn.apply(x, pn.post.eq(np.float64(fill)), dtype=dtype).any()


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda t: (t > 0) * (t < 1) + (t > 0) * (t < 3),
        lambda t: np.maximum(t > 1, t < 0) + np.minimum(t > 0, t > 1) + True * (t > 2),
        lambda t: np.where(t > 1, t > 2, t > 0) + abs(t > 0),
        lambda t: 1.0 * (t > 0) + (t > 1),
    ],
)
def test_bools_add_and_multiply_as_in_numpy(function):
    t = np.float32([-1, 0.5, 1.5, 2.5, 4])
    np.testing.assert_array_equal(pn.apply(t, pn.post.custom(function)), function(t))


def test_a_write_to_an_operand_names_fuse():
    def momentum(t, m, g):
        m += g
        return t - m

    with pytest.raises(TypeError, match="fuse"):
        pn.post.custom(momentum, np.zeros(3), np.ones(3))


def test_integers_keep_their_types():
    t, ids = np.float32([1, 2]), np.int32([600000001, 600000002])
    for function in (
        lambda t, ids: np.where(ids == 600000002, t, 0),
        lambda t, ids: t * (ids - 600000000),
        lambda t, ids: t + (ids >> 1 & 1).astype("uint8"),
    ):
        np.testing.assert_array_equal(pn.apply(t, pn.post.custom(function, ids)), function(t, ids))


def test_a_plain_function_may_capture_arrays_which_get_no_gradient(rng):
    t, v, bias = sample(rng, (3, 40))
    assert_same_bits(pn.apply(t, ["relu", lambda t: t * 2 + bias]), np.maximum(t, 0) * 2 + bias)
    step = pn.post.custom(lambda t, v: t * v + bias, v)
    _, (dv,) = pn.apply_backward(np.ones_like(t), t, step, return_operand_grads=True)
    assert_same_bits(dv, t)


def test_new_constants_need_no_new_plan():
    calls = [described(pn.apply, np.ones(3), lambda t, r=rate: t * r) for rate in (0.1, 0.2)]
    assert calls[0][0] is calls[1][0]
