"""The reference itself, against PyTorch, NumPy and worked examples."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.reference import layouts, norm, pool, post
from tests.reference.narrowing import narrow, quantize, widen
from tests.support import FLOATS, assert_close, assert_same, random_bits


def test_a_twice_blocked_element_is_at_its_documented_offset():
    weights = np.zeros((20, 10, 3, 3))
    weights[17, 6, 1, 2] = 1
    blocked = layouts.to_layout(weights, "oihw", "OIhw4i16o4i")
    assert blocked.shape == (2, 1, 3, 3, 4, 16, 4)
    assert np.flatnonzero(blocked).tolist() == [3654]
    assert_array_equal(layouts.from_layout(blocked, "oihw", "OIhw4i16o4i", weights.shape), weights)


@pytest.mark.parametrize("dtype", FLOATS)
def test_narrowing_float32_agrees_with_astype(rng, dtype):
    x = random_bits(rng, 200_000, np.float32)
    with np.errstate(all="ignore"):
        assert_same(narrow(x, dtype), x.astype(dtype))


def test_narrowing_float64_rounds_once():
    assert narrow(1 + 2.0**-8 + 2.0**-40, "bfloat16") == 1 + 2.0**-7
    assert widen(narrow([464, 465], "float8_e4m3fn", saturate=True)).tolist() == [448, 448]
    assert quantize([0.5, 1.5, np.nan, 999], "uint8", 1, 3).tolist() == [3, 5, 3, 255]


@pytest.mark.parametrize("wrong", [1.0001, np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_assert_close_notices_an_error(wrong, dtype):
    with pytest.raises(AssertionError, match="1 of 2 values"):
        assert_close(np.array([1, wrong], dtype), [1, 1], 1e-5)


def test_steps_and_slopes_agree_with_torch(torch):
    functional = torch.nn.functional
    peers = {
        ("relu",): functional.relu,
        ("relu", 0.1): partial(functional.leaky_relu, negative_slope=0.1),
        ("elu", 0.5): partial(functional.elu, alpha=0.5),
        ("gelu",): functional.gelu,
        ("gelu", "tanh"): partial(functional.gelu, approximate="tanh"),
        ("softplus", 2): partial(functional.softplus, beta=2),
        ("silu", 1.5): lambda t: t * torch.sigmoid(1.5 * t),
        ("clip", -1, 2): lambda t: t.clamp(-1, 2),
        ("pow", 3, 0.5): lambda t: 0.5 * t**3,
        **{(n,): getattr(functional, n) for n in ("mish", "sigmoid", "hardsigmoid", "hardswish")},
        **{(n,): getattr(torch, n) for n in ("tanh", "exp", "abs", "square", "round")},
        **{(n,): getattr(torch, n) for n in ("log", "sqrt")},
    }
    for step, peer in peers.items():
        t = np.arange(1 if step[0] in ("log", "sqrt") else -48, 49) / 8  # lands on every kink
        leaf = torch.tensor(t, requires_grad=True)
        result = peer(leaf)
        result.sum().backward()
        close = partial(assert_allclose, rtol=1e-7, atol=1e-12, err_msg=str(step))
        close(post.apply([step], t)[0], result.detach().numpy())
        close(post.backward([step], t, np.ones_like(t))[0], leaf.grad.numpy())


@pytest.mark.parametrize("kind", norm.KINDS)
def test_norms_agree_with_torch(rng, torch, kind):
    functional = torch.nn.functional
    peer = {
        "layer": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        "rms": lambda x, w, b: functional.rms_norm(x, w.shape, w, 1e-5) + b,
        "batch": lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        "group": lambda x, w, b: functional.group_norm(x, 2, w, b),
        "instance": lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
    }[kind]
    reference = norm.Norm(kind, (3, 6, 4, 5), axis=(-1, 2), groups=2)
    x, dy = rng.normal(1, 2, (2, *reference.shape))
    weight, bias = rng.normal(size=(2, *reference.parameter_shape))
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight, bias)]
    y = peer(*leaves)
    y.backward(torch.tensor(dy))
    assert_allclose(reference.forward(x, weight, bias).y, y.detach().numpy(), atol=1e-12)
    for gradient, leaf in zip(reference.backward(dy, x, weight)[0], leaves, strict=True):
        assert_allclose(gradient, leaf.grad.numpy(), atol=1e-12)


def test_windows_of_worked_examples():
    padding, outside = pool.PADDING, pool.OUTSIDE
    assert pool.windows((4,), 2, 1, "same").tolist() == [[0, 1], [1, 2], [2, 3], [3, padding]]
    overhanging = pool.windows((4,), 3, 2, 1, ceil_mode=True)
    assert overhanging.tolist() == [[padding, 0, 1], [1, 2, 3], [3, padding, outside]]
    adaptive = pool.adaptive_windows((5,), 3)
    assert adaptive.tolist() == [[0, 1, outside], [1, 2, 3], [3, 4, outside]]
