"""Gradients against what does not share their formula: finite differences and autograd."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.support import F32, F64, NormCase, assert_close, sample

CASES = [
    NormCase("layer", (3, 6, 20)),
    NormCase("rms", (3, 6, 20)),
    NormCase("batch", (3, 6, 20)),
    NormCase("group", (3, 6, 20), groups=2),
    NormCase("instance", (3, 6, 20)),
]


@pytest.mark.parametrize(
    ("case", "steps"), [*((case, []) for case in CASES), (CASES[0], [("square",)])], ids=str
)
def test_finite_differences(rng, case, steps):
    dy, inputs = sample(rng, case.shape, F64), [sample(rng, case.shape, F64)]
    inputs += case.parameters(rng, F64)
    grads = case.backward(dy, *inputs, steps=steps)

    def loss(index, change):
        moved = [values + change if at == index else values for at, values in enumerate(inputs)]
        return np.vdot(dy, case.forward(*moved, steps=steps)[0])

    for index, gradient in enumerate(grads):
        change = 1e-5 * rng.standard_normal(gradient.shape)
        measured = (loss(index, change) - loss(index, -change)) / 2
        assert abs(measured - np.vdot(gradient, change)) < 1e-5 * np.abs(gradient * change).sum()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_autograd(rng, torch, case):
    dy, x = sample(rng, (2, *case.shape))
    weight, bias = case.parameters(rng)
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight, bias)]
    options = {
        "layer": {"normalized_shape": (20,)},
        "rms": {"normalized_shape": (20,), "eps": 1e-5},
        "batch": {"running_mean": None, "running_var": None, "training": True},
        "group": {"num_groups": 2},
        "instance": {},
    }[case.kind]
    y = getattr(torch.nn.functional, f"{case.kind}_norm")(leaves[0], weight=leaves[1], **options)
    (y + (leaves[2] if case.kind in ("layer", "rms") else leaves[2][:, None])).backward(
        torch.tensor(dy, dtype=torch.float64)
    )
    _, sizes = case.reference.backward(dy, x, weight)
    for got, leaf, size in zip(case.backward(dy, x, weight, bias), leaves, sizes, strict=True):
        assert_close(got, leaf.grad.numpy(), 1e-5 * size)


def primnorm_step(x, target, parameters):
    """The loss and gradients of: linear, batch norm + ReLU, linear, layer norm, linear."""
    first, bn_weight, bn_bias, second, ln_weight, ln_bias, third = parameters
    a = x @ first
    b, bn_stats = pn.batch_norm(
        a, weight=bn_weight, bias=bn_bias, post_ops="relu", return_stats=True
    )
    c = b @ second
    d, ln_stats = pn.layer_norm(c, ln_weight, ln_bias, return_stats=True)
    error = d @ third - target

    de = 2 * error / error.size
    dc, *ln_grads = pn.layer_norm_backward(de @ third.T, c, ln_weight, ln_bias, stats=ln_stats)
    da, *bn_grads = pn.batch_norm_backward(
        dc @ second.T, a, bn_weight, bn_bias, stats=bn_stats, post_ops="relu"
    )
    return np.mean(error**2), [x.T @ da, *bn_grads, b.T @ dc, *ln_grads, d.T @ de]


def torch_step(torch, x, target, parameters):
    functional = torch.nn.functional
    leaves = [torch.tensor(values, requires_grad=True) for values in parameters]
    b = functional.batch_norm(torch.tensor(x) @ leaves[0], None, None, *leaves[1:3], training=True)
    d = functional.layer_norm(b.relu() @ leaves[3], leaves[4].shape, *leaves[4:6])
    loss = functional.mse_loss(d @ leaves[6], torch.tensor(target))
    return loss.item(), [gradient.numpy() for gradient in torch.autograd.grad(loss, leaves)]


def train(step, parameters):
    losses = []
    for _ in range(20):
        loss, gradients = step(parameters)
        parameters = [p - 0.05 * g for p, g in zip(parameters, gradients, strict=True)]
        losses.append(loss)
    return losses


def test_a_small_network_follows_torch_for_20_steps(rng, torch):
    x = sample(rng, (64, 10))
    target = np.tanh(x @ sample(rng, (10, 3)) / 8)
    shapes = [(10, 19), (19,), (19,), (19, 24), (24,), (24,), (24, 3)]
    parameters = [rng.normal(0, 0.4, shape).astype(F32) for shape in shapes]
    losses = train(lambda values: primnorm_step(x, target, values), parameters)
    expected = train(lambda values: torch_step(torch, x, target, values), parameters)
    assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < 0.75 * losses[0]
