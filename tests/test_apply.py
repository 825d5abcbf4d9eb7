"""Post-ops on their own, and in a reorder."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import post
from tests.reference.narrowing import widen
from tests.support import (
    BF16,
    F32,
    F64,
    I8,
    U8,
    assert_close,
    assert_refused,
    assert_same_bits,
    sample,
)

slow = pytest.mark.slow


def made(steps):
    return [getattr(pn.post, name)(*arguments) for name, *arguments in steps]


def test_a_gated_activation(rng):
    for shape in ((), (1,), (3, 37), (70, 1000)):
        gate, up = sample(rng, shape), sample(rng, shape)
        steps = [("silu",), ("mul", up)]
        assert_close(y := pn.apply(gate, made(steps)), *post.apply(steps, gate))
        assert pn.apply(gate, made(steps), out=up) is up
        assert_same_bits(up, y)


@slow
def test_operands_of_any_shape_and_their_gradients(rng):
    for _ in range(40):
        shape = rng.choice([1, 3, 20, 41], rng.integers(1, 5))
        x, dy = (sample(rng, shape) for _ in range(2))
        x = np.asfortranarray(x) if rng.random() < 0.3 else x
        kept = [n if rng.random() < 0.6 else 1 for n in shape][rng.integers(x.ndim + 1) :]
        steps = [("mul", sample(rng, kept)), ("relu",), ("sub", sample(rng, shape))]
        assert_close(pn.apply(x, made(steps)), *post.apply(steps, x))
        exact, size, operands = post.backward(steps, x, dy)
        dx, gradients = pn.apply_backward(dy, x, made(steps), return_operand_grads=True, out=dy)
        assert_close(dx, exact, 1e-5 * size)
        for got, terms, own in zip(gradients, operands, (kept, shape), strict=True):
            exact, size = (post.summed_to(each, own) for each in terms)
            assert_close(got, exact, 1e-5 * size)


def test_the_gradient_over_nothing_is_zero():
    x, step = np.ones((0, 3), F32), pn.post.add(np.ones(3))
    dx, (gradient,) = pn.apply_backward(x, x, step, return_operand_grads=True)
    assert dx.shape == x.shape and gradient.tolist() == [0, 0, 0]


@slow
def test_quantized_ends(rng):
    q, scale = sample(rng, (50, 3), U8), np.float32([0.01, 0.02, 0.03])
    exact = post.apply([("tanh",)], (widen(q) - 128) * scale)
    src = pn.Quant(scale, 128, axis=1)
    assert_close(y := pn.apply(q, "tanh", src_quant=src), *exact)
    got = pn.apply(q, "tanh", src_quant=src, dst_quant=pn.Quant(1 / 127), dtype=I8)
    assert_close(widen(got), 127 * exact[0], 0.501)
    assert (y.dtype, pn.apply(q, "sqrt").dtype) == (F32, F32)


def test_a_photo_becomes_normalized_planes(rng):
    mean, std = np.float32([[124, 116, 104], [58, 57, 59]])[..., None, None]
    steps = [("sub", mean), ("div", std)]
    for shape in ((1, 1, 3), (5, 37, 3), (300, 451, 3)):
        photo = sample(rng, shape, U8)
        y = pn.reorder(photo, "hwc", "chw", post_ops=made(steps))
        assert y.dtype == F32 and y.flags.c_contiguous
        assert_close(y, *post.apply(steps, photo.transpose(2, 0, 1)))


@slow
@pytest.mark.parametrize("dtype", [BF16, F32, F64])
def test_operands_of_any_shape_in_a_reorder(rng, dtype):
    for _ in range(30):
        x = sample(rng, (2, rng.choice([3, 11]), rng.choice([1, 9, 900])))
        src, dst = rng.choice(["ncw", "nwc", "nCw8c"]), rng.choice(["ncw", "nwc", "wcn"])
        source, moved = pn.reorder(x, "ncw", str(src)), x.transpose(["ncw".index(c) for c in dst])
        kept = [n if rng.random() < 0.5 else 1 for n in moved.shape][rng.integers(3) :]
        steps = [("add", sample(rng, kept)), ("relu",)]
        layout = pn.Layout(str(src), c=x.shape[1])
        y = pn.reorder(source, layout, str(dst), post_ops=made(steps), dtype=dtype)
        assert_close(y, *post.apply(steps, moved))


@slow
def test_post_ops_come_after_beta():
    out = np.float32([-5, 1])
    pn.reorder(np.float32([1, 2]), beta=1, post_ops="relu", out=out)
    assert out.tolist() == [0, 3]


def test_bad_arguments():
    x = np.ones((2, 3), F32)
    assert_refused(pn.apply, "step 0, add", x, pn.post.add([1, 2]), out=np.zeros_like(x))
    assert_refused(pn.apply, "post_ops", x, 3.0)
    assert_refused(pn.apply_backward, "dy", x[:1], x, "relu")
    assert_refused(pn.apply_backward, "div", x, x, pn.post.div(x))
    assert_refused(pn.reorder, "blocked", x, "nc", "nC8c", post_ops="relu")
    assert_refused(pn.reorder, "broadcast", x, "nc", "cn", post_ops=pn.post.add([1, 2, 3]))
