"""The rules that every function shares: what it takes, and the dtype and order it returns."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.reference.norm import KINDS
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    NormCase,
    assert_refused,
    assert_same,
    assert_same_bits,
    sample,
)

SHAPE = (2, 4, 6, 10)
KEEP_ORDER = {
    "layer_norm": pn.layer_norm,
    "rms_norm": pn.rms_norm,
    "batch_norm": pn.batch_norm,
    "group_norm": partial(pn.group_norm, groups=2),
    "instance_norm": pn.instance_norm,
    "max_pool": partial(pn.max_pool, kernel=2),
    "avg_pool": partial(pn.avg_pool, kernel=2),
    "adaptive_max_pool": partial(pn.adaptive_max_pool, output_size=3),
    "adaptive_avg_pool": partial(pn.adaptive_avg_pool, output_size=3),
    "cast": partial(pn.cast, dtype=F16),
}
CALLS = KEEP_ORDER | {
    "reorder": partial(pn.reorder, src="nchw", dst="nhwc"),
    "transpose": pn.transpose,
    "quantize": partial(pn.quantize, scale=0.1),
}
ONE_PER_FAMILY = ["layer_norm", "batch_norm", "max_pool", "reorder"]
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (2, 0, 3, 1)]


def in_order(x, order):
    """`x`, stored with its axes in `order`, slowest first."""
    return x.transpose(order).copy().transpose(np.argsort(order))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_a_new_plain_array_and_the_input_is_unchanged(rng, name):
    x = sample(rng, SHAPE).view(Subclass)
    before = x.copy()
    y = CALLS[name](x)
    assert type(y) is np.ndarray
    assert y.flags.writeable
    assert not np.shares_memory(x, y)
    assert_same_bits(x, before)
    assert not np.shares_memory(y, CALLS[name](x))


@pytest.mark.parametrize("name", CALLS)
def test_out_is_filled_and_returned(rng, name):
    x = sample(rng, SHAPE)
    expected = CALLS[name](x)
    out = np.full_like(expected, 99)
    assert CALLS[name](x, out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("name", CALLS)
def test_an_out_that_cannot_hold_the_result(rng, name):
    x = sample(rng, SHAPE)
    out = np.full_like(CALLS[name](x), 99)
    read_only = out.view()
    read_only.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(out, strides=(0, *out.strides[1:]))
    for unfit in (out[1:], out[None], read_only, overlapping):
        assert_refused(CALLS[name], "out", x, out=unfit)
    assert_refused(CALLS[name], "out|dtype", x, dtype=F64, out=out)
    assert_refused(partial(CALLS[name], out=out.tolist()), "out", x)


@pytest.mark.parametrize("name", CALLS)
def test_data_that_is_not_real_numbers(name):
    ones = np.ones(SHAPE, F32)
    unfit = [np.ma.masked_array(ones), ones.astype(object)]
    if name not in ("reorder", "transpose"):
        unfit += [ones.astype(np.complex64), ones.astype("U3")]
    for x in unfit:
        with pytest.raises(TypeError, match=r"\bx\b"):
            CALLS[name](x)


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_dlpack_objects(rng, name):
    x = sample(rng, SHAPE)
    assert_same(CALLS[name](OnlyDLPack(x)), CALLS[name](x))


def test_lists_and_scalars():
    assert_allclose(pn.layer_norm([[1.0, 3.0]], [2, 2], [1, 1], eps=0), [[-1, 3]], rtol=1e-10)
    assert_same(pn.transpose([[1.0, 2.0]]), np.float64([[1], [2]]))
    assert_same(pn.cast(2.5, I8), np.array(2, I8))


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_torch_tensors_in_and_out(rng, torch, name):
    x = sample(rng, SHAPE)
    expected = CALLS[name](x)
    assert_same(CALLS[name](torch.tensor(x, requires_grad=True)), expected)
    out = torch.zeros(expected.shape)
    assert CALLS[name](x, out=out) is out
    assert_same(out.numpy(), expected)


def test_bfloat16_tensors(rng, torch):
    x = sample(rng, SHAPE, BF16)
    tensor = torch.tensor(x.astype(F32)).bfloat16()
    assert_same(pn.cast(tensor, F32), x.astype(F32))
    out = torch.zeros_like(tensor)
    assert torch.equal(pn.cast(x.astype(F32), BF16, out=out), tensor)


@pytest.mark.parametrize(
    ("name", "src", "options", "expected"),
    [
        ("layer_norm", F16, {}, F16),
        ("layer_norm", U8, {}, F32),
        ("layer_norm", "bool", {}, F32),
        ("layer_norm", I32, {}, F64),
        ("layer_norm", "int64", {}, F64),
        ("avg_pool", U8, {}, F32),
        ("avg_pool", I32, {}, F64),
        ("adaptive_avg_pool", U8, {}, F32),
        ("max_pool", I8, {}, I8),
        ("max_pool", I8, {"post_ops": "relu"}, F32),
        ("max_pool", I8, {"src_quant": 0.5}, F32),
        ("reorder", I8, {}, I8),
        ("reorder", I8, {"src_quant": 0.5}, F32),
        ("reorder", F16, {"src_quant": 0.5}, F16),
    ],
    ids=str,
)
def test_the_default_dtype(rng, name, src, options, expected):
    x = rng.integers(0, 3, SHAPE).astype(src)
    options = {k: pn.Quant(v) if k == "src_quant" else v for k, v in options.items()}
    assert_same(CALLS[name](x, **options), CALLS[name](x, dtype=expected, **options))


@pytest.mark.parametrize("name", ["layer_norm", "max_pool", "reorder"])
def test_out_gives_the_dtype(rng, name):
    x = sample(rng, SHAPE)
    expected = CALLS[name](x, dtype=F16)
    assert_same(CALLS[name](x, out=np.zeros_like(expected)), expected)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "max_pool", "avg_pool", "reorder"])
def test_dst_quant_needs_a_dtype(name):
    assert_refused(CALLS[name], "dst_quant", np.ones(SHAPE, F32), dst_quant=pn.Quant(0.5))


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("name", KEEP_ORDER)
def test_the_memory_order_is_kept_and_has_no_meaning(rng, name, order):
    x = sample(rng, SHAPE)
    y = CALLS[name](in_order(x, order))
    assert y.transpose(order).flags.c_contiguous
    assert_allclose(y, CALLS[name](x), rtol=8e-6, atol=3e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_dx_of_a_norm_has_the_memory_order_of_x(rng, kind):
    case = NormCase(kind, SHAPE, **({"groups": 2} if kind == "group" else {}))
    dy, x = sample(rng, (2, *SHAPE))
    dx = case.backward(dy, in_order(x, ORDERS[1]), None, None).dx
    assert dx.transpose(ORDERS[1]).flags.c_contiguous
    exact, size = case.reference.backward(dy, x)
    case.assert_stored(dx, exact.dx, 1e-5 * size.dx)


def test_dx_of_a_pool_has_the_memory_order_of_x_or_else_of_dy(rng):
    x, dy, last = sample(rng, SHAPE), sample(rng, (2, 4, 3, 5)), ORDERS[1]
    for got, expected in [
        (pn.max_pool_backward(dy, in_order(x, last), 2), pn.max_pool_backward(dy, x, 2)),
        (pn.avg_pool_backward(in_order(dy, last), SHAPE, 2), pn.avg_pool_backward(dy, x, 2)),
    ]:
        assert expected.flags.c_contiguous
        assert got.transpose(last).flags.c_contiguous
        assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch_gives_an_empty_result(name):
    whole, empty = (CALLS[name](np.ones((n, *SHAPE[1:]), F32)) for n in (1, 0))
    assert_same(empty, whole[..., :0] if name == "transpose" else whole[:0])


@pytest.mark.parametrize(
    "case",
    [
        NormCase("layer", (3, 0)),
        NormCase("rms", (3, 0)),
        NormCase("batch", (0, 4, 5)),
        NormCase("group", (2, 4, 0), groups=2),
        NormCase("instance", (2, 4, 0), "nwc"),
    ],
    ids=repr,
)
def test_statistics_of_nothing_are_nan(case):
    y, stats = case.forward(np.empty(case.shape, F32), return_stats=True)
    assert (y.shape, stats.count) == (case.shape, 0)
    for values in [stats.var] if case.kind == "rms" else [stats.mean, stats.var]:
        assert_same(values, np.full(case.stats_shape, np.nan))


@pytest.mark.parametrize("kind", ["layer", "rms", "batch", "instance"])
def test_parameter_gradients_of_nothing_are_zero(rng, kind):
    case, x = NormCase(kind, (0, 4, 4)), np.empty((0, 4, 4), F32)
    dx, dweight, dbias = case.backward(x, x, *case.parameters(rng))
    assert_same(dx, x)
    assert_same(dweight, np.zeros(4, F32))
    assert_same(dbias, np.zeros(4, F32))


def test_other_empty_results():
    x = np.empty((2, 0, 4, 4), F32)
    assert pn.reorder(x, "nchw", "nChw8c").shape == (2, 0, 4, 4, 8)
    y, indices = pn.max_pool(x, 2, return_indices=True)
    assert y.shape == indices.shape == (2, 0, 2, 2)
    assert_same(pn.max_pool_backward(y, x.shape, 2, indices=indices), x)
    assert_same(pn.avg_pool_backward(y, x, 2), x)
    assert [a.shape for a in pn.add_layer_norm(x, x)] == [x.shape] * 2
    stats = pn.moments(x)
    assert np.isnan([stats.mean, stats.var]).all() and stats.count == 0
