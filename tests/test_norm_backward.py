"""The backward norms against the reference."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import post
from tests.reference.narrowing import widen
from tests.support import (
    BF16,
    CHANNEL,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FULL,
    LAST,
    NormCase,
    assert_close,
    assert_same,
    assert_same_bits,
    sample,
    with_operands,
)

ROWS = NormCase("layer", (9, 77))
RMS_ROWS = NormCase("rms", (9, 77))
COLUMNS = NormCase("layer", (2, 19, 5, 7), axis=1)
FIRST, CHANNELS_LAST, BLOCKED = (
    NormCase("batch", (3, 19, 5, 7), tag) for tag in ("nchw", "nhwc", "nChw8c")
)
GROUPS = NormCase("group", (2, 18, 5, 7), "nhwc", groups=3)
EVERY_LOOP = [ROWS, RMS_ROWS, COLUMNS, FIRST, CHANNELS_LAST, BLOCKED, GROUPS]


def away_from_kinks(dy, steps, forward):
    """`dy`, with 0 wherever the forward's own error could change a step's slope."""
    ones, error = np.ones(dy.shape), 1e-5 * forward.size
    low, high = (post.backward(steps, forward.y + side * error, ones) for side in (-1, 1))
    return np.where(np.abs(high[0] - low[0]) > 0.01 * low[1], np.zeros_like(dy), dy)


def check_backward(case, dy, x, weight, bias, *, steps=(), given=None, add_to_dx=None, **options):
    """Hold a backward call to 1e-5 of the terms that it sums (1e-10 in float64)."""
    constants = {"eps": options.get("eps", 1e-5), **(given or {})}
    forward = case.reference.forward(x, weight, bias, **constants)
    dy = away_from_kinks(dy, steps, forward) if steps else dy
    dt, dt_size, operands = post.backward(steps, forward.y, dy)
    exact, size = case.reference.backward(dt, x, weight, dy_size=dt_size, **constants)
    if given:
        options["stats"] = pn.Stats(given.get("mean"), given["var"], 0, fixed=True)
    added = 0 if add_to_dx is None else widen(add_to_dx)

    grads = case.backward(
        dy, x, weight, bias, steps=steps, add_to_dx=case.place(add_to_dx), **options
    )
    if options.get("return_operand_grads"):
        grads, operand_grads = grads
        for got, (gradient, gradient_size) in zip(operand_grads, operands, strict=True):
            assert got.dtype == grads.dx.dtype
            bound = 1e-5 * gradient_size * np.maximum(1, forward.size)
            assert_close(case.read(got, case.shape), gradient, bound)

    assert grads.dx.dtype == options.get("dtype", x.dtype)
    wide = F64 in (x.dtype, grads.dx.dtype)
    tolerance = 1e-10 if grads.dx.dtype == F64 else 1e-5
    dx = case.read(grads.dx, case.shape)
    assert_close(dx, exact.dx + added, tolerance * (size.dx + np.abs(added)))
    for index, parameter in ((1, weight), (2, bias)):
        if parameter is None or not options.get("param_grads", True):
            assert grads[index] is None
        else:
            assert grads[index].dtype == (F64 if wide else F32)
            assert_close(grads[index], exact[index], tolerance * size[index])
    return grads


def draw(rng, case, x_dtype=F32, dy_dtype=F32):
    """dy, x, weight and bias."""
    return (
        sample(rng, case.shape, dy_dtype),
        sample(rng, case.shape, x_dtype),
        *case.parameters(rng),
    )


def check_every_source_of_statistics(rng, case):
    dy, x, *parameters = draw(rng, case)
    check_backward(case, dy, x, *parameters)
    _, stats = case.forward(x, *parameters, return_stats=True)
    check_backward(case, dy, x, *parameters, stats=stats)
    check_backward(case, dy, x, *parameters, given=case.statistics(rng))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((7, length), -1) for length in (1, 2, 7, 8, 17, 32, 63, 129, 1025)],
        ((37,), 0),
        ((3, 4, 37), (1, 2)),
        ((2, 19, 5, 7), 1),
        ((2, 19, 5, 7), (1, 3)),
        ((2, 19, 5, 7), (0, 2)),
        ((515, 771), -1),
        ((20_011, 17), -1),
        ((2, 200_003), -1),
        ((2, 96, 41, 40), 1),
    ],
    ids=str,
)
def test_any_axes(rng, kind, shape, axis):
    check_every_source_of_statistics(rng, NormCase(kind, shape, axis=axis))


@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "hwc", "chwn", "nChw8c", "nChw16c", "nChw5c"])
def test_channel_layouts(rng, kind, tag):
    for channels, groups, side in [(1, 1, 9), (3, 1, 7), (16, 4, 1), (200, 8, 3), (30, 5, 70)]:
        shape = (3 if "n" in tag else 1, channels, side, side + 2)
        sets = {"groups": groups} if kind == "group" else {}
        check_every_source_of_statistics(rng, NormCase(kind, shape, tag, **sets))


@pytest.mark.parametrize("shape", [(50, 19), (3, 4, 37), (2, 3, 4, 5, 6)], ids=str)
def test_batch_norm_of_any_rank(rng, shape):
    check_every_source_of_statistics(rng, NormCase("batch", shape))


@pytest.mark.parametrize(
    ("case", "x_dtype", "dy_dtype", "dx_dtype"),
    [
        (ROWS, F64, F64, None),
        (ROWS, BF16, BF16, None),
        (RMS_ROWS, F16, F32, None),
        (COLUMNS, E4M3, E5M2, F32),
        (FIRST, F32, BF16, F16),
        (CHANNELS_LAST, F64, F64, None),
        (BLOCKED, BF16, BF16, None),
    ],
    ids=str,
)
def test_dtypes(rng, case, x_dtype, dy_dtype, dx_dtype):
    options = {"dtype": dx_dtype} if dx_dtype else {}
    check_backward(case, *draw(rng, case, x_dtype, dy_dtype), **options)


@pytest.mark.parametrize("case", [ROWS, CHANNELS_LAST], ids=repr)
def test_only_the_parameters_that_were_given_have_gradients(rng, case):
    dy, x, weight, bias = draw(rng, case)
    check_backward(case, dy, x, None, None, eps=0.5)
    check_backward(case, dy, x, weight, None)
    check_backward(case, dy, x, None, bias)
    grads = check_backward(case, dy, x, weight, bias, param_grads=False)
    assert grads._fields == ("dx", "dweight", "dbias")


@pytest.mark.parametrize(
    ("mean", "spread", "eps"), [(1e6, 1, 1e-5), (0, 1e20, 1e-5), (0, 1e-25, 0), (5, 0, 1e-5)]
)
@pytest.mark.parametrize("case", EVERY_LOOP, ids=repr)
def test_hard_data(rng, case, mean, spread, eps):
    dy, x, *parameters = draw(rng, case)
    x = (mean + spread * widen(x)).astype(F32)
    check_backward(case, dy, x, *parameters, eps=eps)
    _, stats = case.forward(x, *parameters, eps=eps, return_stats=True)
    check_backward(case, dy, x, *parameters, eps=eps, stats=stats)


@pytest.mark.parametrize(
    "case", [NormCase("layer", (300_000, 3)), NormCase("batch", (300_000, 3))], ids=repr
)
def test_long_sums_of_one_sign(rng, case):
    _, x, *parameters = draw(rng, case)
    check_backward(case, np.full(case.shape, 0.1, F32), x, *parameters)


@pytest.mark.parametrize("case", EVERY_LOOP, ids=repr)
def test_a_nan_spoils_only_its_own_set(rng, case):
    dy, x, *parameters = draw(rng, case)
    x.flat[x.size // 2] = np.nan
    assert np.isfinite(check_backward(case, dy, x, *parameters).dx).any()


@pytest.mark.parametrize(
    ("case", "dtype"), [(ROWS, F32), (RMS_ROWS, BF16), (COLUMNS, F32), (BLOCKED, F32)], ids=str
)
def test_add_to_dx_is_added_before_narrowing(rng, case, dtype):
    check_backward(case, *draw(rng, case, dtype, dtype), add_to_dx=sample(rng, case.shape, dtype))


@pytest.mark.parametrize("case", [ROWS, COLUMNS], ids=repr)
@pytest.mark.parametrize("target", ["dy", "x", "add_to_dx"])
def test_dx_may_replace_an_input(rng, case, target):
    arrays = dict(zip(("dy", "x", "weight", "bias"), draw(rng, case), strict=True))
    arrays["add_to_dx"] = sample(rng, case.shape)
    expected = check_backward(case, **arrays)
    grads = case.backward(**arrays, out=arrays[target])
    assert grads.dx is arrays[target]
    for got, wanted in zip(grads, expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    "steps",
    [
        [("relu", 0.1), ("elu", 0.5)],
        [("gelu",)],
        [("gelu", "tanh")],
        [("silu", 1.702), ("softplus", 2.0)],
        [("mish",)],
        [("sigmoid",), ("exp",)],
        [("tanh",), ("pow", 3, 0.5)],
        [("square",), ("linear", 0.5, 1.0), ("log",)],
        [("abs",), ("add", 1.0), ("sqrt",), ("pow", 1.5)],
        [("hardswish",), ("clip", -0.25, 2.0)],
        [("hardsigmoid", 0.2, 0.4), ("mul", LAST), ("sub", LAST)],
        [("round",)],
    ],
    ids=str,
)
def test_every_differentiable_step(rng, steps):
    dy, x, weight, bias = draw(rng, ROWS)
    check_backward(ROWS, dy, x, weight / 2, bias / 2, steps=with_operands(rng, steps, ROWS.shape))


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        (FIRST, [("relu",)]),
        (CHANNELS_LAST, [("relu",)]),
        (BLOCKED, [("mul", CHANNEL), ("relu",)]),
        (GROUPS, [("silu",)]),
        (NormCase("batch", (4, 35, 50, 51), "nhwc"), [("relu",)]),
    ],
    ids=str,
)
def test_fused_activations_in_every_layout(rng, case, steps):
    steps = with_operands(rng, steps, case.shape)
    check_backward(case, *draw(rng, case), steps=steps)
    check_backward(case, *draw(rng, case), steps=steps, given=case.statistics(rng))


@pytest.mark.parametrize(
    ("case", "dtype", "steps"),
    [
        (FIRST, F32, [("add", FULL), ("relu",)]),
        (BLOCKED, BF16, [("add", FULL), ("relu",)]),
        (RMS_ROWS, F32, [("mul", FULL), ("sub", FULL), ("relu", 0.1), ("add", FULL)]),
    ],
    ids=str,
)
def test_operand_gradients(rng, case, dtype, steps):
    steps = with_operands(rng, steps, case.shape)
    check_backward(case, *draw(rng, case, dtype, dtype), steps=steps, return_operand_grads=True)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("case", [ROWS, COLUMNS, FIRST, CHANNELS_LAST], ids=repr)
def test_the_recomputed_mask_is_exactly_the_forwards(rng, case, saved):
    dy, x, *parameters = draw(rng, case)
    # This residual cancels the norm but for its rounding, so the last bit decides each sign.
    steps = [("add", -case.reference.forward(x, *parameters).y.astype(F32)), ("relu",)]
    y, stats = case.forward(x, *parameters, steps=steps, return_stats=saved)
    options = {"steps": steps, "stats": stats, "return_operand_grads": True}
    _, [residual_grad] = case.backward(dy, x, *parameters, **options)
    assert_same(case.read(residual_grad, case.shape), dy * (y > 0))


@pytest.mark.parametrize(
    "step",
    [
        *[("relu",), ("relu", 0.25), ("elu", 0.5), ("abs",)],
        *[("clip", -3, 3), ("hardsigmoid",), ("hardswish",)],
    ],
    ids=str,
)
def test_the_slope_at_a_kink(step):
    t, case = np.float32([[[-3, 0, 3]]]), NormCase("batch", (1, 1, 3))
    identity = pn.Stats(np.zeros(1), np.ones(1), 3, fixed=True)
    grads = case.backward(np.ones_like(t), t, None, None, steps=[step], stats=identity, eps=0)
    assert_close(grads.dx, post.backward([step], t, np.ones_like(t))[0], 1e-5)
