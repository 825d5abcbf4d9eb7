"""Post-ops: each step alone, then chains and operands behind norms and pools."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import post
from tests.support import (
    BF16,
    CHANNEL,
    F16,
    F32,
    F64,
    FULL,
    I8,
    LAST,
    U8,
    NormCase,
    PoolCase,
    Scaling,
    assert_close,
    assert_same,
    sample,
    with_operands,
)

# Steps that are defined at ±inf as a limit. The others give NaN there by some formulas.
BOUNDED = [
    *[("relu",), ("relu", 0.1), ("relu", -2.0), ("elu",), ("elu", 0.5), ("sigmoid",), ("tanh",)],
    *[("softplus",), ("softplus", 3.0), ("exp",), ("log",), ("sqrt",), ("abs",), ("square",)],
    *[("round",), ("hardsigmoid",), ("hardsigmoid", 0.2, 0.4), ("linear", -1.5, 0.25)],
    ("clip", -1.0, 6.0),
]
UNBOUNDED = [
    *[("gelu",), ("gelu", "tanh"), ("mish",), ("silu",), ("silu", 1.702)],
    *[("hardswish",), ("hardswish", 0.2, 0.4)],
    *[("pow", exponent) for exponent in (0, 2, 3, -1, 0.5, 1.75)],
    ("pow", -2.5, 2.0),
]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "ge", "gt", "le", "lt", "eq", "ne"]


def run_steps(t, post_ops):
    """The steps applied to exactly `t`, behind a batch norm that changes nothing."""
    identity = {"mean": np.zeros(1), "var": np.ones(1), "eps": 0}
    return pn.batch_norm(t.reshape(1, 1, -1), post_ops=post_ops, **identity).ravel()


def check_steps(t, steps):
    got = run_steps(t, [getattr(pn.post, name)(*arguments) for name, *arguments in steps])
    assert_close(got, *post.apply(steps, t))


def sweep(dtype):
    magnitudes = np.concatenate([np.arange(0, 104, 1 / 64), np.geomspace(1e-37, 1e37, 3000)])
    return np.concatenate([magnitudes, -magnitudes[1:], [np.nan]]).astype(dtype)


@pytest.mark.parametrize("step", BOUNDED + UNBOUNDED, ids=str)
def test_unary_step_over_the_whole_range(step):
    check_steps(sweep(F32), [step])


@pytest.mark.parametrize("step", BOUNDED, ids=str)
def test_unary_step_at_infinity(step):
    check_steps(np.float32([np.inf, -np.inf]), [step])


@pytest.mark.parametrize("step", [("gelu",), ("mish",), ("log",), ("exp",)], ids=str)
def test_unary_step_in_float64(step):
    check_steps(sweep(F64), [step])


@pytest.mark.parametrize("name", BINARY)
def test_binary_step_on_every_pair_of_special_values(name):
    values = np.float32([0, 1, -1, 0.3, 2.5, -7, 1e20, np.inf, -np.inf, np.nan])
    t, operand = (grid.ravel() for grid in np.meshgrid(values, values))
    check_steps(t, [(name, operand)])


def test_where_selects_without_mixing(rng):
    t, other = sample(rng, (2, 100))
    t[::3], other[::4] = np.nan, np.inf
    condition = rng.random(100) < 0.5
    assert_same(run_steps(t, pn.post.where(condition, other)), np.where(condition, t, other))


def test_a_step_may_be_a_name_and_need_not_be_in_a_sequence(rng):
    t = sample(rng, 50)
    for post_ops in ("relu", ["relu"], pn.post.relu(), (pn.post.relu(negative_slope=0),)):
        assert_same(run_steps(t, post_ops), np.maximum(t, 0))


def test_32_steps_run_in_order(rng):
    check_steps(sample(rng, 50), [("linear", -0.9, index / 8) for index in range(32)])


def test_an_operand_is_held_by_reference(rng):
    t, operand = sample(rng, (2, 50))
    step = pn.post.add(operand)
    run_steps(t, step)
    operand[:] = 1
    assert_same(run_steps(t, step), t + 1)


@pytest.mark.parametrize("dtype", [F64, BF16, I8])
def test_an_operand_of_any_dtype_leaves_the_result_float32(rng, dtype):
    t, operand = sample(rng, 50), sample(rng, 50, dtype)
    assert run_steps(t, pn.post.add(operand)).dtype == F32
    check_steps(t, [("add", operand)])


@pytest.mark.parametrize("shape", [(), (37,), (4, 1), (3, 1, 1), (3, 1, 37), (3, 4, 37)], ids=str)
@pytest.mark.parametrize("axis", [-1, 1])
def test_operands_broadcast_by_numpy_rules(rng, axis, shape):
    case = NormCase("layer", (3, 4, 37), axis=axis)
    case.check(sample(rng, case.shape), steps=[("mul", sample(rng, shape))])


def test_an_operand_in_another_memory_order(rng):
    case = NormCase("layer", (3, 4, 37))
    case.check(sample(rng, case.shape), steps=[("mul", sample(rng, (37, 4, 3)).T)])


def test_the_result_may_replace_an_operand(rng):
    case = NormCase("batch", (3, 19, 35))
    x, residual = sample(rng, (2, *case.shape))
    expected, _ = case.check(x, steps=[("add", residual), ("relu",)])
    pn.batch_norm(x, post_ops=[pn.post.add(residual), "relu"], out=residual)
    assert_same(residual, expected)


ADD_RELU = [("add", FULL), ("relu",)]


@pytest.mark.parametrize(
    ("case", "dtype", "steps"),
    [
        (NormCase("layer", (400, 771)), F32, [("gelu",)]),
        (NormCase("rms", (5, 77)), BF16, [("mul", LAST), ("silu",), ("add", FULL)]),
        (NormCase("layer", (2, 19, 35), axis=1), F32, [("sub", CHANNEL), ("maximum", 0.5)]),
        (NormCase("batch", (4, 35, 50, 51)), F32, ADD_RELU),
        (NormCase("batch", (4, 35, 50, 51), "nhwc"), F32, ADD_RELU),
        (NormCase("batch", (2, 3, 9, 11), "nhwc"), F32, [("mul", CHANNEL), ("add", LAST)]),
        (NormCase("batch", (2, 19, 5, 7), "nChw8c"), F32, [("add", FULL), ("exp",)]),
        (NormCase("group", (2, 18, 5, 7), groups=3), F16, [("silu",), ("mul", CHANNEL)]),
        (NormCase("group", (2, 18, 5, 7), "nChw16c", groups=3), F32, [("add", CHANNEL)]),
    ],
    ids=str,
)
def test_chains_after_a_norm(rng, case, dtype, steps):
    steps = with_operands(rng, steps, case.shape)
    case.check(sample(rng, case.shape, dtype), *case.parameters(rng), steps=steps)


@pytest.mark.parametrize(
    ("kind", "tag", "geometry", "steps"),
    [
        ("max", "nchw", {"kernel": 3, "stride": 2, "padding": 1}, ADD_RELU),
        ("max", "nhwc", {"kernel": 2}, [("linear", -1, 0), ("mul", CHANNEL)]),
        ("avg", "nchw", {"kernel": 2}, [("sub", LAST), ("mul", CHANNEL), ("tanh",)]),
        ("avg", "nChw8c", {"kernel": 3, "padding": "same"}, [("add", FULL), ("sigmoid",)]),
        ("avg", "nchw", {"output_size": 1}, [("add", FULL), ("hardsigmoid",)]),
        ("max", "nhwc", {"output_size": (3, 4)}, [("gt", 3.0)]),
    ],
    ids=str,
)
def test_chains_after_a_pool(rng, kind, tag, geometry, steps):
    for shape in [(2, 19, 9, 37), (2, 3, 6, 6)]:
        case = PoolCase(kind, shape, tag, **geometry)
        case.check(sample(rng, shape), steps=with_operands(rng, steps, case.result_shape))


def test_steps_see_the_unrounded_result_and_come_before_quantization():
    x = np.uint8([[[1, 2, 4, 7]]])
    assert_same(pn.avg_pool(x, (2,), post_ops=pn.post.mul(10), dtype=U8), np.uint8([[[15, 55]]]))
    case = PoolCase("avg", x.shape, kernel=(2,))
    [y] = case.check(x, steps=[("square",)], dst=Scaling(0.25, 100), dtype=U8)
    assert y.tolist() == [[[109, 221]]]
